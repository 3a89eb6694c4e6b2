import collections
import contextlib
import copy
import functools
import gc
import io
import json
import logging
import queue
import signal
import sys
import types

import pytest
import torch
from torch import nn

import torchclinic as tc
from torchclinic._core import references
from torchclinic._core.plain_data import plain_data
from torchclinic.memory import holders

X, Y = torch.ones(64, 32), torch.ones(64, 1)
HISTORY = {"losses": []}


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 1))


def loss_of(model):
    return nn.functional.mse_loss(model(X), Y)


def only(report):
    (finding,) = report.findings
    return finding


def test_validation_losses_kept_with_their_graphs(model):
    losses = []

    def step():
        loss = nn.functional.mse_loss(model(X), Y)
        losses.append(loss)

    found = only(tc.memory.find_leak(step))
    assert (found.code, found.severity, found.names) == ("leak-graph", "error", ("losses",))
    assert "closure variable" in found.message and "64.5 KiB" in found.message
    assert "`loss = nn.functional.mse_loss(model(X), Y)` (line" in found.message


def test_a_running_total_after_backward_is_a_host_leak(model):
    total = 0

    def step():
        nonlocal total
        loss = loss_of(model)
        loss.backward()
        total += loss

    found = only(tc.memory.find_leak(step, model=model))
    assert (found.code, found.names) == ("leak-graph-nodes", ("total",))
    assert "host memory" in found.message


def test_a_hook_and_its_container(model):
    def watch(layer):
        seen = []

        def remember(_layer, _inputs, output):
            seen.append(output.detach())

        layer.register_forward_hook(remember)

    watch(model[1])
    found = only(tc.memory.find_leak(lambda: loss_of(model).backward(), model=model))
    assert found.names == ("seen", "remember") and "64.0 KiB" in found.message
    assert "remove()" in found.fix


class Meter:
    __slots__ = ("values",)
    shared = []  # noqa: RUF012


def in_a_global(model):
    return lambda: HISTORY["losses"].append(loss_of(model)), "HISTORY['losses']"


def in_an_attribute(model):
    model[0].cache = []
    return lambda: model[0].cache.append(model[0](X).detach()), "model.0.cache"


def in_a_slot(model):
    meter = Meter()
    meter.values = []
    return lambda: meter.values.append({"loss": loss_of(model)}), "meter.values"


def in_a_class(model):
    return lambda: Meter.shared.append(X + 1), "Meter.shared"


def under_new_keys(model):
    cache = {}
    return lambda: cache.setdefault(f"step {len(cache)}", X + 1), "cache"


def in_a_default_argument(model):
    return lambda kept=[]: kept.append(X + 1), "kept"


def as_numpy(model):
    arrays = []
    return lambda: arrays.append(model[0](X).detach().numpy()), "arrays"


def by_concatenation(model):
    state = types.SimpleNamespace(everything=X)
    return lambda: vars(state).update(
        everything=torch.cat([state.everything, X])
    ), "state.everything"


def in_a_hidden_state(model):
    cell, state = nn.GRUCell(32, 8), {"h": None}
    return lambda: state.update(h=cell(X, state["h"])), "state['h']"


def in_a_memo(model):
    doubled = functools.cache(lambda tensor: tensor * 2)
    return lambda: doubled(X + 1), "doubled"


def in_a_queue(model):
    jobs = queue.Queue()
    return lambda: jobs.put(X + 1), "jobs.queue"


def in_hooks_added_each_step(model):
    return lambda: model.register_forward_hook(lambda *_, kept=X + 1: None), "model._forward_hooks"


def loaded_from_a_file(model):
    torch.save(X, file := io.BytesIO())
    loaded = []
    return lambda: loaded.append(torch.load(io.BytesIO(file.getvalue()))), "loaded"


def in_caught_errors(model):
    errors = []

    def fail(tensor):
        raise ValueError

    def step():
        try:
            fail(X + 1)
        except ValueError as error:
            errors.append(error)

    return step, "errors"


def from_inside_vmap(model):
    kept = []

    def step():
        torch.vmap(lambda row: kept.append(model(row)) or row)(X)

    return step, "kept"


def in_the_gradient(model):
    def step():
        gradient = torch.autograd.grad(loss_of(model), model[0].weight, create_graph=True)[0]
        model[0].weight.grad = gradient + (
            0 if model[0].weight.grad is None else model[0].weight.grad
        )

    return step, "model.0.weight.grad"


LEAKS = [
    in_a_global,
    in_an_attribute,
    in_a_slot,
    in_a_class,
    under_new_keys,
    in_a_default_argument,
    as_numpy,
    by_concatenation,
    in_a_hidden_state,
    in_a_memo,
    in_a_queue,
    in_hooks_added_each_step,
    loaded_from_a_file,
    in_caught_errors,
    from_inside_vmap,
    in_the_gradient,
]


@pytest.mark.parametrize("make", LEAKS)
def test_the_holder_is_named(make, model):
    step, name = make(model)
    found = only(tc.memory.find_leak(step, model=model))
    assert (found.severity, found.names[0]) == ("error", name)


@pytest.mark.slow
def test_a_holder_inside_a_library(monkeypatch):
    monkeypatch.setattr(logging, "stash", [], raising=False)
    monkeypatch.setattr(
        holders, "_modules", lambda: [references.Edge("module", "logging", logging)]
    )
    report = tc.memory.find_leak(lambda: sys.modules["logging"].stash.append(X + 1), steps=6)
    assert only(report).names == ("logging.stash",)


def test_other_modules_are_searched_only_when_the_steps_own_names_do_not_account_for_it(
    monkeypatch,
):
    elsewhere, kept, searches = types.ModuleType("elsewhere"), [], []
    elsewhere.stash = []

    def far_roots():
        searches.append(1)
        return [references.Edge("global variable", "stash", sys.modules["elsewhere"].stash)]

    monkeypatch.setitem(sys.modules, "elsewhere", elsewhere)
    monkeypatch.setattr(holders, "far_roots", far_roots)
    assert only(tc.memory.find_leak(lambda: kept.append(X + 1))).names == ("kept",) and not searches
    both = lambda: (kept.append(X + 1), sys.modules["elsewhere"].stash.append(X + 1))  # noqa: E731
    assert {each.names for each in tc.memory.find_leak(both).findings} == {("kept",), ("stash",)}


@pytest.mark.slow
def test_a_leak_that_no_name_leads_to_is_still_told(monkeypatch):
    monkeypatch.setattr(logging, "stash", [], raising=False)
    monkeypatch.setattr(holders, "_modules", list)
    found = only(tc.memory.find_leak(lambda: logging.stash.append(X + 1), steps=6))
    assert found.code == "leak-unknown-holder" and "8.0 KiB" in found.message


def test_a_slice_keeps_its_whole_tensor(model):
    rows = []
    found = only(tc.memory.find_leak(lambda: rows.append(model[0](X).detach()[0])))
    assert "64.0 KiB" in found.message and "clone" in found.fix


def test_two_holders_come_largest_first():
    small, large = [], []
    report = tc.memory.find_leak(lambda: (small.append(X + 1), large.append(X.repeat(4, 1))))
    assert [finding.names for finding in report.findings] == [("large",), ("small",)]


def test_harmless_growth_is_only_a_warning(model):
    scalars, recent = [], collections.deque(maxlen=100)
    report = tc.memory.find_leak(lambda: (scalars.append(X.sum()), recent.append(X + 1)))
    assert report.ok and {f.code for f in report.findings} == {"scalars-kept", "bounded-growth"}


def test_a_sound_loop_has_no_findings_and_leaves_no_trace(model):
    model.insert(1, nn.BatchNorm1d(256))
    optimizer, before = torch.optim.Adam(model.parameters()), copy.deepcopy(model.state_dict())
    floats, last, random_state = [], collections.deque(maxlen=3), torch.get_rng_state()

    def step():
        optimizer.zero_grad()
        output = model(torch.randn(8 + 5 * len(floats) % 7, 32))
        output.sum().backward()
        optimizer.step()
        model.eval()
        floats.append(output.sum().item())
        last.append(output)

    assert not tc.memory.find_leak(step, model=model, optimizer=optimizer).findings
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and not optimizer.state and model[0].weight.grad is None
    assert torch.equal(torch.get_rng_state(), random_state)


def test_an_error_in_the_step_propagates_after_restoring(model):
    def step():
        nn.init.zeros_(model[0].weight)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        tc.memory.find_leak(step, model=model)
    assert model[0].weight.any()


@pytest.mark.parametrize(("step", "options"), [(3, {}), (lambda x: x, {}), (list, {"steps": 2})])
def test_bad_arguments(step, options):
    with pytest.raises(tc.ClinicError, match="step"):
        tc.memory.find_leak(step, **options)


@pytest.mark.parametrize(("backward", "code"), [(False, "leak-graph"), (True, "leak-graph-nodes")])
def test_adding_to_a_tensor_in_place_is_found_once_and_undone(backward, code, model, device):
    model, x, total = model.to(device), X.to(device), torch.zeros((), device=device)

    def step():
        nonlocal total
        loss = model(x).square().mean()
        if backward:
            loss.backward()
        total += loss

    found = only(tc.memory.find_leak(step, steps=6))
    assert (found.code, found.names) == (code, ("total",))
    assert total.grad_fn is None and total.item() == 0


def test_a_loss_written_into_a_slot_of_a_tensor(model):
    losses, turns = torch.zeros(20), iter(range(20))

    def step():
        losses[next(turns)] = loss_of(model)

    assert only(tc.memory.find_leak(step, steps=6)).names == ("losses",)
    assert losses.grad_fn is None and not losses.any()


def test_memory_under_several_names_is_told_once(model):
    losses, records, state = [], [], {}

    def step():
        losses.append(loss := loss_of(model))
        records.append({"loss": loss})
        state.update(latest=loss, total=state.get("total", 0) + loss.detach())

    found = only(tc.memory.find_leak(step))
    assert set(found.names) == {"losses", "records"} and "64.5 KiB" in found.message


def test_one_hook_on_many_layers_is_told_once(model):
    seen = collections.defaultdict(list)
    for name, layer in model.named_children():
        layer.register_forward_hook(lambda _, __, out, key=name: seen[key].append(out.detach()))
    found = only(tc.memory.find_leak(lambda: loss_of(model)))
    assert found.names[0] == "seen" and "128.2 KiB" in found.message


def test_what_a_queue_hands_on_to_an_archive_is_a_leak():
    recent, archive = [], []

    def step():
        recent.append(X + 1)
        if len(recent) > 8:
            archive.append(recent.pop(0))

    assert only(tc.memory.find_leak(step)).names == ("archive",)


def test_views_of_the_data_and_a_full_replay_buffer_are_no_leak():
    rows, buffer = [], collections.deque([X + 1 for _ in range(50)], maxlen=50)
    assert not tc.memory.find_leak(lambda: (rows.append(X[0]), buffer.append(X + 1))).findings


def exponential(keep):
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            keep(ctx, output := x.exp())
            return output

    return Exp.apply


def test_an_output_kept_on_ctx_in_a_branch_that_the_loss_does_not_use(model, device):
    model, x = model.to(device), X.to(device)

    def search(function):
        def step():
            function(hidden := model[0](x))
            hidden.sum().backward()

        return tc.memory.find_leak(step, steps=6)

    found = only(search(exponential(lambda ctx, output: setattr(ctx, "result", output))))
    assert (found.code, found.names) == ("leak-cycle", ("Exp", "ctx.result"))
    assert "save_for_backward" in found.fix and "64.0 KiB" in found.message
    assert not search(exponential(lambda ctx, output: ctx.save_for_backward(output))).findings


class Trainer:
    def __init__(self, model, device):
        self.model, self.x = model.to(device), X.to(device)
        self.optimizer = torch.optim.Adam(model.parameters())
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)
        self.average = torch.optim.swa_utils.AveragedModel(model)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled=device.type == "cpu")

    def step(self):
        self.optimizer.zero_grad()
        self.scaler.scale(nn.functional.dropout(self.model(self.x)).mean()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()
        for old, new in zip(self.average.parameters(), self.model.parameters(), strict=True):
            old.data.lerp_(new.data, 0.1)

    def state(self):
        parts = (self.model, self.optimizer, self.scheduler, self.average, self.scaler)
        generator = torch.get_device_module(self.x.device) if self.x.device.type != "cpu" else torch
        return plain_data([generator.get_rng_state(), *(part.state_dict() for part in parts)])


@pytest.mark.parametrize("ctrl_c", [False, True])
@pytest.mark.parametrize(
    "search",
    [
        lambda step: tc.memory.find_leak(step, steps=6).findings == (),
        lambda step: tc.memory.max_batch_size(lambda size: (step(), torch.ones(size)), cap=8) == 8,
    ],
    ids=["find_leak", "max_batch_size"],
)
def test_all_that_a_hidden_step_advances_is_restored(search, ctrl_c, device):
    trainer, calls = Trainer(nn.Linear(32, 2), device), iter(range(99))
    trainer.step()
    before = trainer.state()

    def step():
        trainer.step()
        if ctrl_c and next(calls) == 2:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt) if ctrl_c else contextlib.nullcontext():
        assert search(step)
    assert trainer.state() == before and gc.isenabled() and not gc.get_freeze_count()


def test_a_snapshots_copies_are_no_leak():
    tables, turns = [torch.zeros(256) for _ in range(20)], iter(range(20))
    assert not tc.memory.find_leak(lambda: tables[next(turns)].add_(1)).findings
    assert not any(table.any() for table in tables)


def test_what_stays_changed_is_a_note_and_what_fails_to_restore_a_warning():
    class Stubborn(nn.Module):
        def get_extra_state(self):
            return 1

        def set_extra_state(self, state):
            raise OSError("read-only")

    history = []
    report = tc.memory.find_leak(lambda: history.append(1.0), steps=6)
    assert not report.findings and "history" in str(report)
    assert json.loads(json.dumps(report.to_dict()))["not_restored"] == ["history"]
    assert only(tc.memory.find_leak(list, model=Stubborn(), steps=6)).code == "restore-failed"
    with pytest.warns(UserWarning, match="could not be put back.*read-only"):
        tc.memory.max_batch_size(torch.ones, model=Stubborn(), cap=2)


@pytest.mark.slow
def test_the_work_is_in_step_with_the_live_objects(monkeypatch):
    """The objects that are opened and the names that are made, both counted."""
    work = collections.Counter()

    def counted(function, counter=work):
        def call(*args, **kwargs):
            counter[function.__name__] += 1
            return function(*args, **kwargs)

        return call

    monkeypatch.setattr(references, "edges", counted(references.edges))
    monkeypatch.setattr(holders.Place, "child", counted(holders.Place.child))

    def search(crowd):
        work.clear()
        kept = []
        assert only(tc.memory.find_leak(lambda: kept.append(X + len(crowd)))).names == ("kept",)
        return work.copy()

    base = search([])
    # The snapshot opens each once. The three surveys open only those that hold other objects.
    for count, make, walks in [(200_000, lambda n: (n,), 1), (2_000, lambda _: [X], 4)]:
        more = search([make(n) for n in range(count)]) - base
        assert more["edges"] == pytest.approx(walks * count, rel=0.05) and more["child"] < 100
