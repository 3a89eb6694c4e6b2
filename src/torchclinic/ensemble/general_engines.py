"""A block trains some of the members on copies of their tensors. Here are the two general ones."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.func import vmap
from torch.overrides import TorchFunctionMode

from torchclinic._core.calling import feed
from torchclinic._core.containers import map_tensors, tensors_in, with_tensors
from torchclinic.ensemble.gradient_hooks import with_gradient_hooks
from torchclinic.ensemble.job import Job
from torchclinic.ensemble.members import Stack, modes, module_with, tensors_of
from torchclinic.ensemble.optimizers import Updater
from torchclinic.ensemble.outputs import call_with, in_chunks, vmapped_outputs
from torchclinic.ensemble.rows import take

WEIGHTS = "weights"
# The weights, and each kind of the optimizer's state. Every tensor has the members first.
State = dict[str, Stack]


class Block(Protocol):
    members: Tensor

    def train(self, rows: Tensor, rate: float) -> Tensor:
        """One epoch at `rate` times `lr`. Returns each member's `mean_loss`.

        `rows` is [rows] if the members share them, and otherwise [members, rows].
        """

    def score(self, rows: Tensor) -> tuple[Tensor, Any]:
        """Each member's loss and its outputs, in eval mode, on these held-out rows."""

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
        self.inputs, self.targets = list(tensors_in(job.training.x)), job.training.targets
        own_rows = None if job.sampling.samples is None else 0
        self.losses = vmap(self._loss, in_dims=(0, own_rows, own_rows), randomness="different")

    def _loss(self, weights: Stack, inputs: list[Tensor], targets: list[Tensor]) -> Tensor:
        x = with_tensors(self.job.training.x, inputs)
        return self.job.loss(call_with(self.blueprint, weights, x), *targets).reshape(())

    def train(self, rows: Tensor, rate: float) -> Tensor:
        self.switch(True)
        self.updater.set_rate(rate)
        batches, seen = rows.split(self.job.batch_size, dim=-1), []
        for batch in batches:
            given = ([tensor[batch] for tensor in side] for side in (self.inputs, self.targets))
            with torch.enable_grad():
                losses = self.losses(self.own[WEIGHTS], *given)
                gradients = torch.autograd.grad(losses.sum(), self.parameters, allow_unused=True)
            self.updater.step(gradients)
            seen.append(losses.detach())
        return mean_loss(seen, [batch.shape[-1] for batch in batches])

    def score(self, rows: Tensor) -> tuple[Tensor, Any]:
        data = self.job.held_out
        assert data is not None
        run = partial(vmapped_outputs, self.switch(False), self.own[WEIGHTS])
        outputs = in_chunks(run, take(data.x, rows), len(rows), self.job.scoring_rows, dim=1)

        def loss(*tensors: Tensor) -> Tensor:
            own = with_tensors(outputs, map(torch.clone, tensors))
            return self.job.loss(own, *(target[rows] for target in data.targets))

        return vmap(loss, randomness="different")(*tensors_in(outputs)).flatten(), outputs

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

    def _loss(self, rows: Tensor) -> Tensor:
        data = self.job.training
        output = feed(self.module, take(data.x, rows))
        return self.job.loss(output, *(target[rows] for target in data.targets))

    def train(self, rows: Tensor, rate: float) -> Tensor:
        self.switch(True)
        self.updater.set_rate(rate)
        batches, seen = rows.flatten().split(self.job.batch_size), []
        for batch in batches:
            for parameter in self.parameters:
                parameter.grad = None
            with torch.enable_grad():
                loss = _unless_nan(partial(self._loss, batch))
                if loss is not None:
                    loss.backward()
            if loss is None:
                for parameter in self.parameters:
                    parameter.fill_(math.nan)
                return torch.tensor([math.nan], dtype=torch.float64, device="cpu")
            gradients = [parameter.grad for parameter in self.parameters]
            self.updater.step([g.to_dense() if g is not None else None for g in gradients])
            seen.append(loss.detach())
        return mean_loss(seen, list(map(len, batches)))

    def score(self, rows: Tensor) -> tuple[Tensor, Any]:
        data, run = self.job.held_out, partial(feed, self.switch(False))
        assert data is not None

        def scored() -> tuple[Tensor, Any]:
            output = in_chunks(run, take(data.x, rows), len(rows), self.job.scoring_rows)
            stacked = map_tensors(lambda t: t[None].clone(), output) if self.job.metric else None
            return self.job.loss(output, *(t[rows] for t in data.targets)).reshape(1), stacked

        return _unless_nan(scored) or (torch.tensor([math.nan], device="cpu"), None)

    def state(self) -> State:
        weights = tensors_of(self.module)
        return {**self.own, WEIGHTS: {name: weights[name][None] for name in self.own[WEIGHTS]}}


def _unless_nan(work: Callable[[], Any]) -> Any:
    """None if it raises after NaN has appeared, as `torch.distributions` and assertions do."""
    try:
        return work()
    except Exception:
        with suppress(Exception), (watcher := _NanWatcher()):
            work()
        if not watcher.has_seen:
            raise
        return None


class _NanWatcher(TorchFunctionMode):
    has_seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if "empty" not in getattr(func, "__name__", ""):
            self.has_seen |= any(tensor.isnan().any() for tensor in tensors_in(result))
        return result
