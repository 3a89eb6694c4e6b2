"""A block trains some of the members on copies of their tensors. Here are the two general ones."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.func import vmap

from torchclinic._core.calling import feed
from torchclinic._core.containers import tensors_in, with_tensors
from torchclinic.ensemble.fit_arguments import Job
from torchclinic.ensemble.gradient_hooks import with_gradient_hooks
from torchclinic.ensemble.members import Stack, modes, module_with, tensors_of
from torchclinic.ensemble.optimizers import Updater
from torchclinic.ensemble.outputs import call_with, in_chunks, vmapped_outputs
from torchclinic.ensemble.rows import take

WEIGHTS = "weights"
# The weights, and each kind of the optimizer's state. Every tensor has the members first.
State = dict[str, Stack]


class Block(Protocol):
    members: Tensor

    def train(self, order: Tensor) -> Tensor:
        """One epoch over the rows in this order. Returns each member's `mean_loss`."""

    def score(self, x: Any, y: Tensor) -> Tensor:
        """Each member's loss, in eval mode. `x` and `y` are the caller's, and must not change."""

    def state(self) -> State:
        """What training may have changed."""


def mean_loss(losses: Sequence[Tensor], rows: Sequence[int]) -> Tensor:
    """Of losses on batches of so many rows. It is taken on the CPU, which always has float64."""
    table = torch.stack(list(losses)).cpu().double().view(len(rows), -1)
    return (table * table.new_tensor(rows)[:, None]).sum(0) / sum(rows)


class VmapBlock:
    def __init__(self, blueprint: nn.Module, job: Job, members: Tensor, state: State) -> None:
        self.members, self.job, self.own = members, job, state
        self.blueprint = module_with(blueprint)
        self.switch = modes(self.blueprint)
        names = [name for name, tensor in state[WEIGHTS].items() if tensor.requires_grad]
        self.parameters = [state[WEIGHTS][name] for name in names]
        moments = {kind: [state[kind][name] for name in names] for kind in job.rule.moments}
        self.updater = Updater(job.rule, members, self.parameters, moments)
        self.samples = None if job.samples is None else job.samples[members]
        self.inputs = list(tensors_in(job.x))
        rows = [None if job.samples is None else 0] * (1 + len(self.inputs))
        self.losses = vmap(self._loss, in_dims=(0, *rows), randomness="different")

    def _loss(self, weights: Stack, y: Tensor, *inputs: Tensor) -> Tensor:
        x = with_tensors(self.job.x, inputs)
        return self.job.loss(call_with(self.blueprint, weights, x), y).reshape(())

    def train(self, order: Tensor) -> Tensor:
        self.switch(True)
        order = order if self.samples is None else self.samples[:, order]
        batches, seen = order.split(self.job.batch_size, dim=-1), []
        for rows in batches:
            inputs = [tensor[rows] for tensor in self.inputs]
            with torch.enable_grad():
                losses = self.losses(self.own[WEIGHTS], self.job.y[rows], *inputs)
                gradients = torch.autograd.grad(losses.sum(), self.parameters, allow_unused=True)
            self.updater.step(gradients)
            seen.append(losses.detach())
        return mean_loss(seen, [rows.shape[-1] for rows in batches])

    def score(self, x: Any, y: Tensor) -> Tensor:
        run = partial(vmapped_outputs, self.switch(False), self.own[WEIGHTS])
        outputs = in_chunks(run, x, len(y), self.job.scoring_rows, dim=1)

        def loss(*tensors: Tensor) -> Tensor:
            return self.job.loss(with_tensors(outputs, tensors), y.clone())

        return vmap(loss, randomness="different")(*tensors_in(outputs)).flatten()

    def state(self) -> State:
        return self.own


class LoopBlock:
    """One member, as the ordinary module that it is."""

    def __init__(self, blueprint: nn.Module, job: Job, members: Tensor, state: State) -> None:
        self.members, self.job, self.own = members, job, state
        weights = {n: t[0].requires_grad_(t.requires_grad) for n, t in state[WEIGHTS].items()}
        self.module = with_gradient_hooks(module_with(blueprint, weights))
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
        batches, seen = order.split(job.batch_size), []
        for rows in batches:
            for parameter in self.parameters:
                parameter.grad = None
            with torch.enable_grad():
                loss = job.loss(feed(self.module, take(job.x, rows)), job.y[rows])
                loss.backward()
            gradients = [parameter.grad for parameter in self.parameters]
            self.updater.step([g.to_dense() if g is not None else None for g in gradients])
            seen.append(loss.detach())
        return mean_loss(seen, [rows.shape[0] for rows in batches])

    def score(self, x: Any, y: Tensor) -> Tensor:
        self.switch(False)
        output = in_chunks(partial(feed, self.module), x, len(y), self.job.scoring_rows)
        return self.job.loss(output, y.clone()).reshape(1)

    def state(self) -> State:
        weights = tensors_of(self.module)
        return {**self.own, WEIGHTS: {name: weights[name][None] for name in self.own[WEIGHTS]}}
