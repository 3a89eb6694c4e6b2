"""Transformers keep their hidden size, and attributes that repeat a width never mislead."""

import copy
import json
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import torchclinic as tc

pytest.importorskip("torch_pruning")
pytestmark = pytest.mark.filterwarnings("error:These attributes")

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def shapes(model):
    return {name: parameter.shape for name, parameter in model.named_parameters()}


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("DistilBertForSequenceClassification", "hidden_dim"),
        ("BertForSequenceClassification", "intermediate_size"),
        ("LlamaForCausalLM", "intermediate_size"),
    ],
)
def test_a_transformer_loses_only_feed_forward_width(name, setting, attention, device):
    transformers = pytest.importorskip("transformers")
    kind = getattr(transformers, name)

    def build(width):
        return kind(kind.config_class(**SIZES, **{setting: width}, attn_implementation=attention))

    ids = torch.randint(1, 50, (2, 7)).to(device)
    batch = transformers.BatchEncoding({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    model = build(64).to(device).eval()
    small, plan = tc.pruning.shrink(model, batch, 0.5)
    assert shapes(small) == shapes(build(32)) == shapes(kind(small.config))
    assert getattr(model.config, setting) == 64 and "feeds attention" in repr(plan)

    small.save_pretrained("small")
    tc.checkpoints.save(small, "small.pt")
    shared = (reloaded := build(64)).config
    tc.checkpoints.load(reloaded, "small.pt")
    assert (getattr(reloaded.config, setting), getattr(shared, setting)) == (32, 64)
    assert reloaded.base_model.config is reloaded.config
    for twin in (kind.from_pretrained("small"), reloaded):
        torch.testing.assert_close(twin.to(device).eval()(**batch).logits, small(**batch).logits)


@pytest.mark.slow
def test_torchvisions_attributes_follow():
    models, x = pytest.importorskip("torchvision.models"), torch.randn(1, 3, 32, 32)
    small, _ = tc.pruning.shrink(models.mobilenet_v2(), x, 0.5)
    assert small.last_channel == small.classifier[1].in_features == 640
    for block in small.features:
        x = block.eval()(x)
        assert x.shape[1] == block.out_channels
    vit = models.VisionTransformer(32, 8, 1, 2, hidden_dim=32, mlp_dim=64)
    small, _ = tc.pruning.shrink(vit, torch.randn(1, 3, 32, 32), 0.5)
    assert (small.hidden_dim, small.mlp_dim) == (32, 32)


class Net(nn.Sequential):
    def __init__(self, widths=(4, 64, 32, 3), **settings):
        layers = [nn.Linear(*pair) for pair in pairwise(widths)]
        super().__init__(*layers)
        vars(self).update(settings)


def shrunk(model, **options):
    return tc.pruning.shrink(model, torch.ones(2, model[0].in_features), 0.5, **options)


@pytest.mark.parametrize("config", [dict, SimpleNamespace])
def test_settings_follow_through_two_rounds_and_into_a_fresh_model(config):
    def build():
        return Net(num_features=32, batch_size=64, config=config(hidden_dim=64, epochs=64))

    small, plan = shrunk(shrunk(model := build())[0])
    tc.Plan.from_dict(json.loads(json.dumps(plan.to_dict()))).apply(fresh := build())
    for each in (small, fresh):
        assert (each.num_features, each.batch_size) == (8, 64)
        assert each.config == config(hidden_dim=16, epochs=64)
    assert model.config == build().config and not plan.stale


def test_a_refused_load_leaves_the_settings():
    def build():
        return Net(num_features=32, config=SimpleNamespace(hidden_dim=64))

    tc.checkpoints.save(shrunk(build())[0], "file.pt")
    saved = torch.load("file.pt")
    del saved["model"]["2.bias"]
    torch.save(saved, "file.pt")
    with pytest.raises(tc.ClinicError):
        tc.checkpoints.load(model := build(), "file.pt")
    assert (model.num_features, model.config.hidden_dim) == (32, 64)


def test_the_inputs_and_outputs_sizes_are_not_taken_for_a_hidden_one():
    small, plan = shrunk(Net((32, 32, 32), input_dim=32, out_features=32))
    assert (small.input_dim, small[0].out_features, small.out_features) == (32, 16, 32)
    assert not plan.stale


@pytest.mark.parametrize(
    ("widths", "settings", "options"),
    [
        ((4, 32, 32, 3), {"hidden_dim": 32}, {"spare": ["0"]}),
        ((4, 64, 32, 3), {"hidden_sizes": [64, 32]}, {}),
        ((4, 64, 32, 3), {"feature_info": [{"num_chs": 64}]}, {}),
        ((4, 64, 32, 3), {"width": 64}, {}),
        ((32, 32, 3), {"num_features": 32}, {}),
    ],
)
def test_a_setting_with_no_sure_value_is_named(widths, settings, options):
    ((name, value),) = copy.deepcopy(settings).items()
    with pytest.warns(UserWarning, match=f"full one's widths: {name}"):
        small, plan = shrunk(Net(widths, **settings), **options)
    assert getattr(small, name) == value and plan.stale == [name] and name in repr(plan)


def test_a_setting_that_forward_computes_with_is_left():
    class Scaled(Net):
        def forward(self, x):
            return super().forward(x) / self.hidden_dim

    with pytest.warns(UserWarning, match="hidden_dim"):
        assert shrunk(Scaled(hidden_dim=64))[0].hidden_dim == 64


@pytest.mark.parametrize("settings", [{"_version": [1, 2]}, {"n": [1, "two"]}, {"n": [4, 0]}, []])
def test_a_plan_with_damaged_settings_is_refused(settings):
    data = {"rounds": [{"tensors": {}, "layers": {}, "settings": {"": settings}}], "skipped": {}}
    with pytest.raises(tc.ClinicError, match="damaged"):
        tc.Plan.from_dict(data)
