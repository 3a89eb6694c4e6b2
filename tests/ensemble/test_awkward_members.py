"""Awkward members and batches, on every device, against plain training of the same members."""

import collections
import copy
import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as fn
from zoo import Record, Slotted, holding_itself

import torchclinic as tc
from torchclinic.ensemble import Ensemble, History

ROWS, COUNT = 10, 4
OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
general_engines = pytest.mark.parametrize("engine", ["vmap", "loop"])


def mlp(outputs=3, dtype=None):
    layers = nn.Linear(3, 5, dtype=dtype), nn.Tanh(), nn.Linear(5, outputs, dtype=dtype)
    return nn.Sequential(*layers)


class Around(nn.Module):
    def __init__(self, before=lambda x: x, after=lambda z: z):
        super().__init__()
        self.net, self.before, self.after = mlp(), before, after

    def forward(self, batch):
        return self.after(self.net(self.before(batch)))


def close(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=2e-3, atol=2e-5)


def trained_alike(make, x, y, loss=fn.mse_loss, *, pack=None, call=None, lr=0.05, **options):
    """Returns the ensemble, and the members trained alone. `make` is called again for those."""
    pack, call = pack or (lambda x: x), call or (lambda model, batch: model(batch))

    def members():
        torch.manual_seed(1)
        return [make().to(y.device) for _ in range(COUNT)]

    ensemble, alone, kept = Ensemble(members()), members(), (x.clone(), y.clone())
    settings = {"loss": loss, "lr": lr, "epochs": 2, "batch_size": 4, "shuffle": False}
    history = ensemble.fit(pack(x), y, validation=(pack(x), y), **settings, **options)
    assert torch.equal(x, kept[0]) and torch.equal(y, kept[1])
    samples = ensemble.bootstrap_rows(ROWS) if options.get("bootstrap") else None
    for index, member in enumerate(alone):
        rate = lr[index] if isinstance(lr, list) else lr
        optimizer = OPTIMIZERS[options.get("optimizer", "sgd")](member.parameters(), lr=rate)
        for rows in 2 * (torch.arange(ROWS) if samples is None else samples[index]).split(4):
            optimizer.zero_grad()
            loss(call(member, pack(x[rows])), y[rows]).backward()
            optimizer.step()
        close(ensemble.member(index).state_dict(), member.state_dict())
        score = loss(call(member.eval(), pack(x.clone())), y.clone()).item()
        assert history.validation_loss[-1, index].item() == pytest.approx(score, rel=2e-3)
    return ensemble, alone


@pytest.fixture
def data(device):
    return torch.randn(2, ROWS, 3).to(device).unbind()


@pytest.mark.parametrize("engine", ["mlp", "vmap", "loop"])
@pytest.mark.parametrize(
    "options",
    [
        {"bootstrap": True},
        {"optimizer": "adam"},
        {"optimizer": "adamw", "lr": [0.01, 0.02, 0.03, 0.04]},
    ],
)
def test_every_engine_on_every_device(data, device, engine, options):
    x, y = data[0], torch.arange(ROWS).to(device) % 3
    ensemble, alone = trained_alike(mlp, x, y, fn.cross_entropy, engine=engine, **options)
    outputs = torch.stack([member(x) for member in alone]).detach()
    close(tuple(ensemble.predict(x.cpu())), (outputs.mean(0), outputs.std(0, correction=0)))


def test_a_file_holds_no_device_and_training_goes_on_anywhere(data, device):
    ensemble, _ = trained_alike(mlp, *data, optimizer="adam")
    ensemble.save("file.pt")
    places = set()
    torch.load("file.pt", weights_only=True, map_location=lambda s, at: places.add(at) or s)
    assert places == {"cpu"}
    others = [Ensemble.load("file.pt", mlp().to(place)) for place in ("cpu", device)]
    others.append(Ensemble.load("file.pt", mlp()).to(device))
    task = {"loss": fn.mse_loss, "lr": 0.1, "epochs": 2, "optimizer": "adam", "shuffle": False}
    for each in (ensemble, *others):
        each.fit(*data, validation=data, **task)
        close(
            each.predict(data[0], best=True).mean.cpu(),
            ensemble.predict(data[0], best=True)[0].cpu(),
        )


def test_the_released_float64_file_opens_on_any_device(device):
    like = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2)).to(device)
    loaded, x = Ensemble.load(Path(__file__).with_name("format1.pt"), like), torch.eye(3).to(device)
    score = fn.mse_loss(loaded.member(1, best=True)(x), x[:, :2]).item()
    assert score == pytest.approx(loaded.history.best_loss[1].item(), rel=1e-3)
    task = {"loss": fn.mse_loss, "lr": 0.01, "optimizer": "adam", "validation": (x, x[:, :2])}
    assert loaded.fit(x, x[:, :2], epochs=1, **task).epochs == 4


def test_choosing_an_engine_draws_no_random_numbers(data, device):
    ensemble = Ensemble([nn.Sequential(mlp(), nn.Dropout()).to(device) for _ in range(COUNT)])
    torch.manual_seed(5)
    wanted = torch.rand(3, device=device)
    torch.manual_seed(5)
    ensemble.fit(*data, loss=fn.mse_loss, lr=0.1, epochs=0, engine="vmap")
    assert torch.equal(torch.rand(3, device=device), wanted)


class Masked(Around):
    """Each has a mask of its own, and a hook that reads the weight as it is at that step."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mask", (torch.rand(5, 3) < 0.5).float())

    def to(self, device):
        weight = super().to(device).net[0].weight
        weight.register_hook(lambda gradient: gradient * self.mask)
        weight.register_hook(lambda gradient: gradient + self.net[0].weight.detach() * self.mask)
        return self


def test_hooks_on_tensors_are_called(data):
    ensemble, alone = trained_alike(Masked, *data)
    assert ensemble.history.engine == "loop"
    taken, ensemble = ensemble.member(2), copy.deepcopy(ensemble)
    alone[2].zero_grad()
    for model in (alone[2], taken, ensemble):
        model(data[0]).sum().backward()
    close(taken.net[0].weight.grad, wanted := alone[2].net[0].weight.grad)
    close(ensemble.get_parameter("stacked.net.0.weight").grad[2], wanted)


def test_hooks_that_training_cannot_call_are_refused(data, device):
    ensemble = Ensemble([member := mlp().to(device)])
    next(ensemble.parameters()).register_hook(torch.neg)
    with pytest.raises(tc.ClinicError, match="on each member instead"):
        ensemble.fit(*data, loss=fn.mse_loss, lr=0.1, epochs=1)
    member[0].bias.register_post_accumulate_grad_hook(print)
    with pytest.raises(tc.ClinicError, match=r"post-accumulate hook on 0\.bias"):
        Ensemble([member])


@pytest.mark.parametrize("engine", ["auto", "vmap", "loop"])
@pytest.mark.parametrize(
    "options", [{}, {"optimizer": "adam"}, {"optimizer": "adamw", "lr": [0.01, 0.02, 0.03, 0.04]}]
)
def test_complex_weights(engine, options):
    def loss(output, y):
        return (output - y).abs().square().mean()

    x, y = torch.randn(2, ROWS, 3, dtype=torch.cdouble)
    trained_alike(lambda: mlp(dtype=torch.cdouble), x, y, loss, engine=engine, **options)


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize(
    "loss",
    [fn.mse_loss, nn.L1Loss(), nn.HuberLoss(), lambda z, y: ((z - y) ** 2).mean()],
    ids=["mse", "l1", "huber", "by hand"],
)
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_a_loss_that_broadcasts_is_refused(data, device, loss, batch_size):
    x, y = data[0], data[1][:, 0]
    task = {"loss": loss, "lr": 0.1, "epochs": 1, "batch_size": batch_size}
    column = Ensemble([mlp(1).to(device)])
    flat = Ensemble([nn.Sequential(mlp(1), nn.Flatten(0)).to(device)])
    for ensemble, good, bad in ((column, y[:, None], y), (flat, y, y[:, None])):
        # A batch of one row broadcasts harmlessly, but the score is taken on all rows.
        with pytest.raises(tc.ClinicError, match="broadcast"):
            ensemble.fit(x, bad if batch_size > 1 else good, validation=(x, bad), **task)
        assert ensemble.fit(x, good, validation=(x, good), **task).epochs == 1


def test_a_loss_over_all_pairs_is_not_taken_for_a_broadcast(data):
    def loss(z, y):
        return (z[:, None, 0] - y[None, :, 0]).square().mean() + (z * y[:, :1]).mean()

    trained_alike(mlp, *data, loss)


@general_engines
def test_a_forward_that_changes_its_input(data, engine):
    x, kept = data[0], data[0].clone()
    ensemble, alone = trained_alike(lambda: Around(lambda x: x.div_(2)), *data, engine=engine)
    wanted = torch.stack([member(x.clone()) for member in alone])
    close(ensemble(x), wanted)
    close(ensemble.predict(x).mean, wanted.mean(0))
    assert torch.equal(x, kept)


def from_transformers(name, tensor):
    transformers = pytest.importorskip("transformers")
    if name == "BatchEncoding":
        return transformers.BatchEncoding({"logits": tensor})
    from transformers.modeling_outputs import SequenceClassifierOutput

    return SequenceClassifierOutput(logits=tensor)


CONTAINERS = [
    pytest.param(lambda t: (2 * t, t), lambda held: held[1], id="tuple"),
    pytest.param(lambda t: Record(t, 2 * t), lambda held: held.logits, id="named tuple"),
    pytest.param(Slotted, lambda held: held.logits, id="slots"),
    pytest.param(lambda t: collections.UserDict(a=t), lambda held: held["a"], id="UserDict"),
    pytest.param(holding_itself, lambda held: held["self"]["logits"], id="holds itself"),
    *(
        pytest.param(
            lambda t, name=name: from_transformers(name, t),
            lambda held: held.logits,
            id=name,
            marks=pytest.mark.slow,
        )
        for name in ("BatchEncoding", "ModelOutput")
    ),
]


@general_engines
@pytest.mark.parametrize(("pack", "unpack"), CONTAINERS)
def test_containers_in_and_out(data, pack, unpack, engine):
    def loss(output, y):
        return fn.mse_loss(unpack(output), y)

    pack(data[0])  # a missing package skips here
    options = {"pack": pack, "engine": engine, "bootstrap": engine == "vmap"}
    ensemble, alone = trained_alike(lambda: Around(unpack, pack), *data, loss, **options)
    x = torch.randn(1030, 3).to(data[0].device)  # more than `predict` takes at once
    wanted = torch.stack([unpack(member(pack(x))) for member in alone])
    outputs, consensus = ensemble(pack(x)), ensemble.predict(pack(x))
    assert type(outputs) is type(consensus.mean) is type(pack(x))
    close(unpack(outputs), wanted)
    close(unpack(consensus.mean), wanted.mean(0))
    close(ensemble.predict(pack(x), link=unpack).disagreement, wanted.std(0, correction=0))
    assert json.loads(json.dumps(consensus.to_dict())).keys() == {"mean", "disagreement"}


@pytest.mark.slow
def test_distilbert_on_a_tokenizers_batch(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 9, "dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 8}
    still = {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}

    def make():
        config = transformers.DistilBertConfig(**sizes, **still)
        return transformers.DistilBertForSequenceClassification(config)

    def pack(ids):
        return transformers.BatchEncoding({"input_ids": ids, "attention_mask": (ids > 0).long()})

    def loss(output, y):
        return fn.cross_entropy(output.logits, y)

    x, y = torch.randint(9, (ROWS, 6)).to(device), torch.arange(ROWS).to(device) % 2
    ensemble, alone = trained_alike(make, x, y, loss, pack=pack, call=lambda m, b: m(**b))
    wanted = torch.stack([member(**pack(x)).logits for member in alone])
    close(ensemble.predict(pack(x)).mean.logits, wanted.mean(0))


@pytest.mark.parametrize(
    ("extra", "words"),
    [(torch.ones(3), "one row for each"), (list(range(ROWS)), "would not be shuffled")],
)
def test_a_batch_that_cannot_be_divided_is_refused(extra, words):
    x, ensemble = torch.ones(ROWS, 3), Ensemble([Around(lambda batch: batch["x"])])
    with pytest.raises(tc.ClinicError, match=words):
        ensemble.fit({"x": x, "extra": extra}, x, loss=fn.mse_loss, lr=0.1, epochs=1)


class Closing(Around):
    def __init__(self):
        super().__init__()
        self.after = lambda z: self.net(z)


class Aliasing(Around):
    def __init__(self):
        super().__init__()
        self.biases = [self.net[2].bias]

    def forward(self, x):
        return self.net(x) * self.biases[0]


@pytest.mark.parametrize(
    "make",
    [
        Closing,
        Aliasing,
        pytest.param(lambda: torch.compile(mlp(), backend="eager"), marks=pytest.mark.slow),
    ],
)
def test_members_that_reach_their_weights_in_other_ways(make):
    x, y = torch.randn(2, ROWS, 3)
    ensemble, alone = trained_alike(make, x, y)
    close(copy.deepcopy(ensemble)(x), torch.stack([member(x) for member in alone]))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_members_that_copy_themselves_are_refused():
    class Selfish(nn.Linear):
        def __deepcopy__(self, memo):
            return Selfish(3, 3)

    with pytest.raises(tc.ClinicError, match="ignores its `memo`"):
        Ensemble([Selfish(3, 3)])
    with pytest.raises(tc.ClinicError, match="TorchScript"):
        Ensemble([torch.jit.script(mlp()) for _ in range(2)])


def test_a_sparse_buffer_is_refused_and_a_sparse_attribute_trains():
    def make():
        member = Around()
        member.graph = torch.eye(3).roll(1, 0).to_sparse()
        member.before = lambda x: torch.sparse.mm(member.graph, x.T).T
        return member

    trained_alike(make, *torch.randn(2, ROWS, 3))
    (member := mlp()).register_buffer("graph", torch.eye(3).to_sparse())
    with pytest.raises(tc.ClinicError, match="graph is sparse"):
        Ensemble([member])


def test_members_in_data_parallel(data, device):
    if device.type == "cpu" and torch.accelerator.is_available():
        pytest.skip("DataParallel moves a model to the accelerator")
    ensemble, alone = trained_alike(lambda: nn.DataParallel(mlp().to(device)), *data)
    close(ensemble(data[0]), torch.stack([member(data[0]) for member in alone]))


@pytest.mark.parametrize("where", ["training", "validation"])
@pytest.mark.parametrize(
    ("after", "loss"),
    [
        (lambda z: z, fn.cross_entropy),
        (lambda z: z, lambda z, y: 2 * fn.cross_entropy(z, y)),
        (lambda z: z, lambda z, y: -z.log_softmax(1).gather(1, y[:, None]).mean()),
        (lambda z: (z, 2 * z), lambda z, y: fn.nll_loss(z[0], y)),
    ],
    ids=["standard", "scaled", "by hand", "tuple"],
)
def test_a_bad_label_in_the_last_row_is_refused_before_training(data, device, after, loss, where):
    ensemble = Ensemble([Around(after=after).to(device) for _ in range(2)])
    x, good, before = data[0], torch.arange(ROWS).to(device) % 3, copy.deepcopy(ensemble)
    bad = torch.cat([good[:-1], good.new_tensor([3])])
    y, held_out = (bad, good) if where == "training" else (good, bad)
    with pytest.raises(tc.ClinicError, match=f"{where} y.*Number the classes"):
        ensemble.fit(x, y, loss=loss, lr=0.1, epochs=1, batch_size=4, validation=(x, held_out))
    torch.testing.assert_close(ensemble.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert ensemble.history.epochs == 0


def test_results_are_whole_json(data, device):
    ensemble = Ensemble([mlp().to(device) for _ in range(2)])
    assert History(**ensemble.history.to_dict()).loss.shape == (0, 2)
    history = ensemble.fit(*data, loss=fn.mse_loss, lr=0.1, epochs=2)  # unscored, so NaN and inf
    back = History(**json.loads(json.dumps(history.to_dict(), allow_nan=False)))
    for name in ("loss", "validation_loss", "best_epoch", "best_loss"):
        torch.testing.assert_close(getattr(back, name), getattr(history, name), equal_nan=True)
    assert repr(back) == repr(history)
    mean, disagreement = consensus = ensemble.predict(data[0])
    assert consensus.to_dict() == {"mean": mean.tolist(), "disagreement": disagreement.tolist()}
