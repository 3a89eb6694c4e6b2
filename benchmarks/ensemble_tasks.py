"""The ensembles that are timed. Each model is written in torch, and again for JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot

from torchclinic import course

BATCH = 32


@dataclass(frozen=True)
class Task:
    """`forward(layers, weights, x)` is the model for JAX, with `ensemble_jax.Layers`."""

    make: Callable[[], nn.Module]
    forward: Callable[..., Any]
    data: Callable[[], tuple[Tensor, Tensor]]
    loss: Callable[[Tensor, Tensor], Tensor] = cross_entropy
    optimizer: str = "adam"
    lr: float = 1e-3

    @property
    def options(self) -> dict[str, Any]:
        return {"loss": self.loss, "optimizer": self.optimizer, "lr": self.lr}


def titanic(device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
    import pandas as pd

    table = course.titanic()
    age = table["Age"].fillna(table["Age"].median())
    categories = table[["Pclass", "Sex", "SibSp", "Parch", "Cabin", "Embarked"]]
    columns = pd.get_dummies(categories.astype(object).fillna("?").astype(str))
    x = torch.tensor(columns.assign(age=(age - age.mean()) / age.std()).to_numpy("float32"))
    assert x.shape == (891, 172)
    y = one_hot(torch.tensor(table["Survived"].to_numpy())).float()
    return x.contiguous().to(device), y.to(device)


def dense_titanic() -> tuple[Tensor, Tensor]:
    """With a little noise, so that there are no zeros to skip."""
    x, y = titanic()
    return x + 0.01 * torch.randn_like(x), y


def five_classes(features: int = 96) -> tuple[Tensor, Tensor]:
    x = torch.randn(896, features)
    return x, (x @ torch.randn(features, 5) + 3 * torch.randn(896, 5)).argmax(1)


def perceptron(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def jax_perceptron(layers: Any, w: dict[str, Any], x: Any) -> Any:
    return layers.linear(w, "2", layers.relu(layers.linear(w, "0", x)))


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(96, 32), nn.LayerNorm(32), nn.Linear(32, 5)
        self.up, self.down = nn.Linear(32, 48), nn.Linear(48, 32)

    def forward(self, x: Tensor) -> Tensor:
        h = self.first(x)
        return self.last(h + self.down(self.up(self.norm(h)).relu()))


def jax_residual(layers: Any, w: dict[str, Any], x: Any) -> Any:
    h = layers.linear(w, "first", x)
    inner = layers.relu(layers.linear(w, "up", layers.layer_norm(w, "norm", h)))
    return layers.linear(w, "last", h + layers.linear(w, "down", inner))


class Embeddings(nn.Module):
    """Twelve numbers and four categories, with BatchNorm, as is usual for tables."""

    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(20, 6) for _ in range(4))
        self.first, self.second, self.last = nn.Linear(36, 64), nn.Linear(64, 32), nn.Linear(32, 5)
        self.first_norm, self.second_norm = nn.BatchNorm1d(64), nn.BatchNorm1d(32)

    def forward(self, x: Tensor) -> Tensor:
        codes = [table(x[:, 12 + i].long()) for i, table in enumerate(self.tables)]
        h = self.first_norm(self.first(torch.cat([x[:, :12], *codes], 1)).relu())
        return self.last(self.second_norm(self.second(h).relu()))


def jax_embeddings(layers: Any, w: dict[str, Any], x: Any) -> Any:
    """It keeps no running statistics, which is a little less work than torch's."""
    codes = [layers.embedding(w, f"tables.{i}", layers.take(x, 12 + i)) for i in range(4)]
    h = layers.cat([layers.take(x, slice(12)), *codes])
    for name in ("first", "second"):
        h = layers.batch_norm(w, f"{name}_norm", layers.relu(layers.linear(w, name, h)))
    return layers.linear(w, "last", h)


def numbers_and_categories() -> tuple[Tensor, Tensor]:
    x, y = five_classes(16)
    return torch.cat([x[:, :12], (3 * x[:, 12:] + 10).clamp(0, 19).floor()], 1), y


class Highway(nn.Module):
    """Two layers whose gates choose between their input and a new value."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(48, 32), nn.Linear(32, 5)
        self.values = nn.ModuleList(nn.Linear(32, 32) for _ in range(2))
        self.gates = nn.ModuleList(nn.Linear(32, 32) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        h = self.first(x)
        for value, gate in zip(self.values, self.gates, strict=True):
            share = gate(h).sigmoid()
            h = share * value(h).tanh() + (1 - share) * h
        return self.last(h)


def jax_highway(layers: Any, w: dict[str, Any], x: Any) -> Any:
    h = layers.linear(w, "first", x)
    for i in range(2):
        share = layers.sigmoid(layers.linear(w, f"gates.{i}", h))
        h = share * layers.tanh(layers.linear(w, f"values.{i}", h)) + (1 - share) * h
    return layers.linear(w, "last", h)


_TITANIC = {"loss": binary_cross_entropy_with_logits, "optimizer": "sgd", "lr": 0.2}

TASKS = {
    "Titanic": Task(lambda: perceptron(172, 30, 2), jax_perceptron, dense_titanic, **_TITANIC),
    "one-hot": Task(lambda: perceptron(172, 30, 2), jax_perceptron, titanic, **_TITANIC),
    "96-40-5": Task(
        lambda: perceptron(96, 40, 5), jax_perceptron, five_classes, optimizer="sgd", lr=0.05
    ),
    "residual": Task(Residual, jax_residual, five_classes),
    "embeddings": Task(Embeddings, jax_embeddings, numbers_and_categories),
    "highway": Task(Highway, jax_highway, lambda: five_classes(48), optimizer="sgd", lr=0.05),
}
