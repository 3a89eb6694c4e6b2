"""The right result of each tool, worked out in plain PyTorch. Each takes a case and a result."""

import contextlib
import json
import math
from pathlib import Path

import pytest
import torch
import traces
from torch.nn.utils import prune

import torchclinic as tc

CLOSE = {"rtol": 2e-3, "atol": 2e-5}  # a GPU's convolutions round to about three digits
CLOSE_IN_BFLOAT16 = {"rtol": 2e-2, "atol": 1e-3}


def codes(report):
    return [finding.code for finding in report.findings]


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def checkup(case, report):
    def never_clearing():
        case.loss().backward()
        case.optimizer.step()

    assert report.ok
    assert "gradients-not-cleared" in codes(tc.checkup(case.model, case.optimizer, never_clearing))


def watch(case, run):
    twin = case.twin()
    with tc.watch(warn=False) as faulty:
        for _ in range(3):
            twin.loss().backward()
            twin.optimizer.step()
    assert "gradients-not-cleared" in codes(faulty.report)
    assert run.to_dict()["steps"] == 1 and codes(run.report)[0] != "checking-failed"
    trains_the_same_in(tc.watch(warn=False), case)


def breakdown(case, run):
    assert run.steps == 1 and sum(run.shares.values()) == pytest.approx(1)
    longer = trains_the_same_in(tc.profiling.breakdown(), case)
    assert longer.steps >= 2 and longer.layers and "checking-failed" not in codes(longer.report)
    assert all(longer.shares[phase] > 0 for phase in ("backward", "optimizer"))


def trains_the_same_in(tool, case):
    weights = []
    for block in (contextlib.nullcontext(), tool):
        twin = case.twin()
        with block as run:
            for _ in range(6):
                twin.step()
        weights.append(traces.values(twin.model.state_dict()))
    assert weights[0] == weights[1]
    return run


def audit(case, report):
    assert report.ok
    assert codes(tc.optim.audit(case.model, case.twin().optimizer))[0] == "stale-optimizer"


def rebind(case, report):
    assert report.ok
    assert trains_alike(case, case.twin())


def trains_alike(case, other):
    for each in (case, other):
        torch.manual_seed(1)
        each.step()
    return case.score() == pytest.approx(other.score(), rel=1e-5)


def changes(case, moved):
    before = dict(case.twin().model.named_parameters())
    now = dict(case.model.named_parameters())
    assert moved.parameters == [n for n in now if traces.values(now[n]) != traces.values(before[n])]
    assert moved.parameters


def save(case, _):
    places = set()
    torch.load("saved.pt", weights_only=True, map_location=lambda s, place: places.add(place) or s)
    ours, by_hand = case.twin(seed=5), case.twin(seed=5)
    tc.checkpoints.load(ours.model, "saved.pt", optimizer=ours.optimizer, scheduler=ours.scheduler)
    for part in ("model", "optimizer", "scheduler"):
        getattr(by_hand, part).load_state_dict(getattr(case, part).state_dict())
    assert places == {"cpu"} and trains_alike(ours, by_hand)


def load(case, report):
    assert report.ok
    wanted = torch.load("plain.pt", weights_only=True)
    torch.testing.assert_close(dict(case.model.state_dict()), dict(wanted), rtol=0, atol=0)


def inspect(case, report):
    saved = torch.load("plain.pt", weights_only=True)
    wanted = {key: list(value.shape) for key, value in saved.items() if torch.is_tensor(value)}
    assert {key: entry["shape"] for key, entry in report.entries[""].items()} == wanted


def shrink(case, result):
    small, plan = result
    assert count(small) < count(case.model)
    assert not {*map(id, small.parameters())} & {*map(id, case.model.parameters())}
    tc.checkpoints.save(small, "small.pt", plan=plan)
    other = case.twin(seed=5)
    for layer in other.model.modules():
        if hasattr(layer, "weight_mask"):  # `shrink` makes masks permanent
            prune.remove(layer, "weight")
    tc.checkpoints.load(other.model, "small.pt")
    assert other.score() == pytest.approx(case.score(small), rel=1e-5)


def report(case, result):
    assert result.size.parameters == count(case.model) and result.size.multiply_adds > 0


def find_leak(case, report):
    kept = []
    assert not report.findings
    found = tc.memory.find_leak(lambda: kept.append(case.loss()), model=case.model, steps=6)
    assert [(f.code, f.names) for f in found.findings] == [("leak-graph", ("kept",))]


def predict_peak(case, prediction):
    case.optimizer.zero_grad()
    with tc.memory.track() as usage:
        case.step()
    parameters = list(case.model.parameters())
    assert prediction.gradients >= sum(p.grad.nbytes for p in parameters if p.grad is not None)
    weights = sum(t.nbytes for t in (*parameters, *case.model.buffers()) if not t.is_sparse)
    state = sum(t.nbytes for own in case.optimizer.state.values() for t in own.values())
    # `track` misses the scratch inside operators, which weighs much in so small a model.
    assert 0.8 <= prediction.peak / (weights + state + usage.peak) <= 3


BUDGET = 2**17


def max_batch_size(case, size):
    def two_steps(samples):
        twin = case.twin()
        with tc.memory.limit(BUDGET):
            twin.step(samples), twin.step(samples)

    two_steps(size)
    with pytest.raises(torch.OutOfMemoryError):
        two_steps(math.ceil(size * 1.25) + 1)


def backward_in_chunks(case, value):
    whole = case.twin()
    loss = whole.loss()
    loss.backward()
    if case.animal.is_random:
        assert value == pytest.approx(loss.item(), rel=0.5)
        return
    assert value == pytest.approx(loss.item(), rel=1e-3)
    close = CLOSE_IN_BFLOAT16 if case.animal.in_bfloat16 else CLOSE
    for ours, theirs in zip(case.model.parameters(), whole.model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, **close)
    torch.testing.assert_close(list(case.model.buffers()), list(whole.model.buffers()), **CLOSE)


def watched_step(case, watched):
    """The step that ran in the block went as it would have outside."""
    twin = case.twin()
    twin.step()
    assert case.score() == pytest.approx(twin.score(), rel=1e-5)
    peak = watched.peak if hasattr(watched, "peak") else watched.series["tensors"][0]
    assert peak >= sum(p.grad.nbytes for p in case.model.parameters() if p.grad is not None)


def ensemble(case, trained):
    for index, alone in enumerate((case.twin(), case.twin(seed=5))):
        before, optimizer = (
            case.twin(alone.seed).score(),
            torch.optim.SGD(alone.model.parameters(), lr=0.1),
        )
        for _ in range(2):
            optimizer.zero_grad()
            alone.loss().backward()
            optimizer.step()
        score = case.score(trained.member(index))
        assert score != before
        assert score == pytest.approx(alone.score(), rel=0.2 if case.animal.is_random else 1e-3)
    assert len(trained.history.loss) == 2


def outputs_of(case):
    return case.twin().model(case.x).shape[1]


def estimator(case, fitted):
    x = case.inputs.cpu()
    scaled = (x - x.mean(0)) / x.std(0, correction=0)
    with torch.no_grad():
        first, second = (fitted.ensemble_.member(i)(scaled.clone()) for i in range(2))
    assert not torch.allclose(first, second) and fitted.n_iter_ == 2
    if hasattr(fitted, "classes_"):
        found, wanted = fitted.predict_proba(x.numpy()), (first.softmax(1) + second.softmax(1)) / 2
    else:
        found, wanted = (
            fitted.target_scaler_.transform(fitted.predict(x.numpy())),
            (first + second) / 2,
        )
    close = {"rtol": 0, "atol": 1e-2} if case.animal.in_bfloat16 else CLOSE
    torch.testing.assert_close(torch.tensor(found).float(), wanted.float(), **close)


def compare(case, comparison):
    assert list(comparison) == ["first", "second"] and comparison["second"].seconds > 0


def difference(case, calls):
    assert calls["aten::linear"] == 3


def merge_traces(case, path):
    events = json.loads(Path(path).read_text("utf-8"))["traceEvents"]
    assert sum(event.get("name") == "aten::linear" for event in events) == 3 + 6


def timeline(case, picture):
    assert picture.png.startswith(b"\x89PNG")


def explain(case, report):
    assert codes(report) == ["matmul-shapes"]


def release(case, freed):
    assert freed >= 0 and math.isfinite(case.score())


def gpus(case, found):
    assert any(gpu.device == case.device for gpu in found) == (case.device.type == "cuda")


def preflight(case, report):
    assert report.ok
