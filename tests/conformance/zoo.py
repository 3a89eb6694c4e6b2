"""Awkward models and batches. Every tool meets each of them: see `case.Animal` for the fields."""

import collections
import dataclasses

import torch
from case import CLASSES, FEATURES, Animal, classes
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parametrizations, prune, rnn
from torch.utils.checkpoint import checkpoint

WIDTH = 32
INSPECT = ("checkpoints.inspect",)
ESTIMATORS = ("ensemble.EnsembleClassifier", "ensemble.EnsembleRegressor")
SHRINK = ("pruning.shrink",)


def mlp(*middle, first=None):
    hidden = [nn.Linear(WIDTH, WIDTH), nn.Tanh()]
    first = first or nn.Linear(FEATURES, WIDTH)
    return nn.Sequential(first, nn.Tanh(), *middle, *hidden, nn.Linear(WIDTH, CLASSES))


def edited(edit):
    def build():
        edit(model := mlp())
        return model

    return build


def sequences(samples):
    return torch.randn(samples, 5, FEATURES)


def tokens(samples):
    return torch.randint(1, 11, (samples, 5))


class Around(nn.Module):
    """An MLP, with `before` applied to its input and `after` to its output."""

    def __init__(self, before=None, after=None):
        super().__init__()
        self.net, self.before, self.after = mlp(), before, after

    def forward(self, batch):
        logits = self.net(self.before(batch) if self.before else batch)
        return self.after(logits) if self.after else logits


class Keywords(Around):
    def forward(self, features, scale):
        return self.net(features * scale)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)
        self.block = nn.Sequential(nn.Linear(8, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 8))
        self.head.weight = self.embedding.weight

    def forward(self, x):
        return self.head(self.block(self.embedding(x).mean(1)))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.net = kind(FEATURES, FEATURES, batch_first=True), mlp()

    def forward(self, x):
        return self.net(self.rnn(x)[0][:, -1])


class Packed(Recurrent):
    def forward(self, x):
        return self.net(self.rnn(x)[1][-1])


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.net, self.reentrant = mlp(nn.Dropout(0.1)), reentrant

    def forward(self, x):
        x = self.net[0](x)
        if not x.requires_grad:
            return self.net[1:](x)
        return checkpoint(self.net[1:], x, use_reentrant=self.reentrant)


class Closing(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()
        self.run = lambda x: self.net(x)

    def forward(self, x):
        return self.run(x)


def add_hooks(model):
    model[0].register_forward_pre_hook(lambda _, inputs: (inputs[0] * 2,))
    model[4].register_forward_hook(lambda _, __, output: output / 2)
    model[4].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))


def cnn():
    layers = nn.Conv2d(1, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, CLASSES))


def encoder():
    layer = nn.TransformerEncoderLayer(FEATURES, 2, WIDTH, 0.0, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(5 * FEATURES, CLASSES))


def distilbert():
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    sizes = {"vocab_size": 11, "dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": WIDTH}
    still = {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}
    config = DistilBertConfig(**sizes, **still, num_labels=CLASSES, max_position_embeddings=8)
    return DistilBertForSequenceClassification(config)


def encoding(ids):
    from transformers import BatchEncoding

    return BatchEncoding({"input_ids": ids, "attention_mask": torch.ones_like(ids)})


Record = collections.namedtuple("Record", "logits doubled")


@dataclasses.dataclass(slots=True)
class Slotted:
    logits: torch.Tensor
    note: str = "not a tensor"


def holding_itself(tensor):
    container = {"logits": tensor}
    container["self"] = container
    return container


def in_and_out(pack, unpack, **options):
    """A model that takes its batch whole in a container, and one that answers in that container."""
    return (
        Animal(lambda: Around(before=unpack), pack=pack, **options),
        Animal(
            lambda: Around(after=pack), loss=lambda z, y: cross_entropy(unpack(z), y), **options
        ),
    )


CONTAINERS = {
    "named tuple": in_and_out(lambda t: Record(t, 2 * t), lambda held: held.logits),
    "slotted dataclass": in_and_out(Slotted, lambda held: held.logits),
    "UserDict": in_and_out(lambda t: collections.UserDict(logits=t), lambda held: held["logits"]),
    "cyclic dict": in_and_out(holding_itself, lambda held: held["self"]["logits"]),
}

ZOO = {
    "plain": Animal(mlp),
    "dropout": Animal(lambda: mlp(nn.Dropout(0.2)), is_random=True),
    "batch norm": Animal(
        cnn, lambda n: torch.randn(n, 1, 6, 6), warned_by=("memory.backward_in_chunks",)
    ),
    "tied": Animal(Tied, tokens),
    "lazy": Animal(
        lambda: mlp(nn.LazyBatchNorm1d(), first=nn.LazyLinear(WIDTH)),
        is_fresh=True,
        is_random=True,
        warned_by=("memory.backward_in_chunks",),
        refused_by=(
            *("checkpoints.save", "pruning.shrink", "pruning.report"),
            *("memory.predict_peak", "ensemble.Ensemble", *ESTIMATORS),
        ),
    ),
    "weight norm": Animal(
        edited(lambda model: parametrizations.weight_norm(model[0])), warned_by=ESTIMATORS
    ),
    "spectral norm": Animal(
        edited(lambda model: parametrizations.spectral_norm(model[0])), warned_by=ESTIMATORS
    ),
    "masked": Animal(
        edited(lambda model: prune.l1_unstructured(model[2], "weight", 0.3)),
        warned_by=("checkup", "pruning.report", *INSPECT, *ESTIMATORS),
    ),
    "hooked": Animal(mlp, wrap=lambda model: add_hooks(model) or model, warned_by=SHRINK),
    "frozen": Animal(edited(lambda model: model[0].requires_grad_(False))),
    "LSTM": Animal(lambda: Recurrent(nn.LSTM), sequences),
    "packed GRU": Animal(
        lambda: Packed(nn.GRU),
        sequences,
        pack=lambda x: rnn.pack_padded_sequence(x, [5] * len(x), batch_first=True),
        refused_by=("ensemble.Ensemble", "memory.backward_in_chunks", "memory.predict_peak"),
    ),
    "transformer": Animal(encoder, sequences),
    "compiled": Animal(
        mlp, wrap=lambda model: torch.compile(model, backend="eager"), warned_by=INSPECT
    ),
    "DataParallel": Animal(mlp, wrap=nn.DataParallel, warned_by=INSPECT),
    "reentrant checkpoint": Animal(lambda: Checkpointed(True), is_random=True, refused_by=SHRINK),
    "checkpoint": Animal(lambda: Checkpointed(False), is_random=True),
    "lambda on self": Animal(Closing),
    "keyword inputs": Animal(
        Keywords,
        pack=lambda x: {"features": x, "scale": 2.0},
        call=lambda model, batch: model(**batch),
    ),
    "DistilBERT": Animal(
        distilbert,
        tokens,
        classes,
        pack=encoding,
        call=lambda model, batch: model(**batch),
        loss=lambda output, y: cross_entropy(output.logits, y),
        needs="transformers",
    ),
    **{f"{name} in": pair[0] for name, pair in CONTAINERS.items()},
    **{f"{name} out": pair[1] for name, pair in CONTAINERS.items()},
}
