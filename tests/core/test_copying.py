import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import torchclinic as tc
from torchclinic._core.copying import copy_module


def by_closure(model):
    return lambda x: model.layer(x)


def by_default(model):
    return lambda x, layer=model.layer: layer(x)


def by_list(model):
    layers = [model.layer]
    return lambda x: layers[0](x)


def by_another_function(model):
    inner = by_list(model)
    return lambda x: inner(x)


def by_parameter(model):
    weight, bias = model.layer.parameters()
    return lambda x, *, bias=bias: x @ weight.T + bias


@pytest.mark.parametrize(
    "make", [by_closure, by_default, by_list, by_another_function, by_parameter]
)
def test_a_function_on_the_copy_uses_the_copy(make):
    model = nn.Module()
    model.layer = nn.Linear(2, 2)
    model.run = make(model)
    twin = copy_module(model)
    for parameter in twin.parameters():
        nn.init.zeros_(parameter)
    assert not twin.run(torch.ones(2)).any() and model.run(torch.ones(2)).all()


def test_masks_and_ties_survive_and_hooks_still_feed_the_readers_list():
    model, seen = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3))), []
    model[1].weight = model[0].weight
    prune.l1_unstructured(model[2], "weight", 0.5)
    model.register_forward_hook(lambda *_: seen.append(1))
    x, twin, quiet = torch.ones(2), copy_module(model), copy_module(model, readers_hooks=False)
    assert twin[0].weight is twin[1].weight is not model[0].weight
    assert torch.equal(twin(x), quiet(x)) and seen == [1]
    twin[0].register_forward_hook(lambda *_: seen.append(2))
    assert torch.equal(model(x), quiet(x)) and seen == [1, 1]


def test_what_cannot_be_copied_is_refused():
    model = nn.Linear(1, 1)
    model.lock = threading.Lock()
    with pytest.raises(tc.ClinicError, match=r"cannot be copied.*lock"):
        copy_module(model)
