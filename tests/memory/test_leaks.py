import collections
import copy
import functools
import io
import logging
import queue
import sys
import types

import pytest
import torch
from torch import nn

import torchclinic as tc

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
    in_the_gradient,
]


@pytest.mark.parametrize("make", LEAKS)
def test_the_holder_is_named(make, model):
    step, name = make(model)
    found = only(tc.memory.find_leak(step, model=model))
    assert (found.severity, found.names[0]) == ("error", name)


def test_a_holder_inside_a_library(monkeypatch):
    monkeypatch.setattr(logging, "stash", [], raising=False)
    report = tc.memory.find_leak(lambda: sys.modules["logging"].stash.append(X + 1), steps=6)
    assert only(report).names == ("logging.stash",)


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
