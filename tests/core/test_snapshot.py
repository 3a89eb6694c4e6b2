import collections
import functools
import itertools
import random
import signal
import types

import numpy as np
import pytest
import torch
from torch import nn

import torchclinic as tc
from torchclinic._core.snapshot import Snapshot, restoring

GLOBAL_AVERAGE = {"weight": torch.zeros(2)}
global_count = 0


def run(step, *parts):
    with restoring(step, *parts) as snapshot:
        step()
        step()
    assert not snapshot.findings()
    return snapshot.not_restored()


def test_tensors_come_back_however_they_were_changed(device):
    zeros = functools.partial(torch.zeros, 2, device=device)
    in_place, by_data, rebound, total = zeros(), zeros(), zeros(), zeros()
    nested, base = [{"a": zeros()}], zeros()
    first, view, weight = rebound, base[1:], zeros(requires_grad=True)

    def step():
        nonlocal rebound, total
        torch._foreach_add_([in_place, view], 1)
        by_data.data = by_data.data + 1
        rebound, nested[0]["a"] = rebound + 1, nested[0]["a"] + 1
        total += weight + 1
        GLOBAL_AVERAGE["weight"] = GLOBAL_AVERAGE["weight"] + 1

    assert run(step) == ()
    everything = in_place, by_data, rebound, total, nested[0]["a"], base, GLOBAL_AVERAGE["weight"]
    assert not any(tensor.any() for tensor in everything)
    assert rebound is first and total.grad_fn is None and not total.requires_grad


def test_a_model_that_was_not_given_is_copied_only_if_it_is_written_to(device):
    teacher, norm = nn.Linear(64, 64).to(device), nn.BatchNorm1d(64).to(device)
    x = torch.randn(4, 64, device=device)

    def step():
        with torch.no_grad():
            norm(teacher(x))

    with restoring(step) as snapshot:
        step()
        assert norm.running_mean.any()
    assert not norm.running_mean.any() and norm.num_batches_tracked == 0
    assert id(teacher.weight.untyped_storage()) in snapshot._uncopied


def test_generators_of_the_readers_own():
    own = torch.Generator(), np.random.default_rng(0), np.random.RandomState(0), random.Random(0)

    def draw():
        return torch.rand((), generator=own[0]).item(), *(each.random() for each in own[1:])

    with restoring(draw):
        drawn = draw()
    assert draw() == drawn


def test_the_readers_objects_come_back_whole():
    class Schedule:
        __slots__ = ("later", "position")

    schedule, state = Schedule(), types.SimpleNamespace(log=[], seen=collections.Counter("a"))
    schedule.position = 0

    def step():
        schedule.position += 1
        schedule.later = state.new = 1
        state.log.append(1)
        state.seen["a"] += 1

    assert run(step) == ()
    assert schedule.position == 0 and not hasattr(schedule, "later")
    assert vars(state) == {"log": [], "seen": {"a": 1}}


def test_plain_variables_stay_as_the_step_left_them_and_are_named():
    losses, history, numbers, calls, idle = [], {"loss": []}, itertools.count(), 0, []

    def step():
        nonlocal calls
        global global_count
        calls, global_count = calls + 1, global_count + 1
        losses.append(next(numbers) + len(idle))
        history["loss"].append(1)

    assert set(run(step)) == {"losses", "history['loss']", "numbers", "calls", "global_count"}
    assert losses == [0, 1] and calls == 2


def test_hooks_keep_their_order():
    model, order = nn.Identity(), []
    model.register_forward_hook(lambda *_: order.append(1))
    model.register_forward_hook(lambda *_: order.append(0), prepend=True)
    snapshot = Snapshot(model)
    model.register_forward_hook(lambda *_: order.append(2))
    snapshot.restore()
    model(0)
    assert order == [0, 1]


class Stateful(nn.Linear):
    def get_extra_state(self):
        return 0

    def set_extra_state(self, state):
        next(self.troubles, lambda: None)()


def raising(error):
    def trouble():
        raise error

    return trouble


@pytest.mark.parametrize(
    "trouble", [lambda: signal.raise_signal(signal.SIGINT), raising(KeyboardInterrupt)]
)
def test_ctrl_c_waits_for_the_restore(trouble):
    model = Stateful(2, 2)
    model.troubles, before = iter([trouble]), model.weight.clone()
    with pytest.raises(KeyboardInterrupt), restoring(None, model):
        nn.init.zeros_(model.weight)
    assert torch.equal(model.weight, before)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_part_that_fails_is_reported_and_stops_no_other():
    model = Stateful(2, 2)
    model.troubles, before = iter([raising(OSError("no way back"))]), model.weight.clone()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    found = tc.checkup(model, optimizer, step).findings[0]
    assert (found.code, found.names) == ("restore-failed", ("Stateful (no way back)",))
    assert torch.equal(model.weight, before)


def test_lazy_weights_and_buffers_are_lazy_again():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    with restoring(None, model):
        model(torch.ones(2, 4))
    assert all(layer.has_uninitialized_params() for layer in model)
    assert model(torch.ones(2, 5)).shape == model[1].running_mean.expand(2, 3).shape
