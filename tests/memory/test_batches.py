import copy
import itertools
import warnings

import pytest
import torch
from torch import nn

import torchclinic as tc


@pytest.fixture
def training():
    model = nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 4))
    optimizer = torch.optim.Adam(model.parameters())

    def step(size):
        optimizer.zero_grad()
        model(torch.randn(size, 64)).sum().backward()
        optimizer.step()

    return step, {"model": model, "optimizer": optimizer}


def test_the_answer_fits_and_one_more_row_does_not(training):
    step, given = training
    before = copy.deepcopy(given["model"].state_dict())
    size = tc.memory.max_batch_size(step, **given, budget=2**20, margin=0)
    assert tc.memory.max_batch_size(step, **given, budget=2**20) == int(0.9 * size)
    torch.testing.assert_close(given["model"].state_dict(), before, rtol=0, atol=0)
    assert not given["optimizer"].state and given["model"][0].weight.grad is None
    with tc.memory.limit(2**20):
        step(size), step(size)
        with pytest.raises(torch.OutOfMemoryError):
            step(size + 1)


def test_half_built_adam_state_does_not_poison_the_next_trial(training):
    step, given = training

    def failing_in_adam(size):
        if size > 10:
            given["optimizer"].state[given["model"][0].weight] = {"step": torch.tensor(0.0)}
            raise torch.OutOfMemoryError("CUDA out of memory")
        step(size)

    assert tc.memory.max_batch_size(failing_in_adam, **given, margin=0) == 10


def test_a_real_cpu_allocation_failure_counts():
    assert tc.memory.max_batch_size(lambda n: torch.empty(2**60 if n > 5 else n), margin=0) == 5


def test_other_errors_propagate(training):
    step, given = training
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        tc.memory.max_batch_size(lambda n: (step(n), given["model"](torch.ones(n, 3))), **given)
    assert not given["optimizer"].state


def test_the_cap_and_a_step_that_ignores_its_size():
    assert tc.memory.max_batch_size(torch.ones, cap=100) == 100
    with pytest.warns(UserWarning, match="ignore its argument"):
        tc.memory.max_batch_size(lambda size: torch.ones(9)[:size] + 1)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"budget": 1}, "batch of one"), ({"margin": 1}, "margin"), ({"cap": 0}, "cap")],
)
def test_refusals(options, words):
    with pytest.raises(tc.ClinicError, match=words):
        tc.memory.max_batch_size(torch.ones, **options)


def test_the_scheduler_is_restored_and_each_trial_starts_from_it(device):
    model, rates = nn.Linear(64, 64).to(device), set()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def step(size):
        rates.add(scheduler.get_last_lr()[0])
        model(torch.ones(size, 64, device=device)).sum().backward()
        optimizer.step()
        scheduler.step()

    size = tc.memory.max_batch_size(step, scheduler=scheduler, budget=2**16, margin=0)
    assert rates == {0.5, 0.25} and scheduler.last_epoch == 0 and model.weight.grad is None
    with tc.memory.limit(2**16):
        step(size), step(size)
        with pytest.raises(torch.OutOfMemoryError):
            step(size + 1)


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, *, x):
        return self.layer(x)


SHAPES = {
    "padded": lambda size, length: (size, length, 4),
    "time-first": lambda size, length: (length, size, 4),
    "packed": lambda size, length: (size * length, 4),
}


@pytest.mark.parametrize("layout", SHAPES)
def test_samples_of_uneven_length_get_a_warning_and_even_ones_none(layout):
    model = Keywords()

    def search(*lengths):
        drawn = itertools.cycle(lengths)
        return tc.memory.max_batch_size(
            lambda size: model(x=torch.ones(SHAPES[layout](size, next(drawn)))),
            budget=20 * 2 * 16 * 50,
            margin=0,
        )

    with pytest.warns(UserWarning, match="uneven length.*longest"):
        search(11, 30, 50)
    with warnings.catch_warnings(action="error"):
        assert search(50) == 20


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_running_out_inside_torchscript_counts():
    plain = nn.Sequential(nn.Linear(8, 64), nn.Tanh())
    scripted = torch.jit.script(plain)
    with pytest.raises(torch.OutOfMemoryError, match="simulated"), tc.memory.limit(1000):
        scripted(torch.ones(8, 8))
    with pytest.raises(RuntimeError) as other, tc.memory.limit(1000):
        scripted(torch.ones(8, 3))
    assert not isinstance(other.value, torch.OutOfMemoryError)
    size = tc.memory.max_batch_size(lambda n: scripted(torch.ones(n, 8)), budget=2**14, margin=0)
    assert size == 2**14 // (4 * (8 + 64 + 64))
