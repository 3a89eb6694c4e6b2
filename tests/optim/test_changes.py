import pytest
import torch
from torch import nn

import torchclinic as tc


def test_parameters_and_buffers_are_told_apart():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    with tc.optim.changes(model) as moved:
        model(torch.randn(4, 2))
        model[0].bias.data[0] = model[0].bias.data[0].nextafter(torch.tensor(9.0))
    assert moved.parameters == ["0.bias"] and len(moved.buffers) == len(moved.unchanged) == 3
    assert str(moved).startswith("1 of 4 parameters moved")


def test_nan_that_stays_and_a_change_that_is_undone_are_no_change(net):
    net.head.bias.data[0] = torch.nan
    with tc.optim.changes(net) as moved:
        net.body.weight.data.neg_().neg_()
    assert moved.parameters == []


def test_lazy_replaced_and_new_layers_count_even_after_an_error():
    model = nn.Sequential(nn.LazyLinear(2, bias=False), nn.Linear(2, 2, bias=False))
    with pytest.raises(KeyError), tc.optim.changes(model) as moved:
        model(torch.ones(1, 3))
        model[1] = nn.Linear(2, 5)
        raise KeyError
    assert moved.parameters == ["0.weight", "1.weight", "1.bias"]
