import copy
import json

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torchvision import models

import torchclinic as tc
from torchclinic import course

IMAGE = torch.linspace(-1, 1, 2 * 3 * 8 * 8).reshape(2, 3, 8, 8).sin()


def mlp():
    return nn.Sequential(
        nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 3)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size", "most"),
    [
        ("resnet50", 32, 0.3),
        ("mobilenet_v2", 32, 0.3),
        ("densenet121", 32, 0.3),
        ("vgg11_bn", 32, 0.3),
        ("convnext_tiny", 32, 0.3),
        ("resnext50_32x4d", 32, 0.3),
        ("efficientnet_b0", 32, 0.35),
        ("vit_b_16", 32, 0.7),
    ],
)
def test_torchvision_models_shrink_and_still_train(name, size, most):
    options = {"image_size": size} if name.startswith("vit") else {}
    model, x = models.get_model(name, num_classes=10, **options), torch.randn(2, 3, size, size)
    small, _ = tc.pruning.shrink(model, x[:1], 0.5)
    assert course.count_parameters(small) < most * course.count_parameters(model)
    output = small(x)
    output.sum().backward()
    assert output.shape == (2, 10) and all(p.grad is not None for p in small.parameters())


def test_shufflenet_is_refused_with_the_likely_cause():
    with pytest.raises(tc.ClinicError, match="channel shuffle"):
        tc.pruning.shrink(models.shufflenet_v2_x0_5(), torch.randn(1, 3, 32, 32), 0.5)


def test_dead_channels_go_first_and_the_outputs_stay():
    model, x = mlp(), torch.randn(5, 4)
    with torch.no_grad():
        for before, after in ((model[0], model[2]), (model[2], model[4])):
            before.weight[::2] = before.bias[::2] = after.weight[:, ::2] = 0
    small, plan = tc.pruning.shrink(model, x, 0.5)
    assert torch.allclose(small(x), model(x), atol=1e-6) and small[2].weight.shape == (16, 32)
    assert plan.skipped == {"4": "it gives the model's output"}
    assert tc.Plan.from_dict(json.loads(json.dumps(plan.to_dict()))) == plan


def test_the_original_flags_masks_modes_and_random_state_survive():
    model = course.small_cnn(3)
    prune.l1_unstructured(model.conv2, "weight", 0.5)
    model.conv1.requires_grad_(False)
    model.bn1.eval()
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        small, _ = tc.pruning.shrink(model, IMAGE, 0.5)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert prune.is_pruned(model) and torch.equal(torch.get_rng_state(), generator)
    assert not prune.is_pruned(small) and (small.conv2.weight == 0).any()
    assert [small.conv1.weight.requires_grad, small.conv2.weight.requires_grad] == [False, True]
    assert [small.bn1.training, small.bn2.training] == [False, True]
    small(IMAGE).sum().backward()
    frozen, _ = tc.pruning.shrink(model.requires_grad_(False), IMAGE, 0.5)
    assert frozen.conv1.out_channels == 8 and not any(p.requires_grad for p in frozen.parameters())


def test_rounding_ranking_and_sparing():
    def widths(ratio, **options):
        small, _ = tc.pruning.shrink(model, torch.ones(1, 4), ratio, **options)
        return small[0].out_features, small[2].out_features

    model = mlp()
    model[0].weight.data[:8] *= 30  # beside these, the layer's other channels look weak
    assert widths(0.3) == (48, 24) and widths(0.3, round_to=1) == (45, 22)
    assert widths(0.99) == (8, 8) and widths(0) == (64, 32)
    assert widths(0.5, ranking="global") == (16, 32)
    assert widths(0.5, spare=["0"]) == widths(0.5, spare=model[0]) == (64, 16)


class Awkward(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.between = between
        self.plain, self.before = nn.Conv2d(3, 16, 1), nn.Conv2d(16, 32, 1)
        self.after = nn.Conv2d(32, 5, 1)

    def forward(self, x):
        return self.after(self.between(self.before(self.plain(x).relu())))


@pytest.mark.parametrize(
    "between",
    [
        lambda x: x.reshape(-1, 32, 8, 8),
        lambda x: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2),
        lambda x: torch.cat(x.chunk(2, dim=1)[::-1], dim=1),
        lambda x: x.flip(1),
        lambda x: x.roll(3, dims=1),
    ],
)
def test_channels_that_cannot_be_followed_are_left_alone(between):
    model = Awkward(between)
    small, plan = tc.pruning.shrink(model, torch.zeros(2, 3, 8, 8), 0.5)
    assert (small.plain.out_channels, small.before.out_channels) == (8, 32)
    assert "before" in str(plan) and small(IMAGE).shape == model(IMAGE).shape


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 32, 2, 2), nn.GroupNorm(4, 32), nn.PReLU(32))
        self.up, self.side = nn.ConvTranspose2d(32, 16, 2, 2), nn.Conv2d(3, 16, 1)
        self.first, self.second = nn.Conv2d(32, 2, 1), nn.Linear(16, 7)
        self.only_in_training = nn.Conv2d(16, 1, 1)

    def forward(self, x, scale):
        up, side = self.up(self.down(x)), self.side(x) * scale
        outputs = {
            "map": self.first(torch.cat([up, side], 1)),
            "class": self.second(up.mean((2, 3))),
        }
        return {**outputs, "extra": self.only_in_training(side)} if self.training else outputs


@pytest.mark.parametrize("example", [(IMAGE, 2.0), {"x": IMAGE, "scale": 2.0}])
def test_several_inputs_outputs_and_a_training_branch(example):
    small, plan = tc.pruning.shrink(Branching(), example, 0.5)
    assert small.up.weight.shape[:2] == (16, 8)
    assert set(plan.skipped) == {"first", "second", "side", "only_in_training"}
    assert [output.shape[1] for output in small(IMAGE, 1).values()] == [2, 7, 1]


def test_tied_and_computed_weights_are_left_alone():
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(7)))
    model[1].weight = model[0].weight
    parametrizations.weight_norm(model[3])
    small, plan = tc.pruning.shrink(nn.DataParallel(model), torch.ones(1, 32), 0.5)
    assert small.module[1].weight is small.module[0].weight and small.module[4].out_features == 16
    assert "tied" in plan.skipped["1"] and "computed" in plan.skipped["3"]


@pytest.mark.parametrize(
    ("model", "size", "options", "words"),
    [
        (mlp, 4, {"ratio": 50}, "give 0.5"),
        (mlp, 4, {"ratio": 0.5, "ranking": "local"}, "'layer' or 'global'"),
        (mlp, 4, {"ratio": 0.5, "spare": ["fc"]}, "no such layer"),
        (mlp, 5, {"ratio": 0.5}, "does not run"),
        (mlp, 4, {"ratio": 0.01}, "round_to"),
        (lambda: nn.Linear(4, 64), 4, {"ratio": 0.5}, "model's output"),
    ],
)
def test_refusals(model, size, options, words):
    with pytest.raises(tc.ClinicError, match=words):
        tc.pruning.shrink(model(), torch.ones(1, size), **options)


def test_the_report_keeps_sparse_apart_from_smaller():
    model, x = mlp(), torch.ones(1, 4)
    masked = copy.deepcopy(model)
    prune.l1_unstructured(masked[2], "weight", 0.5)
    sparse = tc.pruning.report(masked, x, original=model)
    assert {finding.code for finding in sparse.findings} == {
        "hooks-left-on",
        "sparse",
        "not-smaller",
    }
    assert (sparse.size.parameters, sparse.size.zeros, sparse.size.hooks) == (2499, 1024, 1)
    assert sparse.size.multiply_adds == sparse.original.multiply_adds == 4 * 64 + 64 * 32 + 32 * 3
    assert sparse.size.file_bytes > sparse.original.file_bytes + 4 * 2048
    smaller = tc.pruning.report(tc.pruning.shrink(model, x, 0.5)[0], x, original=model)
    assert [finding.code for finding in smaller.findings] == ["smaller"]
    assert smaller.to_dict()["size"]["multiply_adds"] == 4 * 32 + 32 * 16 + 16 * 3


@pytest.mark.parametrize(
    ("middle", "shape", "width"),
    [
        (nn.GroupNorm(16, 64), (3, 8), 32),
        (nn.RMSNorm(64), (3, 8), 16),
        (nn.ReLU(inplace=True), (3, 5, 8), 16),
    ],
)
def test_norms_and_in_place_activations(middle, shape, width):
    model, x = nn.Sequential(nn.Linear(8, 64), middle, nn.Linear(64, 3)), torch.randn(shape)
    small, _ = tc.pruning.shrink(model, x, 0.75)
    assert small[0].out_features == width and small(x).std(dim=0).min() > 1e-4


class ShowsItsWork(nn.Sequential):
    def forward(self, x):
        hidden = self[1](nn.functional.dropout(self[0](x), 0.5, self.training))
        return (self[2](hidden), hidden) if self.training else self[2](hidden)


def test_an_output_that_only_training_returns_keeps_its_size():
    model = ShowsItsWork(nn.Linear(4, 32), nn.Linear(32, 32), nn.Linear(32, 2))
    small, _ = tc.pruning.shrink(model, torch.ones(2, 4), 0.5)
    assert (small[0].out_features, small[1].out_features) == (16, 32)


def test_freezing_hides_no_arithmetic():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), torch.ones(2, 5, 16)
    count = tc.pruning.report(layer, x).size.multiply_adds
    assert tc.pruning.report(layer.requires_grad_(False), x).size.multiply_adds == count > 0
