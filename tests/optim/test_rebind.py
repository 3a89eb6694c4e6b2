import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim import SGD, Adam, lr_scheduler

import torchclinic as tc

pytestmark = pytest.mark.filterwarnings("error")
KINDS = [
    kind
    for kind in vars(torch.optim).values()
    if isinstance(kind, type) and kind not in (torch.optim.Optimizer, torch.optim.SparseAdam)
]


def build(kind, model):
    if kind is torch.optim.LBFGS:
        return kind(model.parameters(), max_iter=2)
    wanted = [p for p in model.parameters() if p.ndim == 2 or kind.__name__ != "Muon"]
    groups = [{"params": wanted[:0:-1], "lr": 0.02}, {"params": wanted[:1]}]
    return kind(groups, lr=0.01, **({"momentum": 0.9} if kind is SGD else {}))


def codes(report):
    return {finding.code: finding.names for finding in report.findings}


def equal(first, second):
    return all(map(torch.equal, first.parameters(), second.parameters()))


@pytest.mark.parametrize("with_source", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_every_optimizer_goes_on_exactly_as_it_would_have(net, train, kind, with_source):
    def started(model):
        optimizer = build(kind, model)
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 10)
        train(model, optimizer, scheduler)
        return model, optimizer, scheduler

    control = started(copy.deepcopy(net))
    _, optimizer, scheduler = started(net)
    clone = copy.deepcopy(net)
    if not with_source:  # each part copied in a call of its own
        optimizer, scheduler = copy.deepcopy(optimizer), copy.deepcopy(scheduler)
    tc.optim.rebind(clone, optimizer, source=net if with_source else None, scheduler=scheduler)
    train(clone, optimizer, scheduler)
    train(*control)
    assert equal(clone, control[0]) and not equal(clone, net)


@pytest.mark.parametrize("kind", KINDS)
def test_every_optimizer_survives_a_new_head(net, train, kind):
    optimizer = build(kind, net)
    train(net, optimizer)
    net.head, kept = nn.Linear(6, 2), optimizer.state.get(net.body.weight)
    report = tc.optim.rebind(net, optimizer)
    assert "head.weight" in codes(report)["added"] and "dropped" in codes(report)
    if kind is not torch.optim.LBFGS:
        assert optimizer.state[net.body.weight].keys() == kept.keys()
        assert any(p is net.head.weight for p in optimizer.param_groups[0]["params"])
    with tc.optim.changes(net) as moved:
        train(net, optimizer)
    assert "head.weight" in moved.parameters and optimizer.state_dict()


def test_sparse_adam_takes_only_sparse_parameters():
    model = nn.Sequential(nn.Embedding(5, 2, sparse=True), nn.Linear(2, 1))
    optimizer = torch.optim.SparseAdam(model[0].parameters())
    model(torch.tensor([1])).sum().backward()
    optimizer.step()
    clone = copy.deepcopy(model)
    for _ in range(2):
        tc.optim.rebind(clone, optimizer)
    (only,) = optimizer.param_groups[0]["params"]
    assert only is clone[0].weight and optimizer.state[only]["step"] == 1


def test_new_tensors_take_the_groups_of_those_they_replace(net):
    groups = [{"params": [p for p in net.parameters() if p.ndim == ndim]} for ndim in (2, 1)]
    optimizer = Adam(groups)
    net.head = nn.Linear(6, 2)
    tc.optim.rebind(net, optimizer)
    assert [{p.ndim for p in group["params"]} for group in optimizer.param_groups] == [{2}, {1}]
    assert not tc.optim.audit(net, optimizer).findings


def test_stored_names_work_when_values_have_changed(net, train):
    optimizer = Adam(nn.DataParallel(net).named_parameters())
    train(net, optimizer)
    clone, moment = copy.deepcopy(net), optimizer.state[net.head.bias]["exp_avg"]
    nn.init.normal_(clone.head.bias)
    prune.l1_unstructured(clone.body, "weight", 0.5)
    tc.optim.rebind(clone, optimizer)
    assert optimizer.state[clone.head.bias]["exp_avg"] is moment and len(optimizer.state) == 6
    assert optimizer.param_groups[0]["param_names"][0] == "body.weight_orig"


def test_source_sees_through_wrappers_and_converts_or_resets_state(net, train):
    optimizer = Adam(net.parameters())
    train(net, optimizer)
    clone = copy.deepcopy(net).double()
    clone.head = nn.Linear(6, 2).double()
    report = tc.optim.rebind(
        torch.compile(clone, backend="eager"), optimizer, source=nn.DataParallel(net)
    )
    assert codes(report)["state-reset"] == ("_orig_mod.head.weight", "_orig_mod.head.bias")
    train(clone, optimizer, steps=1)
    assert [int(optimizer.state[p]["step"]) for p in clone.parameters()] == [4, 4, 4, 4, 1, 1]


@pytest.mark.parametrize("with_source", [True, False])
def test_an_optimizer_of_a_part_stays_one(net, with_source):
    optimizer, clone = SGD(net.head.parameters()), copy.deepcopy(net)
    report = tc.optim.rebind(clone, optimizer, source=net if with_source else None)
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(
        map(id, clone.head.parameters())
    )
    assert "body.weight" in codes(report)["not-in-optimizer"]


def test_state_is_never_matched_by_position(net, train):
    optimizer = Adam(net.parameters())
    train(net, optimizer)
    stranger = copy.deepcopy(net)
    for parameter in stranger.parameters():
        nn.init.normal_(parameter)
    assert "state-reset" in codes(tc.optim.rebind(stranger, optimizer)) and not optimizer.state


def test_equal_twins_lose_their_state_or_are_refused():
    model = nn.ParameterList([torch.ones(2), torch.ones(2)])
    one_group = SGD(model.parameters(), lr=0, momentum=0.9)
    (model[0].sum() - model[1].sum()).backward()
    one_group.step()
    assert codes(tc.optim.rebind(copy.deepcopy(model), one_group))["state-reset"] == ("0", "1")
    two_groups = SGD([{"params": [p]} for p in model])
    with pytest.raises(tc.ClinicError, match="source="):
        tc.optim.rebind(copy.deepcopy(model), two_groups)
    assert two_groups.param_groups[0]["params"][0] is model[0]


def sequential(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
    return lr_scheduler.SequentialLR(optimizer, parts, [4])


SCHEDULERS = [
    sequential,
    lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.9**step),
    lambda o: lr_scheduler.MultiplicativeLR(o, lambda step: 0.9),
    lambda o: lr_scheduler.OneCycleLR(o, 0.1, 20),
    lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 4),
    lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 4),
    lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.StepLR(o, 2), lr_scheduler.LinearLR(o)]),
    lambda o: torch.optim.swa_utils.SWALR(o, 0.05),
]


@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_a_scheduler_keeps_its_place_on_a_fresh_optimizer(net, train, schedule):
    old, control, new = (Adam(net.parameters()) for _ in range(3))
    scheduler, control_scheduler = schedule(old), schedule(control)
    train(net, old, scheduler)
    tc.optim.rebind(net, new, scheduler=scheduler)
    train(net, new, scheduler)
    train(net, control, control_scheduler, steps=6)
    assert {**new.param_groups[0], "params": 0} == {**control.param_groups[0], "params": 0}


@pytest.mark.parametrize("by_hand", [True, False])
@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_a_new_group_extends_the_scheduler(net, train, schedule, by_hand):
    optimizer = SGD([{"params": layer.parameters()} for layer in net[:2]], lr=0.01, momentum=0.9)
    scheduler = schedule(optimizer)
    train(net, optimizer, scheduler)
    if by_hand:
        optimizer.add_param_group({"params": net.head.parameters()})
    tc.optim.rebind(net, optimizer, scheduler=scheduler)
    assert not tc.optim.audit(net, optimizer, scheduler=scheduler).findings
    train(net, optimizer, scheduler)
    first, _, added = scheduler.get_last_lr()
    assert added != 0.01 and (by_hand or added == first)


def test_refusals(net):
    optimizer = SGD(net.parameters())
    with pytest.raises(tc.ClinicError, match="very model"):
        tc.optim.rebind(nn.Linear(1, 1), optimizer, source=copy.deepcopy(net))
    scheduler = lr_scheduler.StepLR(SGD([{"params": m.parameters()} for m in net]), 1)
    with pytest.raises(tc.ClinicError, match="3 parameter groups"):
        tc.optim.rebind(copy.deepcopy(net), optimizer, scheduler=scheduler)
    assert not tc.optim.audit(net, optimizer).findings


def test_equal_values_overrule_a_name_that_has_shifted(train):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    optimizer = Adam(model.named_parameters())
    train(model, optimizer)
    clone, moment = copy.deepcopy(model), optimizer.state[model[1].weight]["exp_avg"]
    clone.insert(1, nn.Linear(4, 4))
    assert codes(tc.optim.rebind(clone, optimizer, source=model))["added"] == ("1.weight", "1.bias")
    assert optimizer.state[clone[2].weight]["exp_avg"] is moment


def test_a_new_head_of_the_same_name_and_shape_starts_fresh(net, train):
    optimizer = Adam(net.named_parameters())
    train(net, optimizer)
    net.head = nn.Linear(6, 3)
    assert codes(tc.optim.rebind(net, optimizer))["state-reset"] == ("head.weight", "head.bias")


def test_home_made_wrappers(net):
    old, new = SGD(net.parameters()), SGD(net.parameters())
    warm_up = lr_scheduler.LinearLR(old)
    warm_up.afterwards = lr_scheduler.StepLR(old, 1)
    tc.optim.rebind(net, new, scheduler=warm_up)
    assert warm_up.afterwards.optimizer is new
    new.inner = old
    with pytest.raises(tc.ClinicError, match=r"optimizer\.inner"):
        tc.optim.rebind(net, new)
