import collections
import dataclasses
import json
import math
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import torchclinic as tc
from torchclinic._core.calling import feed
from torchclinic._core.containers import join_tensors, map_tensors, tensors_in
from torchclinic._core.plain_data import plain_data

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    first: object
    second: object


class Inheriting(Slotted):
    __slots__ = ("__private",)


MAKERS = [
    lambda a, b: [a, b],
    lambda a, b: (a, "words", b),
    lambda a, b: {"a": a, 2: b},
    lambda a, b: collections.OrderedDict(a=a, b=b),
    lambda a, b: collections.defaultdict(list, a=a, b=b),
    lambda a, b: collections.UserDict(a=a, b=b),
    lambda a, b: collections.deque([a, b]),
    lambda a, b: types.SimpleNamespace(a=a, b=b),
    Pair,
    Slotted,
]
SHAPES = st.recursive(st.none(), lambda inner: st.tuples(st.sampled_from(MAKERS), inner, inner))


def built(shape, numbers):
    if shape is None:
        return torch.tensor([float(next(numbers))])
    make, first, second = shape
    return make(built(first, numbers), built(second, numbers))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(SHAPES)
def test_any_nesting_is_walked_in_order_and_rebuilt_as_it_was(shape):
    value = built(shape, iter(range(10**6)))
    found = [tensor.item() for tensor in tensors_in(value)]
    assert found == list(range(len(found)))
    assert map_tensors(lambda t: t + 7, value) == built(shape, iter(range(7, 10**6)))
    assert value == built(shape, iter(range(10**6)))


def test_inherited_slots_and_torchs_own_tuples():
    assert len(list(tensors_in(Inheriting(torch.ones(1), torch.ones(1))))) == 2
    best = map_tensors(torch.neg, torch.ones(2, 3).max(1))
    assert best.values.tolist() == [-1, -1]


def test_a_container_that_holds_itself():
    batch = {"x": torch.ones(1)}
    batch["again"] = [batch]
    doubled = map_tensors(lambda t: 2 * t, batch)
    assert doubled["again"][0] is doubled and doubled["x"] == 2 and batch["x"] == 1


def test_what_holds_no_tensor_is_shared_and_a_model_is_not_data():
    batch = {"x": torch.ones(1), "names": ["a"], "model": nn.Linear(1, 1)}
    copied = map_tensors(torch.neg, batch)
    assert copied["names"] is batch["names"] and copied["model"] is batch["model"]
    assert len(list(tensors_in(batch))) == 1


def test_a_container_that_copies_in_its_own_way_is_refused():
    class Stubborn(dict):
        def __deepcopy__(self, memo):
            return Stubborn({key: value.clone() for key, value in self.items()})

    with pytest.raises(tc.ClinicError, match="Stubborn cannot be rebuilt"):
        map_tensors(torch.neg, Stubborn(x=torch.ones(1)))


def test_joining():
    parts = [Pair(torch.ones(1), {"y": torch.zeros(n)}) for n in (1, 2)]
    joined = join_tensors(torch.cat, parts)
    assert joined.first.tolist() == [1, 1] and joined.second["y"].tolist() == [0, 0, 0]
    with pytest.raises(tc.ClinicError, match="more tensors"):
        join_tensors(torch.cat, [parts[0], Pair(torch.ones(1), None)])


def test_a_batch_is_unpacked_only_if_forward_takes_its_parts():
    class Whole(nn.Module):
        def forward(self, batch):
            return batch

    class Parts(nn.Module):
        def forward(self, first, second):
            return [first, second]

    for batch in (Pair(1, 2), {"first": 1, "second": 2}):
        assert feed(Whole(), batch) is batch and feed(Parts(), batch) == [1, 2]
    assert feed(Whole(), (1,)) == feed(Whole(), {"batch": 1}) == 1


def test_plain_data_is_strict_json():
    value = {1: torch.tensor([math.nan, 1]), "rest": (np.int8(3), Path("a"), Slotted(1j, {2}))}
    value["self"] = value
    assert json.loads(json.dumps(plain_data(value), allow_nan=False)) == {
        "1": ["nan", 1],
        "rest": [3, "a", {"first": "1j", "second": [2]}],
        "self": "...",
    }
