import copy
import itertools
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.profiler import profile

import torchclinic as tc

KIB = 1024


def kib(count):
    return torch.ones(count * KIB, dtype=torch.uint8)


def test_peak_is_the_most_alive_at_once():
    with tc.memory.track(history=True) as usage:
        first, second = kib(4), kib(2)
        del first
        third = kib(1)
    assert (usage.peak, usage.current) == (6 * KIB, 3 * KIB)
    assert usage.history == [4 * KIB, 6 * KIB, 3 * KIB]
    del second, third
    assert (usage.peak, usage.current) == (6 * KIB, 0)


def test_older_tensors_views_and_in_place_work_cost_nothing():
    older = kib(8)
    with tc.memory.track() as usage:
        older.view(2, -1).t()[1:].add_(1)
        torch.add(older, older, out=older)
        torch.empty(10**9, device="meta")
    assert usage.peak == 0


def test_a_view_keeps_its_whole_storage():
    with tc.memory.track() as usage:
        view = kib(8)[:1]
    assert view.numel() == 1 and usage.current == 8 * KIB


@pytest.mark.parametrize(
    "make",
    [
        lambda older: torch.tensor([0.0] * 256),
        copy.deepcopy,
        lambda older: torch.empty(0).resize_(256),
        lambda older: torch.add(older, 1, out=torch.empty(0)),
        lambda older: torch._foreach_add([older[:128], older[128:]], 1),
    ],
)
def test_every_way_of_making_a_tensor_counts_once(make):
    older = torch.ones(256)
    with tc.memory.track() as usage:
        kept = make(older)
    assert kept is not None and usage.current == KIB


@pytest.mark.filterwarnings("ignore:Sparse")
def test_compressed_sparse_tensors_and_control_flow_operators():
    older, yes = torch.eye(100), torch.tensor(True)
    with tc.memory.track() as usage:
        sparse = older.to_sparse_csr()
    assert usage.current >= sparse.values().nbytes + sparse.col_indices().nbytes
    with tc.memory.track() as usage:
        result = torch.ops.higher_order.cond(yes, torch.sin, torch.cos, (older,))
    assert usage.current == result.nbytes


def test_sparse_gradients_count_by_what_they_store():
    table = nn.Embedding(10_000, 64, sparse=True)
    with tc.memory.track() as usage:
        table(torch.tensor([1, 2])).sum().backward()
    assert 2 * 64 * 4 <= usage.current < 2 * KIB


def two_steps():
    model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.ones(512, 256)).square().mean().backward()
        optimizer.step()


def test_it_agrees_with_the_profilers_allocation_events():
    with tc.memory.track() as usage:
        two_steps()
    with profile(profile_memory=True) as recording:
        two_steps()
    events = [e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    assert usage.peak == pytest.approx(max(itertools.accumulate(sizes)), rel=0.02)


def test_fake_tensors_count_without_allocating():
    with FakeTensorMode(), tc.memory.track() as usage:
        torch.empty(2**38)
    assert usage.peak == 2**40


def test_nested_blocks_each_count_their_own():
    with tc.memory.track() as outer:
        held = kib(1)
        with tc.memory.track() as inner:
            held = torch.cat([held, held])
    assert (outer.peak, inner.peak) == (3 * KIB, 2 * KIB)


def test_the_limit_is_exact_recoverable_and_ends_with_its_block():
    with tc.memory.limit(4 * KIB) as usage:
        held = kib(3)
        with pytest.raises(torch.OutOfMemoryError, match=r"simulated.*2\.0 KiB.*3\.0 KiB of 4\.0"):
            kib(2)
        kib(1)
    assert usage.peak == 4 * KIB and len(held) < len(kib(100))


@pytest.mark.parametrize(("budget", "phase"), [(0.001, 0), (0.5, 1), (2, 2), (6, 3)])
def test_the_limit_strikes_in_forward_backward_and_step(budget, phase):
    model, finished = nn.Linear(512, 512), []
    optimizer, x = torch.optim.Adam(model.parameters()), torch.ones(1, 512)
    try:
        with tc.memory.limit(budget * 2**20):
            loss = model(x).sum()
            finished.append("forward")
            loss.backward()
            finished.append("backward")
            optimizer.step()
            finished.append("step")
    except torch.OutOfMemoryError:
        pass
    assert len(finished) == phase


@pytest.mark.parametrize("bad", [-1, "2GB", None, True, float("nan"), float("inf")])
def test_a_bad_limit_is_refused(bad):
    with pytest.raises(tc.ClinicError, match="number of bytes"), tc.memory.limit(bad):
        pass


def test_forward_and_backward_count_on_any_device(device):
    weight = torch.ones(KIB, device=device, requires_grad=True)
    with tc.memory.track(history=True) as usage:
        weight.exp().sum().backward()
    assert usage.to_dict() == {"peak": 8 * KIB + 8, "current": 4 * KIB, "history": usage.history}


FIRST_USE = """
import random, torch, torchclinic as tc
graphs, state = [], random.getstate()
with tc.memory.track():
    torch.ones(1)
    assert random.getstate() == state
    compiled = torch.compile(lambda x: x.sin() + 1, backend=lambda g, _: graphs.append(g) or g)
    compiled(torch.ones(2))
with tc.memory.limit(2**20):
    compiled(torch.ones(2))
assert not graphs
compiled(torch.ones(2))
assert len(graphs) == 1
"""


@pytest.mark.slow
def test_code_that_ran_in_a_block_still_compiles_afterwards():
    subprocess.run([sys.executable, "-c", FIRST_USE], check=True)
