"""Every engine must equal separate training with torch.optim."""

import random
from functools import partial
from itertools import pairwise

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as fn

import torchclinic as tc
from torchclinic.ensemble import engine_choice
from torchclinic.ensemble.graph import block, one_hot

ACTIVATIONS = [
    *(nn.ReLU, nn.Tanh, nn.Sigmoid, nn.GELU, nn.SiLU, nn.Mish, nn.SELU, nn.ReLU6, nn.Hardswish),
    *(nn.Identity, partial(nn.ReLU, True), partial(nn.GELU, "tanh"), partial(nn.ELU, 0.5)),
    *(partial(nn.LeakyReLU, 0.2), partial(nn.Softplus, 2), partial(nn.Hardtanh, -0.2, 0.3)),
    *(partial(nn.CELU, 0.5), partial(nn.Softmax, 1), partial(nn.LogSoftmax, -1)),
]


def labels(rows, width):
    return torch.randint(width, (rows,))


# Each is a loss, a maker of its targets, and the layers that must come before it.
LOSSES = [
    (nn.MSELoss(), torch.randn, []),
    (nn.MSELoss(reduction="sum"), torch.randn, []),
    (fn.binary_cross_entropy_with_logits, torch.rand, []),
    (nn.BCELoss(), torch.rand, [nn.Sigmoid()]),
    (nn.CrossEntropyLoss(), labels, []),
    (nn.CrossEntropyLoss(label_smoothing=0.25), labels, []),
    (nn.CrossEntropyLoss(), torch.rand, []),
    (nn.CrossEntropyLoss(), lambda rows, width: torch.rand(rows, width).softmax(1), []),
    (nn.NLLLoss(), labels, [nn.LogSoftmax(1)]),
    (lambda z, y: fn.cross_entropy(z, y, torch.arange(1.0, z.shape[1] + 1)), labels, []),
    (nn.HuberLoss(), torch.randn, []),
    (lambda z, y: 3 * fn.mse_loss(z, y) + z.mean() ** 2, torch.randn, []),
]


def perceptron(widths, activation=nn.ReLU, bias=True, last=()):
    layers = [
        part for sizes in pairwise(widths) for part in (nn.Linear(*sizes, bias), activation())
    ]
    return nn.Sequential(*layers[:-1], *last)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["mlp", "vmap", "loop"])
@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.integers(0, 2**32))
def test_random_shapes_losses_and_optimizers(agrees, engine, seed):
    torch.manual_seed(seed)
    pick = random.Random(seed)
    count, rows = pick.randint(1, 4), pick.randint(3, 14)
    widths = [pick.randint(1, 6) for _ in range(pick.randint(1, 3))] + [pick.randint(2, 4)]
    loss, targets, last = pick.choice(LOSSES)
    shape = widths, pick.choice(ACTIVATIONS), pick.random() < 0.8, last
    options = dict(
        pick.choice([{}, {}, {"momentum": 0.9}, {"optimizer": "adam"}, {"optimizer": "adamw"}])
    )
    for name in pick.sample(["lr", "weight_decay"], pick.randint(0, 2)):
        options[name] = pick.choice([0.03, [pick.uniform(0, 0.05) for _ in range(count)]])
    data, held_out = ((torch.randn(n, widths[0]), targets(n, widths[-1])) for n in (rows, 5))
    members = [perceptron(*shape) for _ in range(count)]
    options |= {"batch_size": pick.randint(1, 16), "bootstrap": pick.random() < 0.3}
    history = agrees(members, *data, loss=loss, engine=engine, validation=held_out, **options)
    assert history.engine == engine


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(agrees, activation):
    members = [perceptron([3, 5, 2], activation, last=[nn.Tanh(), nn.ReLU()]) for _ in range(2)]
    assert (
        agrees(members, 3 * torch.randn(9, 3), torch.rand(9, 2), loss=fn.mse_loss).engine == "mlp"
    )


@pytest.mark.parametrize("bias", [True, False])
def test_one_hot_inputs_in_several_blocks_and_stretches(agrees, monkeypatch, bias):
    monkeypatch.setattr(one_hot, "SPARSE_FROM_WEIGHTS", 0)
    monkeypatch.setattr(block, "_STRETCH_ENTRIES", 1000)
    monkeypatch.setattr(engine_choice, "_CACHE_BYTES", 5000)
    x = fn.one_hot(labels(50, 60), 60) * torch.randn(50, 1) * (torch.rand(50, 1) < 0.5)
    members, y = [perceptron([60, 4, 3], bias=bias) for _ in range(5)], labels(50, 3)
    agrees(members, x, y, loss=fn.cross_entropy, lr=[0.1, 0.2, 0.3, 0, 1], validation=(x, y))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x)
    backward = staticmethod(lambda _, gradient: -gradient)


class Custom(nn.Module):
    def __init__(self, compute, extra=nn.Identity):
        super().__init__()
        self.b, self.a, self.extra = nn.Linear(4, 4), nn.Linear(4, 4), extra()
        self.compute, self.calls = compute, 0

    def forward(self, x):
        return self.compute(self, x)


def counting(m, x):
    m.calls += 1
    return m.a(x) if m.calls % 2 else m.b(x)


def without_gradient(m, x):
    with torch.no_grad():
        x = m.a(x)
    return m.b(x)


def replacing_a_buffer(m, x):
    if m.training:
        m.extra.running_mean = 0.9 * m.extra.running_mean + 0.1 * m.a(x).mean(0).detach()
    return m.b(m.a(x) - m.extra.running_mean)


def keeping_features(m, x):
    m.features = m.a(x)
    return m.b(m.features)


def changing_a_view(m, x):
    h = m.a(x)
    h[:, :2].relu_()
    return m.b(h)


def through_extra(m, x):
    return m.b(m.extra(m.a(x)))


@pytest.mark.parametrize(
    ("engine", "compute", "extra"),
    [
        ("mlp", lambda m, x: m.b(m.a(x.view(x.size(0), -1)).tanh()), nn.Identity),
        ("mlp", lambda m, x: torch.relu(x @ m.a.weight + m.a.bias) @ m.b.weight.T, nn.Identity),
        ("mlp", lambda m, x: m.a(x), nn.Identity),
        ("mlp", lambda m, x: m.b(m.a(x).relu()) + x, nn.Identity),
        ("mlp", lambda m, x: m.b(2 * m.a(x)), nn.Identity),
        ("mlp", lambda m, x: m.a(m.a(x).relu()), nn.Identity),
        ("mlp", lambda m, x: m.b(m.a(x).detach()), nn.Identity),
        ("mlp", lambda m, x: m.a(x) if m.training else m.b(x), nn.Identity),
        ("mlp", through_extra, partial(nn.BatchNorm1d, 4)),
        ("mlp", through_extra, partial(nn.LayerNorm, 4)),
        ("vmap", lambda m, x: m.b(m.a(x).softmax(0)), nn.Identity),
        ("vmap", lambda m, x: m.a(x) - m.b(x).mean(0), nn.Identity),
        ("vmap", lambda m, x: m.a(x) - m.b(x)[:1], nn.Identity),
        ("vmap", lambda m, x: m.a(x).erf(), nn.Identity),
        ("vmap", lambda m, x: m.a(x) / len(x), nn.Identity),
        ("vmap", lambda m, x: m.a(x) if len(x) == 4 else m.b(x), nn.Identity),
        ("vmap", without_gradient, nn.Identity),
        ("vmap", changing_a_view, nn.Identity),
        ("loop", through_extra, partial(nn.BatchNorm1d, 4, momentum=None)),
        ("loop", replacing_a_buffer, partial(nn.BatchNorm1d, 4)),
        ("loop", keeping_features, nn.Identity),
        ("loop", lambda m, x: m.b(Reversed.apply(m.a(x))), nn.Identity),
        ("loop", lambda m, x: m.a(x) * m.b(x).mean().item(), nn.Identity),
        ("loop", lambda m, x: m.extra(x[:, None])[0][:, 0], partial(nn.LSTM, 4, 4, 1, True, True)),
        ("loop", lambda m, x: m.extra(x[:, None])[0][:, 0], partial(nn.GRU, 4, 4, 1, True, True)),
        ("loop", lambda m, x: m.extra(x[:, None])[:, 0], partial(nn.Conv1d, 1, 1, 1)),
        ("loop", through_extra, partial(nn.TransformerEncoderLayer, 4, 2, 4, 0.0)),
    ],
)
def test_the_engine_follows_what_forward_computes(agrees, engine, compute, extra):
    members, data = [Custom(compute, extra) for _ in range(4)], torch.randn(2, 10, 4)
    history = agrees(members, *data, loss=fn.mse_loss, momentum=0.5, weight_decay=0.1)
    assert history.engine == engine and history.reason


def hooked():
    model = perceptron([4, 3, 4])
    model[0].register_forward_hook(lambda _, __, output: output * 2)
    return model


def frozen():
    model = perceptron([4, 3, 4])
    model[0].requires_grad_(False)
    return model


def tied():
    model = perceptron([4, 4, 4])
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    ("make", "engine"),
    [
        (hooked, "loop"),
        (frozen, "mlp"),
        (tied, "mlp"),
        (lambda: perceptron([4, 3, 4], partial(nn.LeakyReLU, torch.rand(()).item())), "loop"),
    ],
)
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_what_a_list_of_layers_would_hide(agrees, make, engine, optimizer):
    members, data = [make() for _ in range(4)], torch.randn(2, 10, 4)
    assert agrees(members, *data, loss=fn.mse_loss, optimizer=optimizer).engine == engine


@pytest.mark.parametrize("compute", [counting, lambda m, x: m.a(x) if random.random() else x])
def test_python_state_needs_the_loop(compute):
    ensemble, data = tc.ensemble.Ensemble([Custom(compute) for _ in range(4)]), torch.randn(2, 8, 4)
    assert ensemble.fit(*data, loss=fn.mse_loss, lr=0.1, epochs=1).engine == "loop"
    with pytest.raises(tc.ClinicError, match='"mlp" cannot be used: `forward`'):
        ensemble.fit(*data, loss=fn.mse_loss, lr=0.1, epochs=1, engine="mlp")


def test_a_squeezed_output_and_ignored_labels(agrees):
    x, members = torch.randn(10, 2, 2), [Custom(lambda m, x: m.a(x.flatten(1))) for _ in range(2)]
    y = torch.tensor([0, 1, 2, 3, -100, 1, 2, 3, 0, 1])
    assert agrees(members, x, y, loss=fn.cross_entropy).engine == "mlp"
    members = [nn.Sequential(nn.Flatten(), nn.Linear(4, 1), nn.Flatten(0)) for _ in range(2)]
    assert "closed form" in agrees(members, x, torch.rand(10), loss=fn.mse_loss).reason


@pytest.mark.parametrize("engine", ["mlp", "vmap", "loop"])
def test_dropout_masks_are_independent_and_off_in_eval_mode(engine):
    twin = nn.Sequential(nn.Linear(4, 200), nn.Dropout(0.75), nn.Linear(200, 4))
    ensemble, (x, y) = tc.ensemble.Ensemble([twin, twin]), torch.randn(2, 1, 4)
    assert not torch.equal(*ensemble(x)) and torch.allclose(*ensemble.eval()(x))
    history = ensemble.fit(
        x, y, loss=fn.mse_loss, lr=0.1, epochs=1, engine=engine, validation=(x, y)
    )
    moved = [ensemble.member(i)[0].bias != twin[0].bias for i in range(2)]
    assert not torch.equal(*moved) and all(25 < mask.sum() < 75 for mask in moved)
    score = fn.mse_loss(ensemble.member(0)(x), y).item()
    assert history.validation_loss[0, 0].item() == pytest.approx(score)


def test_padding_stays_zero_under_a_bootstrap(agrees):
    members = [
        nn.Sequential(nn.Embedding(3, 2, 0), nn.Flatten(), nn.Linear(4, 4)) for _ in range(4)
    ]
    agrees(members, torch.randint(3, (9, 2)), torch.randn(9, 4), loss=fn.mse_loss, bootstrap=True)


@pytest.mark.parametrize("engine", ["mlp", "vmap", "loop"])
def test_a_layer_in_eval_mode_stays_so(engine):
    member = nn.Sequential(nn.BatchNorm1d(4).eval(), nn.Linear(4, 4))
    ensemble = tc.ensemble.Ensemble([member] * 2)
    ensemble.fit(*torch.randn(2, 8, 4), loss=fn.mse_loss, lr=0.1, epochs=1, engine=engine)
    assert not ensemble.member(0)[0].running_mean.any() and not ensemble.member(0)[0].training


def test_training_under_autocast_converges():
    x, ensemble = torch.randn(32, 4).float(), tc.ensemble.Ensemble([nn.Linear(4, 4).float()])
    with torch.autocast("cpu", torch.bfloat16):
        history = ensemble.fit(x, x, loss=fn.mse_loss, lr=0.5, epochs=40)
    assert history.loss[-1] < 0.01


def test_a_squeeze_survives_any_number_of_rows():
    ensemble = tc.ensemble.Ensemble([Custom(lambda m, x: m.a(x)[:, :1].squeeze())] * 2)
    assert [ensemble.predict(torch.ones(n, 4)).mean.numel() for n in (1, 1025)] == [1, 1025]
