"""The engine mlp on graphs of its operators, against each member trained alone."""

import random
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as fn

import torchclinic as tc
from torchclinic.ensemble import engine_choice
from torchclinic.ensemble.graph import block
from torchclinic.ensemble.graph.operators import OPERATORS
from torchclinic.ensemble.graph.tracing import trace

WIDTH, CATEGORIES = 4, 5
FUNCTIONS = [
    *(fn.relu, fn.relu6, fn.leaky_relu, fn.elu, fn.celu, fn.selu, fn.gelu, fn.silu, fn.mish),
    *(fn.hardswish, fn.hardsigmoid, fn.hardtanh, fn.softplus, torch.tanh, torch.sigmoid),
    *(torch.abs, torch.sin, torch.cos, torch.neg, torch.detach, torch.clone),
]


def vector():
    return nn.Parameter(torch.randn(WIDTH))


def linear(inputs=WIDTH, outputs=WIDTH, **options):
    return lambda: nn.Linear(inputs, outputs, **options)


def gated(layer, a, b, _):
    value, gate = layer(a).chunk(2, dim=1)
    return value * fn.silu(gate)


def in_place(layer, a, b, _):
    h = layer(a)
    h += b
    return fn.relu(h, inplace=True)


def nothing():
    return None


# Each is a maker of its layer, and a function of that, two earlier values and the categories.
STEPS = [
    *((nothing, lambda _, a, b, c, f=f: f(a)) for f in FUNCTIONS),
    *[(linear(), lambda m, a, b, c: m(a))] * 6,
    (linear(bias=False), lambda m, a, b, c: m(a)),
    (lambda: linear()().requires_grad_(False), lambda m, a, b, c: m(a)),
    (linear(), lambda m, a, b, c: m(m(a).tanh())),
    (linear(), lambda m, a, b, c: m(a) + b @ m.weight),
    (linear(), lambda m, a, b, c: a @ m.weight.T + m.bias),
    (linear(), lambda m, a, b, c: fn.linear(a, m.weight * m.weight.sigmoid(), m.bias)),
    (linear(), lambda m, a, b, c: m(a.unsqueeze(1)).squeeze(1)),
    (linear(), in_place),
    (linear(outputs=2 * WIDTH), gated),
    (linear(outputs=2 * WIDTH), lambda m, a, b, c: fn.glu(m(a))),
    (linear(outputs=1), lambda m, a, b, c: (g := m(a).sigmoid()) * a + (1 - g) * b),
    (linear(2 * WIDTH), lambda m, a, b, c: m(torch.cat([a, b], 1))),
    (linear(2 * WIDTH), lambda m, a, b, c: m(torch.stack([a, b], -1).flatten(1))),
    (linear(2), lambda m, a, b, c: m(a[:, 1:3]) + m(a[:, :2])),
    (linear(3), lambda m, a, b, c: m(a[:, [3, 0, 3]])),
    (linear(2), lambda m, a, b, c: m(a.view(-1, 2, 2).transpose(1, 2).sum(-1))),
    (lambda: nn.LayerNorm(WIDTH, eps=0.1), lambda m, a, b, c: m(a)),
    (lambda: nn.LayerNorm(WIDTH, 0.1, elementwise_affine=False), lambda m, a, b, c: m(a)),
    (lambda: nn.RMSNorm(WIDTH, eps=0.1), lambda m, a, b, c: m(a)),
    (lambda: nn.BatchNorm1d(WIDTH, eps=0.1), lambda m, a, b, c: m(a)),
    (lambda: nn.BatchNorm1d(WIDTH, 0.1, 0.3, affine=False), lambda m, a, b, c: m(a) * m(b)),
    (lambda: nn.PReLU(WIDTH), lambda m, a, b, c: m(a)),
    (nn.PReLU, lambda m, a, b, c: m(a)),
    (lambda: nn.Embedding(CATEGORIES, WIDTH), lambda m, a, b, c: a + m(c[:, 0])),
    (lambda: nn.Embedding(CATEGORIES, 2, padding_idx=1), lambda m, a, b, c: m(c).flatten(1)),
    (lambda: nn.Embedding(CATEGORIES + 1, WIDTH), lambda m, a, b, c: m(c + 1).mean(1) * a),
    (lambda: nn.ParameterList([vector()]), lambda m, a, b, c: a * m[0].tanh().exp()),
    (lambda: nn.ParameterList([vector(), vector()]), lambda m, a, b, c: a + (m[0] + m[1])[None]),
    (nothing, lambda _, a, b, c: a + b),
    (nothing, lambda _, a, b, c: (a**2 + 1).sqrt().log() + b.abs().log1p() + a.tanh() ** 3),
    (nothing, lambda _, a, b, c: torch.addcmul(a, a.clamp(-0.5, 0.3), b.clip(min=0.1))),
    (linear(WIDTH + 1), lambda m, a, b, c: m(torch.column_stack([a, b[:, 0]]))),
    (nothing, lambda _, a, b, c: a - b / 2),
    (nothing, lambda _, a, b, c: a * b.tanh()),
    (nothing, lambda _, a, b, c: a / (1 + b**2)),
    (nothing, lambda _, a, b, c: 2 / (a.square() + 1) * (b.abs() + 1).rsqrt()),
    (nothing, lambda _, a, b, c: a - b.mean(1, keepdim=True)),
    (nothing, lambda _, a, b, c: (a[:, :, None] * b.tanh()[:, None]).mean(1)),
    (nothing, lambda _, a, b, c: a.softmax(1) + fn.log_softmax(b, dim=-1)),
]
LOSSES = [
    (nn.MSELoss(), torch.randn),
    (nn.L1Loss(), torch.randn),
    (nn.HuberLoss(delta=0.5), torch.randn),
    (nn.SmoothL1Loss(beta=0.5), torch.randn),
    (nn.BCEWithLogitsLoss(pos_weight=torch.tensor([0.0, 1, 3]).double()), torch.rand),
    (nn.CrossEntropyLoss(), lambda rows, width: torch.randint(width, (rows,))),
    (
        nn.CrossEntropyLoss(torch.tensor([0.5, 1, 3]).double(), label_smoothing=0.1),
        lambda rows, width: torch.randint(width, (rows,)),
    ),
    (nn.CrossEntropyLoss(torch.tensor([0.5, 1, 3]).double(), reduction="sum"), torch.rand),
    (lambda z, y: (z - y).pow(4).mean().log1p(), torch.randn),
]


class Net(nn.Module):
    """`plan` has, for each step, its number and those of the two values that it reads."""

    def __init__(self, plan):
        super().__init__()
        self.plan, self.first, self.last = plan, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3)
        self.layers = nn.ModuleList(STEPS[step][0]() for step, _, _ in plan)

    def forward(self, x):
        numbers, categories = x[:, :WIDTH], x[:, WIDTH:].long()
        values = [numbers, self.first(numbers)]
        for (step, a, b), layer in zip(self.plan, self.layers, strict=True):
            values.append(STEPS[step][1](layer, values[a], values[b], categories))
        return self.last(values[-1] + values[-2])


def table(rows):
    return torch.cat([torch.randn(rows, WIDTH), torch.randint(CATEGORIES, (rows, 2))], 1)


@pytest.mark.parametrize("seed", range(150))
def test_random_graphs_end_as_they_would_alone(agrees, seed):
    torch.manual_seed(seed)
    pick = random.Random(seed)
    steps = [pick.randrange(len(STEPS)) for _ in range(pick.randint(0, 7))] + [seed % len(STEPS)]
    plan = [
        (s, pick.choice([n + 1, pick.randint(0, n + 1)]), pick.randint(0, n + 1))
        for n, s in enumerate(steps)
    ]
    count, (loss, targets) = pick.randint(1, 3), pick.choice(LOSSES)
    options = pick.choice(
        [{}, {}, {"momentum": 0.9}, {"optimizer": "adam"}, {"optimizer": "adamw"}]
    )
    for name in pick.sample(["lr", "weight_decay"], pick.choice([0, 0, 1, 2])):
        options[name] = pick.choice([0.03, [pick.uniform(0, 0.05) for _ in range(count)]])
    size = pick.randint(3, 6)
    data, held_out = ((table(n), targets(n, 3)) for n in (2 * size + pick.choice([0, 2]), 5))
    options |= {"batch_size": size, "bootstrap": pick.random() < 0.3, "validation": held_out}
    history = agrees([Net(plan) for _ in range(count)], *data, loss=loss, **options)
    assert history.engine == "mlp", history.reason


def everything():
    return Net([(step, 1, step % 2) for step in range(len(STEPS))])


def test_the_random_graphs_reach_every_operator_but_dropout():
    used = {node.operator for node in trace(everything(), table(3)).graph.nodes}
    assert OPERATORS.keys() - used == {"dropout"}


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_dropout_uses_one_mask_forwards_and_backwards(device, share):
    member = nn.Sequential(nn.Linear(1, 4000), nn.Dropout(share)).to(device)
    nn.init.ones_(member[0].bias)
    ensemble, loss = tc.ensemble.Ensemble([member] * 2), nn.MSELoss(reduction="sum")
    history = ensemble.fit(torch.zeros(1, 1), torch.zeros(1, 4000), loss=loss, lr=0.01, epochs=1)
    steps, gain = 1 - ensemble.stacked.get_parameter("0.bias").detach().cpu(), (1 - share) ** -2
    kept = steps != 0
    assert history.engine == "mlp" and kept.float().mean() == pytest.approx(1 - share, abs=0.03)
    torch.testing.assert_close(steps, kept * 0.02 * gain, rtol=1e-3, atol=0)
    torch.testing.assert_close(history.loss[0].float(), kept.sum(1) * gain, rtol=1e-3, atol=0)


class Tabular(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.codes, self.norm = nn.Embedding(CATEGORIES, 2), nn.BatchNorm1d(WIDTH)
        self.block = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GLU(), nn.Dropout(dropout))
        self.last = nn.Linear(8, 3)

    def forward(self, numbers, categories):
        h = torch.cat([self.norm(numbers), self.codes(categories).flatten(1)], 1)
        return self.last(h + self.block(h))


def tabular_data(rows):
    x = torch.randn(rows, WIDTH), torch.randint(CATEGORIES, (rows, 2))
    return x, torch.randint(3, (rows,))


OPTIONS = [
    {"lr": 0.1},
    {"lr": 0.1, "momentum": 0.9, "bootstrap": True, "schedule": "cosine"},
    {"lr": 0.01, "optimizer": "adam", "eps": 1e-3},
    {"lr": [0.01, 0.02], "optimizer": "adamw", "eps": 1e-3, "max_grad_norm": 0.5, "folds": 2},
    {"lr": 0.1, "class_weight": "balanced"},
]


@pytest.mark.parametrize("options", OPTIONS)
def test_a_graph_on_every_device_equals_the_loop(device, options):
    members, (x, y) = [Tabular().to(device) for _ in range(4)], tabular_data(24)
    trained = []
    for engine in ("mlp", "loop"):
        torch.manual_seed(1)
        trained.append(tc.ensemble.Ensemble(members))
        settings = {"loss": fn.cross_entropy, "epochs": 2, "batch_size": 8, "engine": engine}
        trained[-1].fit(x, y, **settings, **options)
    torch.testing.assert_close(*(each.state_dict() for each in trained), rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("options", OPTIONS)
def test_more_steps_read_no_more_from_the_device(device, options):
    if device.type != "standin":
        pytest.skip("only the stand-in counts its reads")
    import standin

    members, (x, y), reads = [Tabular(0.1).to(device) for _ in range(4)], tabular_data(48), []
    for size in (24, 2):
        before, ensemble = standin.reads(), tc.ensemble.Ensemble(members)
        ensemble.fit(
            x, y, loss=fn.cross_entropy, epochs=2, batch_size=size, engine="mlp", **options
        )
        reads.append(standin.reads() - before)
    assert reads[0] == reads[1]


@pytest.mark.parametrize("bad", [-1, CATEGORIES])
@pytest.mark.parametrize("engine", ["mlp", "vmap"])
def test_a_category_out_of_range_is_refused(device, engine, bad):
    ensemble, (x, y) = tc.ensemble.Ensemble([Tabular().to(device)] * 2), tabular_data(40)
    x[1][-1, 1] = bad
    with pytest.raises(tc.ClinicError, match=f"category {bad}.*from 0 to 4"):
        ensemble.fit(x, y, loss=fn.cross_entropy, lr=0.1, epochs=1, engine=engine)


def test_a_fallback_names_the_call():
    class Odd(nn.Linear):
        def forward(self, x):
            return super().forward(x).cumsum(1)

    for count, engine in ((4, "vmap"), (2, "loop")):
        ensemble = tc.ensemble.Ensemble([Odd(3, 3)] * count)
        history = ensemble.fit(*torch.randn(2, 8, 3), loss=fn.mse_loss, lr=0.1, epochs=1)
        assert history.engine == engine and "`cumsum`" in history.reason


def test_a_layer_that_is_thawed_counts_its_own_steps():
    x, y = torch.randn(2, 8, 3)
    members = [nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)) for _ in range(2)]
    trained = [tc.ensemble.Ensemble(members) for _ in range(2)]
    for ensemble, engine in zip(trained, ("mlp", "loop"), strict=True):
        for learns in (False, True):
            ensemble.stacked.get_parameter("0.bias").requires_grad_(learns)
            options = {"optimizer": "adam", "shuffle": False, "engine": engine}
            ensemble.fit(x, y, loss=fn.mse_loss, lr=0.1, epochs=3, **options)
    torch.testing.assert_close(*(each.state_dict() for each in trained))


@pytest.fixture
def lanes(monkeypatch):
    """Makes small blocks take two lanes. Gives the threads that trained, with their counts."""
    monkeypatch.setattr(engine_choice, "_ENTRIES_FOR_A_LANE", 1)
    seen, train, before = set(), block.GraphBlock.train, torch.get_num_threads()

    def noting(self, *args):
        seen.add((threading.current_thread().name, torch.get_num_threads()))
        return train(self, *args)

    monkeypatch.setattr(block.GraphBlock, "train", noting)
    yield seen
    torch.set_num_threads(before)


def test_two_lanes_give_what_one_does_and_leave_the_threads_as_they_were(lanes):
    members, data, trained = [Tabular(0.3) for _ in range(8)], tabular_data(32), []
    options = {"loss": fn.cross_entropy, "lr": 0.05, "optimizer": "adam", "patience": 2}
    for threads in (1, 2):
        torch.set_num_threads(threads)
        torch.manual_seed(1)
        trained.append(tc.ensemble.Ensemble(members))
        assert trained[-1].fit(*data, epochs=20, validation=tabular_data(9), **options).stopped
    torch.testing.assert_close(*(each.state_dict() for each in trained))
    assert {("MainThread", 1), ("torchclinic_0", 1)} <= lanes
    counts = [torch.get_num_threads()]
    (later := threading.Thread(target=lambda: counts.append(torch.get_num_threads()))).start()
    later.join()
    assert counts == [2, 2] and "torchclinic_0" not in {t.name for t in threading.enumerate()}


def test_an_interrupt_in_two_lanes_leaves_the_last_whole_epoch(lanes, monkeypatch):
    torch.set_num_threads(2)
    members, data = [Tabular() for _ in range(4)], tabular_data(32)
    options = {"loss": fn.cross_entropy, "lr": 0.05, "optimizer": "adam", "shuffle": False}
    ensemble, twin = tc.ensemble.Ensemble(members), tc.ensemble.Ensemble(members)
    twin.fit(*data, epochs=2, **options)
    calls, train = [], block.GraphBlock.train

    def interrupted(self, *args):
        calls.append(losses := train(self, *args))
        if len(calls) > 4 and threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        return losses

    monkeypatch.setattr(block.GraphBlock, "train", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ensemble.fit(*data, epochs=9, **options)
    assert ensemble.history.epochs == 2 and torch.get_num_threads() == 2
    torch.testing.assert_close(ensemble.state_dict(), twin.state_dict())
