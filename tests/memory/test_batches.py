import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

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


LABELS = torch.tensor([0, 1, -100, 2, -100, -100, -100, -100, 1, 1])
WEIGHTS = torch.tensor([1.0, 5.0, 0.3])
LOSSES = {
    "ignored labels": (nn.CrossEntropyLoss(), LABELS, 1),
    "class weights": (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), LABELS, 1),
    "a sum": (nn.CrossEntropyLoss(reduction="sum"), LABELS, 1),
    "reshaped": (lambda o, y: F.cross_entropy(o.view(-1, 3), y.view(-1)), LABELS[:, None], 1),
    "soft labels": (nn.CrossEntropyLoss(WEIGHTS), torch.rand(10, 3), 1),
    "squared error": (F.mse_loss, torch.rand(10, 3), 1),
    "scaled": (lambda o, y: 2 * F.cross_entropy(o, y), LABELS, 2),
    "a root": (lambda o, y: F.mse_loss(o, y).sqrt(), torch.rand(10, 3), 2),
    "contrastive": (lambda o, y: F.cross_entropy(o @ o.T, y), torch.arange(10), 2),
    "neighbours": (lambda o, y: F.mse_loss(o[1:], y[:-1]), torch.rand(10, 3), 2),
    "no target": (lambda o, y: o.var(0).sum(), None, 2),
}


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("name", LOSSES)
def test_chunks_give_the_full_batchs_gradient(name):
    loss, y, passes = LOSSES[name]
    whole, x, rows = nn.Linear(5, 3), torch.randn(10, 5, requires_grad=True), []
    chunked = copy.deepcopy(whole)
    chunked.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    (wanted := loss(whole(x.sin()), y)).backward()
    for_x, x.grad = x.grad, None
    value = tc.memory.backward_in_chunks(chunked, x.sin(), y, loss=loss, chunk_size=4)
    assert value == pytest.approx(wanted.item(), rel=1e-5) and max(rows) == 4
    assert (len(rows) > 3) == (passes == 2)
    torch.testing.assert_close([*gradients(chunked), x.grad], [*gradients(whole), for_x])


def test_two_passes_use_the_same_dropout_masks():
    model, x = nn.Sequential(nn.Linear(5, 8), nn.Dropout(), nn.Linear(8, 3)), torch.randn(10, 5)
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    torch.cat([twin(part) for part in x.split(4)]).var().backward()
    torch.manual_seed(1)
    tc.memory.backward_in_chunks(model, x, None, loss=lambda o, _: o.var(), chunk_size=4)
    torch.testing.assert_close(gradients(model), gradients(twin))


def test_running_out_in_backward_halves_the_chunks_and_keeps_earlier_gradients():
    model = nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 1))
    x, y = torch.randn(256, 8), torch.randn(256, 1)
    F.mse_loss(model(x), y).backward()
    twice = [2 * gradient for gradient in gradients(model)]
    with tc.memory.limit(1.2 * 2**20):
        loss = F.mse_loss(model(x), y)
        with pytest.raises(torch.OutOfMemoryError):
            torch.autograd.grad(loss, model[0].weight)
        del loss
        tc.memory.backward_in_chunks(model, x, y, loss=F.mse_loss)
    torch.testing.assert_close(gradients(model), twice)
    with pytest.raises(torch.OutOfMemoryError, match="one row"), tc.memory.limit(9000):
        tc.memory.backward_in_chunks(model, x, y, loss=F.mse_loss)
    torch.testing.assert_close(gradients(model), twice)


def test_batch_norm_is_said_not_to_be_equivalent():
    with pytest.warns(UserWarning, match="not equivalent.*BatchNorm"):
        x = torch.randn(8, 3)
        tc.memory.backward_in_chunks(nn.BatchNorm1d(3), x, x, loss=F.mse_loss, chunk_size=4)


@pytest.mark.parametrize(
    ("rows", "loss", "words"),
    [(3, F.mse_loss, "3, 4 rows"), (4, nn.MSELoss(reduction="none"), "one number"), (4, 1, "loss")],
)
def test_chunks_refuse(rows, loss, words):
    with pytest.raises(tc.ClinicError, match=words):
        tc.memory.backward_in_chunks(
            nn.Linear(1, 1), torch.ones(4, 1), torch.ones(rows, 1), loss=loss
        )
