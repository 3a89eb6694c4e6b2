"""Shrink, keep training, save and reload."""

import copy

import pytest
import torch
from torch.optim import SGD, Adam

import torchclinic as tc
from torchclinic import course

X = torch.linspace(-9, 9, 4 * 8 * 8).reshape(4, 1, 8, 8).sin()


def step(model, optimizer):
    optimizer.zero_grad()
    model(X).square().mean().backward()
    optimizer.step()


def codes(report):
    return {finding.code for finding in report.findings}


@pytest.mark.parametrize("with_source", [True, False])
@pytest.mark.parametrize("rounds", [1, 2])
@pytest.mark.parametrize(
    ("build", "key"), [(lambda p: SGD(p, 0.1, 0.9), "momentum_buffer"), (Adam, "exp_avg_sq")]
)
def test_carried_state_is_the_old_state_at_the_kept_indices(build, key, rounds, with_source):
    model = small = course.small_cnn()
    optimizer = build(model.parameters())
    for _ in range(2):
        step(model, optimizer)
    old = {name: optimizer.state[p][key] for name, p in model.named_parameters()}
    for _ in range(rounds):
        small, plan = tc.pruning.shrink(small, X, 0.5, round_to=1)
    report = tc.optim.rebind(small, optimizer, source=model if with_source else None, plan=plan)
    assert codes(report) == {"moved", "state-cut"}

    # Where each weight came from is found from its value, not from the plan.
    for name in ("conv2.weight", "head.weight"):
        before, after = model.get_parameter(name).flatten(), small.get_parameter(name)
        origin = (after.flatten()[:, None] - before).abs().argmin(dim=1)
        assert torch.equal(optimizer.state[after][key].flatten(), old[name].flatten()[origin])
    step(small, optimizer)


def test_adafactors_averaged_state_is_cut_too():
    model = course.small_cnn()
    optimizer = torch.optim.Adafactor(model.parameters())
    step(model, optimizer)
    small, plan = tc.pruning.shrink(model, X, 0.5)
    assert "state-reset" not in codes(tc.optim.rebind(small, optimizer, source=model, plan=plan))
    step(small, optimizer)
    assert optimizer.state[small.head.weight]["step"] == 2


@pytest.mark.parametrize("give_plan", [True, False])
def test_a_twice_pruned_run_resumes_in_a_fresh_full_size_model(give_plan):
    once, _ = tc.pruning.shrink(course.small_cnn(), X, 0.5)
    twice, plan = tc.pruning.shrink(once, X, 0.5, spare=["conv1", "conv2"])
    theirs = Adam(twice.parameters())
    step(twice, theirs)
    tc.checkpoints.save(twice, "file.pt", optimizer=theirs, plan=plan if give_plan else None)
    assert torch.load("file.pt", weights_only=True)["plan"] == plan.to_dict()

    model = course.small_cnn()
    ours = Adam(model.parameters())
    report = tc.checkpoints.load(model, "file.pt", optimizer=ours)
    assert report.plan == plan and str(model) == str(twice) and tc.optim.audit(model, ours).ok
    step(model, ours)
    step(twice, theirs)
    assert torch.equal(model(X), twice(X))
    assert "optimizers-stale" in codes(tc.checkpoints.load(course.small_cnn(), "file.pt"))
    assert "optimizers-stale" not in codes(tc.checkpoints.load(model, "file.pt"))


def test_an_optimizer_is_rebound_even_if_the_file_has_none():
    tc.checkpoints.save(tc.pruning.shrink(course.small_cnn(), X, 0.5)[0], "file.pt")
    model = course.small_cnn()
    optimizer = torch.optim.Adagrad(model.parameters())
    assert "no-optimizer-state" in codes(tc.checkpoints.load(model, "file.pt", optimizer=optimizer))
    with tc.optim.changes(model) as moved:
        step(model, optimizer)
    assert not moved.unchanged


@pytest.mark.parametrize("damage", ["other model", "missing tensor", "bad plan"])
def test_a_refusal_undoes_the_reshaping(damage):
    small, _ = tc.pruning.shrink(course.small_cnn(), X, 0.5)
    tc.checkpoints.save(small, "file.pt")
    saved, model = (
        torch.load("file.pt"),
        course.small_cnn(classes=5 if damage == "other model" else 10),
    )
    if damage == "missing tensor":
        del saved["model"]["head.bias"]
    if damage == "bad plan":
        saved["plan"]["rounds"][0]["layers"]["head"]["forward"] = 1
    torch.save(saved, "file.pt")
    optimizer, before = Adam(model.parameters()), copy.deepcopy(model)
    with pytest.raises(tc.ClinicError):
        tc.checkpoints.load(model, "file.pt", optimizer=optimizer)
    assert str(model) == str(before) and torch.equal(model(X), before(X))
    assert tc.Plan.of(model) is None and not tc.optim.audit(model, optimizer).findings


def test_a_plan_for_another_model_is_not_saved():
    model = course.small_cnn()
    with pytest.raises(tc.ClinicError, match="not the result"):
        tc.checkpoints.save(model, "file.pt", plan=tc.pruning.shrink(model, X, 0.5)[1])


def test_another_models_plan_of_the_same_shapes_is_refused():
    model = course.small_cnn()
    (small, _), (_, other) = (tc.pruning.shrink(m, X, 0.5) for m in (model, course.small_cnn()))
    with pytest.raises(tc.ClinicError, match="another plan"):
        tc.optim.rebind(small, Adam(model.parameters()), source=model, plan=other)


def test_a_shrunken_part_reloads_whole_or_in_part():
    def build(classes=10):
        return torch.nn.Sequential(course.small_cnn(classes=classes), torch.nn.Tanh()).eval()

    source, model = build(), build()
    source[0] = tc.pruning.shrink(source[0], X, 0.5)[0]
    tc.checkpoints.save(source, "file.pt")
    tc.checkpoints.load(model, "file.pt")
    assert torch.equal(model(X), source(X))
    model = build()
    model[0].head = torch.nn.Linear(source[0].head.in_features, 3)
    assert "partial" in codes(tc.checkpoints.load(model, "file.pt", partial=True))
    assert model(X).shape == (4, 3)
