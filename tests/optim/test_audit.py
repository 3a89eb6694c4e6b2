import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim import SGD, Adam, lr_scheduler

import torchclinic as tc


def found(*arguments, **options):
    report = tc.optim.audit(*arguments, **options)
    return {finding.code: (finding.severity, *finding.names) for finding in report.findings}


def test_a_copy_and_a_replaced_head(net):
    optimizer = Adam(net.parameters())
    assert list(found(copy.deepcopy(net), optimizer)) == ["stale-optimizer"]
    net.head = nn.Linear(6, 2)
    assert found(net, optimizer) == {"replaced-parameters": ("error", "head.weight", "head.bias")}


def test_a_layer_unfrozen_later_and_a_losss_parameter(net):
    optimizer = SGD([*net[1:].parameters()])
    assert found(net, optimizer) == {"not-in-optimizer": ("error", "body.weight", "body.bias")}
    optimizer = SGD([*net.parameters(), nn.Parameter(torch.ones(()))])
    assert found(net, optimizer) == {"foreign-parameters": ("warning",)}


@pytest.mark.parametrize("shares_memory", [True, False])
def test_a_tie_lost_to_assign(shares_memory):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    optimizer = SGD(model.parameters())
    assert not found(model, optimizer)
    state = {k: v if shares_memory else v.clone() for k, v in model.state_dict().items()}
    model.load_state_dict(state, assign=True)
    assert found(model, optimizer)["lost-tie"] == ("error", "0.weight", "1.weight")


@pytest.mark.parametrize(
    ("make", "code"),
    [
        (lambda: [nn.Linear(2, 2)], "unregistered-layers"),
        (lambda: {"a": (nn.Linear(2, 2),)}, "unregistered-layers"),
        (lambda: SimpleNamespace(scale=nn.Parameter(torch.ones(2))), "unregistered-layers"),
        (lambda: nn.Parameter(torch.ones(2)).to(torch.float64), "not-a-parameter"),
        (lambda: nn.Parameter(torch.ones(2)).view(1, 2) * 0.1, "not-a-parameter"),
        (lambda: torch.ones(2, requires_grad=True), "not-a-parameter"),
    ],
)
def test_what_the_model_does_not_register(net, make, code):
    net.head.hidden = make()
    assert found(net, SGD(net.parameters())) == {code: ("error", "head.hidden")}


def test_schedulers_on_another_optimizer(net):
    optimizer, other = SGD(net.parameters()), SGD(net.parameters())
    assert "scheduler-elsewhere" in found(net, optimizer, scheduler=lr_scheduler.StepLR(other, 1))
    parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.StepLR(optimizer, 1)]
    sequence = lr_scheduler.SequentialLR(optimizer, parts, [2])
    assert not found(net, optimizer, scheduler=sequence)
    parts[1].optimizer = other
    wanted = {"scheduler-elsewhere": ("error", "StepLR inside SequentialLR")}
    assert found(net, optimizer, scheduler=sequence) == wanted


@pytest.mark.parametrize(
    ("build", "ok"),
    [
        (lambda o: lr_scheduler.LambdaLR(o, lambda step: 1), False),
        (lambda o: lr_scheduler.OneCycleLR(o, 0.1, 10), False),
        (lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 5), False),
        (lambda o: lr_scheduler.StepLR(o, 1), True),
        (lr_scheduler.ReduceLROnPlateau, True),
    ],
)
def test_a_group_added_under_a_scheduler(net, build, ok):
    optimizer = SGD(net[:2].parameters(), momentum=0.9)
    scheduler = build(optimizer)
    optimizer.add_param_group({"params": net.head.parameters()})
    assert list(found(net, optimizer, scheduler=scheduler)) == ([] if ok else ["scheduler-groups"])


@pytest.mark.parametrize("kind", [Adam, torch.optim.Adafactor, torch.optim.LBFGS])
def test_state_from_another_model(net, train, kind):
    optimizer = kind(net.parameters())
    train(net, optimizer)
    assert not found(net, optimizer)
    net.head = nn.Linear(6, 2)
    other = kind(net.parameters())
    other.load_state_dict(optimizer.state_dict())
    assert list(found(net, other)) == ["state-shape"] and not tc.optim.audit(net, other).ok


def test_state_left_behind_by_a_conversion(net, train):
    optimizer = Adam(net.parameters())
    train(net, optimizer)
    assert list(found(net.double(), optimizer)) == ["state-type"]


def test_one_layer_in_two_optimizers(net):
    wanted = {"shared-parameters": ("warning", "norm.weight", "norm.bias")}
    assert found(net, SGD(net[:2].parameters()), SGD(net[1:].parameters())) == wanted


def test_sound_set_ups_raise_no_alarm(net, train):
    lazy, recurrent = nn.LazyLinear(3), nn.LSTM(2, 2)
    parametrizations.weight_norm(net.head)
    net.body.bias.requires_grad_(False)
    optimizer = Adam(p for p in net.parameters() if p.requires_grad)
    prune.l1_unstructured(net.body, "weight", 0.5)
    net.shortcuts, net.teacher = [net.body, net], [nn.Linear(2, 2).requires_grad_(False)]
    net.shortcuts.append(net.shortcuts)
    train(net, optimizer)
    net.last_output = net(torch.ones(1, 4, requires_grad=True))
    for model in (net, nn.DataParallel(net), torch.compile(net, backend="eager")):
        assert not found(model, optimizer)
    assert not found([lazy, recurrent], SGD(lazy.parameters()), Adam(recurrent.parameters()))
    assert torch.nn.parameter.is_lazy(lazy.weight)


def test_arguments_of_the_wrong_kind(net):
    optimizer = SGD(net.parameters())
    for arguments in ([optimizer, net], [net], [net, optimizer, lr_scheduler.StepLR(optimizer, 1)]):
        with pytest.raises(tc.ClinicError, match=r"model|scheduler="):
            tc.optim.audit(*arguments)


def test_a_way_back_to_the_parent_and_cloned_blocks_are_no_fault(net):
    net.head.parent = [net]
    assert not found(net.head, SGD(net.head.parameters()))
    clones = nn.Sequential(copy.deepcopy(net), copy.deepcopy(net))
    assert list(found(clones, SGD(net.parameters()))) == ["stale-optimizer"]
