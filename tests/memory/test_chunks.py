import collections
import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

import torchclinic as tc

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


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


def test_two_passes_use_the_same_dropout_masks(device):
    model, x = mlp(nn.Dropout()).to(device), torch.randn(10, 5, device=device)
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    torch.cat([twin(part) for part in x.split(4)]).var().backward()
    torch.manual_seed(1)
    tc.memory.backward_in_chunks(model, x, None, loss=lambda o, _: o.var(), chunk_size=4)
    torch.testing.assert_close(gradients(model), gradients(twin))


@pytest.mark.slow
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


def matches_the_whole_batch(build, x, y, loss, call=lambda model, x: model(x), device="cpu"):
    """The value, gradients and buffers, against plain PyTorch on a twin. It returns the model."""
    torch.manual_seed(0)
    whole = build().to(device)
    torch.manual_seed(0)
    chunked = build().to(device)
    (wanted := loss(call(whole, x), y)).backward()
    value = tc.memory.backward_in_chunks(chunked, x, y, loss=loss, chunk_size=4)
    assert value == pytest.approx(wanted.item(), rel=1e-4)
    ours, theirs = ([*gradients(each), *each.buffers()] for each in (chunked, whole))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)
    return chunked


def mlp(*middle):
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), *middle, nn.Linear(8, 3))


def coupling(output, y):
    return F.cross_entropy(output, y) + output.var(0).sum()


def batch(device="cpu"):
    return torch.randn(10, 5).to(device), (torch.arange(10) % 3).to(device)


EITHER_WAY = pytest.mark.parametrize("loss", [F.cross_entropy, coupling], ids=["1 pass", "2"])


@EITHER_WAY
@pytest.mark.parametrize("norm", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_norm_takes_one_power_iteration(norm, loss, device):
    matches_the_whole_batch(lambda: mlp(norm(nn.Linear(8, 8))), *batch(device), loss, device=device)


@EITHER_WAY
def test_a_parameters_hooks_see_the_whole_gradient_once(loss, device):
    x, y = batch(device)
    model, seen = mlp().to(device), []
    wanted = torch.autograd.grad(loss(model(x), y), model[0].weight)[0]
    model[0].weight.register_hook(lambda gradient: gradient / gradient.norm())
    model[0].weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    tc.memory.backward_in_chunks(model, x, y, loss=loss, chunk_size=4)
    torch.testing.assert_close([*seen, model[0].weight.grad], [wanted / wanted.norm()] * 2)


class Normalising(nn.Module):
    def forward(self, x):
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient / gradient.norm())
        return x


def with_backward_hook(hook):
    layer = nn.Tanh()
    layer.register_full_backward_hook(hook)
    return layer


@EITHER_WAY
@pytest.mark.parametrize(
    "layer", [Normalising, lambda: with_backward_hook(lambda _, g, __: (g[0] / g[0].norm(),))]
)
def test_a_hook_that_changes_an_activations_gradient_is_doubted(layer, loss):
    with pytest.warns(UserWarning, match="hook.*one chunk at a time"):
        tc.memory.backward_in_chunks(mlp(layer()), *batch(), loss=loss, chunk_size=4)


def test_a_hook_that_only_looks_is_not():
    looking = lambda: mlp(with_backward_hook(lambda *_: None))  # noqa: E731
    matches_the_whole_batch(looking, *batch(), F.cross_entropy)


def test_a_chunk_of_a_class_with_no_weight_still_has_a_smoothed_loss(device):
    y = torch.tensor([1, 2, 1, 2, 0, 0, 0, 0, 1, 0], device=device)
    loss = nn.CrossEntropyLoss(torch.tensor([0.0, 1.0, 2.0], device=device), label_smoothing=0.2)
    matches_the_whole_batch(mlp, batch(device)[0], y, loss, device=device)


class TimeFirst(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = kind()

    def forward(self, x):
        output = self.layer(x)
        return output[0] if isinstance(output, tuple) else output


@pytest.mark.parametrize(
    "kind", [lambda: nn.GRU(4, 4), lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.1)]
)
def test_time_first_input_is_refused(kind, device):
    model, x = TimeFirst(kind).to(device), torch.randn(10, 6, 4, device=device)
    with pytest.raises(tc.ClinicError, match="time-first"):
        tc.memory.backward_in_chunks(model, x, x.cos(), loss=F.mse_loss, chunk_size=4)
    assert all(gradient is None for gradient in gradients(model))


@EITHER_WAY
def test_a_forward_hook_counts_as_part_of_the_model(loss):
    def hooked(change):
        model = mlp()
        model[0].register_forward_hook(lambda _, __, output: change(output))
        return model

    matches_the_whole_batch(lambda: hooked(torch.sin), *batch(), loss)

    def in_place(output):
        output -= output.mean(0)

    for centre in (lambda output: output - output.mean(0), in_place):
        with pytest.raises(tc.ClinicError, match="that sample alone"):
            tc.memory.backward_in_chunks(hooked(centre), *batch(), loss=loss, chunk_size=4)


class Carrying(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.state = nn.LSTMCell(5, 3), None

    def forward(self, x):
        goes_on = self.state is not None and len(self.state[0]) == len(x)
        output, memory = self.cell(x, self.state if goes_on else None)
        self.state = output.detach(), memory.detach()
        return output


class Policy(nn.Linear):
    def forward(self, x):
        return torch.distributions.Normal(super().forward(x), 1.0)


class Observing(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.register_buffer("largest", torch.zeros(()))

    def forward(self, x):
        self.largest.copy_(self.largest.maximum(x.norm()))
        return super().forward(x / self.largest)


@pytest.mark.parametrize(
    ("build", "loss", "words"),
    [
        (Carrying, F.cross_entropy, "hidden state"),
        (Observing, F.cross_entropy, "largest.*Freeze"),
        (
            lambda: Policy(5, 1),
            lambda policy, y: policy.log_prob(y[:, None]).mean(),
            "distribution",
        ),
    ],
)
def test_other_models_that_chunks_would_change_are_refused(build, loss, words):
    model, (x, y) = build(), batch()
    model(x / 100)
    with pytest.raises(tc.ClinicError, match=words):
        tc.memory.backward_in_chunks(model, x, y, loss=loss, chunk_size=4)


class Balancing(nn.Module):
    def forward(self, x):
        self.side_loss = x.mean(0).square().sum()
        return x


@pytest.mark.parametrize("share", [0, 1])
def test_a_side_loss_on_a_module_is_refused(share, device):
    model = mlp(layer := Balancing()).to(device)

    def loss(output, y):
        return F.cross_entropy(output, y) + layer.side_loss if share else layer.side_loss

    with pytest.raises(tc.ClinicError, match="side loss"):
        tc.memory.backward_in_chunks(model, *batch(device), loss=loss, chunk_size=4)
    assert all(each is None for each in gradients(model)) and not hasattr(layer, "side_loss")


def test_a_side_loss_that_is_not_used_and_a_penalty_on_the_weights_are_fine():
    matches_the_whole_batch(lambda: mlp(Balancing()), *batch(), coupling)
    model, (x, y) = mlp(), batch()

    def loss(output, y):
        return F.cross_entropy(output, y) + model[0].weight.square().sum()

    wanted = torch.autograd.grad(loss(model(x), y), list(model.parameters()))
    tc.memory.backward_in_chunks(model, x, y, loss=loss, chunk_size=4)
    torch.testing.assert_close(gradients(model), list(wanted))


def test_a_new_start_does_not_double_the_gradient_of_a_losss_own_tensor():
    model, (x, y), scale = mlp(), batch(), torch.tensor(2.0, requires_grad=True)
    failures = [torch.OutOfMemoryError("out of memory")]

    def loss(output, y):
        return F.cross_entropy(output * scale, y)

    def fail_once(*_):
        if failures:
            raise failures.pop()

    wanted = torch.autograd.grad(loss(model(x), y), scale)[0]
    model[1].register_full_backward_hook(fail_once)
    tc.memory.backward_in_chunks(model, x, y, loss=loss)
    assert not failures and scale.grad.item() == pytest.approx(wanted.item(), rel=1e-4)


Pair = collections.namedtuple("Pair", "held doubled")


@dataclasses.dataclass(slots=True)
class Slotted:
    held: torch.Tensor


def holding_itself(tensor):
    container = {"held": tensor}
    container["self"] = container
    return container


CONTAINERS = {
    "named tuple": (lambda tensor: Pair(tensor, 2 * tensor), lambda box: box.doubled),
    "slots": (Slotted, lambda box: box.held),
    "UserDict": (lambda tensor: collections.UserDict(held=tensor), lambda box: box["held"]),
    "cyclic": (holding_itself, lambda box: box["self"]["held"]),
}


class Boxed(nn.Module):
    def __init__(self, pack, unpack):
        super().__init__()
        self.net, self.pack, self.unpack = mlp(), pack, unpack

    def forward(self, box):
        return self.pack(self.net(self.unpack(box)))


@pytest.mark.parametrize("name", CONTAINERS)
def test_batches_labels_and_outputs_may_be_containers(name):
    (pack, unpack), x, y = CONTAINERS[name], torch.randn(10, 5), torch.randn(10, 3)

    def loss(output, labels):
        return F.mse_loss(unpack(output), unpack(labels))

    matches_the_whole_batch(lambda: Boxed(pack, unpack), pack(x), pack(y), loss)


@pytest.mark.parametrize(("loss", "rows"), [(F.cross_entropy, 3 + 3 + 10), (coupling, 3 + 3 + 20)])
def test_it_runs_no_more_rows_than_it_needs(loss, rows):
    seen = []

    class Counting(nn.Linear):
        def forward(self, x):
            seen.append(len(x))
            return super().forward(x)

    tc.memory.backward_in_chunks(Counting(5, 3), *batch(), loss=loss, chunk_size=4)
    assert sum(seen) == rows
    tc.memory.backward_in_chunks(Counting(5, 3), *batch(), loss=loss)
    assert sum(seen) == rows + 10
