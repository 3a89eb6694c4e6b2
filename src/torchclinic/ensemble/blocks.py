"""A block trains some of the members on copies of their tensors. Here are the two general ones."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.utils._pytree import tree_map

from torchclinic.ensemble.job import Job
from torchclinic.ensemble.members import Stack, build, modes, tensors_of
from torchclinic.ensemble.updating import Updater

WEIGHTS = "weights"
# The weights, and each kind of the optimizer's state. Every tensor has the members first.
State = dict[str, Stack]


class Block(Protocol):
    members: Tensor

    def train(self, order: Tensor) -> Tensor:
        """One epoch over the rows in this order. Returns each member's mean loss."""

    def score(self, x: Tensor, y: Tensor) -> Tensor:
        """Each member's loss, in eval mode."""

    def state(self) -> State:
        """What training may have changed."""


def joined(parts: Sequence[Any], join: Callable[..., Tensor], dim: int = 0) -> Any:
    """Outputs may be tuples or dictionaries of tensors."""
    if len(parts) == 1 and join is torch.cat:
        return parts[0]
    return tree_map(lambda *each: None if each[0] is None else join(each, dim), *parts)


def chunks(x: Tensor, size: int) -> tuple[Tensor, ...]:
    """Of nearly equal length. A last one of a single row would not survive a `squeeze()`."""
    return x.tensor_split(max(1, math.ceil(len(x) / size)))


def _call(blueprint: nn.Module, weights: Stack, x: Tensor) -> Any:
    afterwards = dict(weights)
    output = functional_call(blueprint, afterwards, (x,))
    if any(afterwards[name] is not tensor for name, tensor in weights.items()):
        raise RuntimeError("`forward` replaces a buffer")  # which vmap would silently drop
    return output


def all_forward(blueprint: nn.Module, weights: Mapping[str, Tensor], x: Tensor) -> Any:
    return vmap(lambda own: _call(blueprint, own, x), randomness="different")(dict(weights))


class VmapBlock:
    def __init__(self, blueprint: nn.Module, job: Job, members: Tensor, state: State) -> None:
        self.members, self.job, self.own = members, job, state
        self.blueprint = build(blueprint, tensors_of(blueprint))
        self.switch = modes(self.blueprint)
        names = [name for name, tensor in state[WEIGHTS].items() if tensor.requires_grad]
        self.parameters = [state[WEIGHTS][name] for name in names]
        moments = {kind: [state[kind][name] for name in names] for kind in job.rule.moments}
        self.updater = Updater(job.rule, members, self.parameters, moments)
        self.samples = None if job.samples is None else job.samples[members]
        rows = None if job.samples is None else 0
        self.losses = vmap(self._loss, in_dims=(0, rows, rows), randomness="different")

    def _loss(self, weights: Stack, x: Tensor, y: Tensor) -> Tensor:
        return self.job.loss(_call(self.blueprint, weights, x), y).reshape(())

    def train(self, order: Tensor) -> Tensor:
        self.switch(True)
        order = order if self.samples is None else self.samples[:, order]
        total: Any = 0
        for rows in order.split(self.job.batch_size, dim=-1):
            with torch.enable_grad():
                losses = self.losses(self.own[WEIGHTS], self.job.x[rows], self.job.y[rows])
                gradients = torch.autograd.grad(losses.sum(), self.parameters, allow_unused=True)
            self.updater.step(gradients)
            total += losses.double() * rows.shape[-1]
        return total / order.shape[-1]

    def score(self, x: Tensor, y: Tensor) -> Tensor:
        model, weights = self.switch(False), self.own[WEIGHTS]
        parts = [all_forward(model, weights, rows) for rows in chunks(x, self.job.scoring_rows)]
        losses = vmap(self.job.loss, in_dims=(0, None), randomness="different")
        return losses(joined(parts, torch.cat, 1), y).flatten()

    def state(self) -> State:
        return self.own


class LoopBlock:
    """One member, as the ordinary module that it is."""

    def __init__(self, blueprint: nn.Module, job: Job, members: Tensor, state: State) -> None:
        self.members, self.job, self.own = members, job, state
        weights = {n: t[0].requires_grad_(t.requires_grad) for n, t in state[WEIGHTS].items()}
        self.module = build(blueprint, weights)
        self.switch = modes(self.module)
        named = {name: p for name, p in self.module.named_parameters() if p.requires_grad}
        self.parameters = list(named.values())
        moments = {
            kind: [state[kind][name] if kind == "step" else state[kind][name][0] for name in named]
            for kind in job.rule.moments
        }
        self.updater = Updater(job.rule, members, self.parameters, moments)

    def train(self, order: Tensor) -> Tensor:
        job = self.job
        self.switch(True)
        order = order if job.samples is None else job.samples[int(self.members), order]
        total: Any = 0
        for rows in order.split(job.batch_size):
            for parameter in self.parameters:
                parameter.grad = None
            with torch.enable_grad():
                loss = job.loss(self.module(job.x[rows]), job.y[rows])
                loss.backward()
            gradients = [parameter.grad for parameter in self.parameters]
            self.updater.step([g.to_dense() if g is not None else None for g in gradients])
            total += loss.double() * len(rows)
        return (total / len(order)).reshape(1)

    def score(self, x: Tensor, y: Tensor) -> Tensor:
        self.switch(False)
        parts = [self.module(rows) for rows in chunks(x, self.job.scoring_rows)]
        return self.job.loss(joined(parts, torch.cat), y).reshape(1)

    def state(self) -> State:
        weights = tensors_of(self.module)
        return {**self.own, WEIGHTS: {name: weights[name][None] for name in self.own[WEIGHTS]}}
