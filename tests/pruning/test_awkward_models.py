"""Awkward models and batches, on every device."""

import collections
import json
import random

import pytest
import torch
from torch import nn
from zoo import Record, Slotted, holding_itself

import torchclinic as tc

pytest.importorskip("torch_pruning")


class Around(nn.Module):
    """Half of its hidden channels are dead, so the right cut computes the same."""

    def __init__(self, before=lambda x: x, after=lambda z: z, between=lambda h: h):
        super().__init__()
        self.first, self.last = nn.Linear(4, 32), nn.Linear(32, 3)
        self.before, self.between, self.after = before, between, after
        with torch.no_grad():
            self.first.weight[::2] = self.first.bias[::2] = self.last.weight[:, ::2] = 0

    def forward(self, batch):
        return self.after(self.last(self.between(self.first(self.before(batch)))))


@pytest.fixture
def x(device):
    return torch.randn(5, 4).to(device)


def test_every_generator_is_left_alone(x, device):
    def draws():
        return torch.rand(2).tolist(), torch.rand(2, device=device).tolist(), random.random()

    def seed():
        torch.manual_seed(7)
        random.seed(7)
        draws()  # so that seeding again would show

    model = Around(lambda x: x + torch.randn_like(x) + 0 * random.random()).to(device)
    seed()
    wanted = draws()
    seed()
    small, _ = tc.pruning.shrink(model, x, 0.5)
    tc.pruning.report(small, x, original=model)
    assert draws() == wanted and small.first.out_features == 16


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda t: Record(t, 2 * t), lambda held: held.logits),
        (Slotted, lambda held: held.logits),
        (lambda t: collections.UserDict(a=t), lambda held: held["a"]),
        (holding_itself, lambda held: held["self"]["logits"]),
    ],
    ids=["named tuple", "slots", "UserDict", "holds itself"],
)
def test_containers_in_and_out(x, device, pack, unpack):
    model = Around(unpack, pack).to(device)
    small, plan = tc.pruning.shrink(model, pack(x), 0.5)
    torch.testing.assert_close(unpack(small(pack(x))), unpack(model(pack(x))))
    size = tc.pruning.report(small, pack(x)).size
    assert list(plan.skipped) == ["last"] and size.multiply_adds == 5 * (4 * 16 + 16 * 3)
    assert tc.pruning.Size(**json.loads(json.dumps(size.to_dict()))) == size


def test_a_forward_that_changes_its_input(x, device):
    model, kept = Around(lambda x: x.div_(2)).to(device), x.clone()
    small, _ = tc.pruning.shrink(model, x, 0.5)
    tc.pruning.report(small, x, original=model)
    assert torch.equal(x, kept) and small.first.out_features == 16
    torch.testing.assert_close(small(x.clone()), model(x.clone()))


def test_a_lambda_on_the_model_follows_the_copy(x, device):
    model = Around().to(device)
    model.forward = lambda x: model.last(model.first(x))
    small, _ = tc.pruning.shrink(model, x, 0.5)
    small(x).sum().backward()
    assert small.first.weight.grad.shape == (16, 4) and model.first.weight.grad is None


def test_gradient_hooks_are_not_dropped_in_silence():
    (model := Around()).first.weight.register_hook(torch.neg)
    with pytest.warns(UserWarning, match=r"hooks on first\.weight"):
        tc.pruning.shrink(model, torch.ones(1, 4), 0.5)


@pytest.mark.parametrize(
    ("between", "dtype"),
    [
        (lambda h: h.flip(1), torch.float32),
        (lambda h: h.flip(1), torch.complex64),
        # Torch-Pruning's own search never ends on a rotary embedding.
        (lambda h: h + torch.cat([-h[:, 16:], h[:, :16]], 1), torch.float32),
    ],
    ids=["flipped", "complex", "rotary"],
)
def test_channels_that_are_mixed_stay(between, dtype, device):
    model = Around(between=between)
    model.first, model.last = nn.Linear(4, 32, dtype=dtype), nn.Linear(32, 3, dtype=dtype)
    with pytest.raises(tc.ClinicError, match=r"Left alone: .*first"):
        tc.pruning.shrink(model.to(device), torch.randn(5, 4, dtype=dtype).to(device), 0.5)


def test_attention_pooling_leaves_the_blocks_before_it_free():
    class Pooling(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.score, self.head = nn.Linear(4, 8), nn.Linear(8, 1), nn.Linear(8, 3)
            self.block = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8))

        def forward(self, x):
            h = self.embed(x)
            h = h + self.block(h)
            return self.head(self.score(h).softmax(1).mT @ h)

    assert tc.pruning.shrink(Pooling(), torch.randn(2, 5, 4), 0.5)[0].block[0].out_features == 16


def test_a_layer_with_weights_of_its_own_is_left_alone():
    model = nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 32), nn.Linear(32, 3))
    model[0].adapter = nn.Parameter(torch.ones(32, 2))  # as LoRA's, which eval mode does not use
    small, plan = tc.pruning.shrink(model, torch.ones(1, 4), 0.5)
    assert (small[0].out_features, small[1].out_features) == (32, 16)
    assert "extra weights" in plan.skipped["0"]


@pytest.mark.filterwarnings("ignore")
def test_quantized_and_scripted_models_are_told_to_prune_first():
    from torch.ao import quantization

    model = nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 3))
    with pytest.raises(tc.ClinicError, match="script the result"):
        tc.pruning.shrink(torch.jit.script(model), torch.ones(1, 4), 0.5)
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    with pytest.raises(tc.ClinicError, match="should come after pruning"):
        tc.pruning.shrink(quantization.prepare_qat(model), torch.ones(1, 4), 0.5)


@pytest.mark.parametrize("tool", [tc.pruning.report, lambda *given: tc.pruning.shrink(*given, 0.5)])
def test_a_lazy_model_is_refused(tool):
    with pytest.raises(tc.ClinicError, match="Run or load it first"):
        tool(nn.Sequential(nn.LazyLinear(32), nn.Linear(32, 2)), torch.ones(1, 4))
