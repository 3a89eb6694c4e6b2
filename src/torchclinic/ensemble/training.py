"""The loop over epochs. Blocks work on copies, and only a whole epoch reaches the ensemble."""

import dataclasses
import math
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from torchclinic._core.interrupts import uninterrupted
from torchclinic._core.packages import require
from torchclinic.ensemble.engine_choice import choose
from torchclinic.ensemble.fit_arguments import Job
from torchclinic.ensemble.general_engines import WEIGHTS, Block, State
from torchclinic.ensemble.history import History
from torchclinic.ensemble.members import Stack


class Run:
    """Changes the tensors of `state` and `best` in place."""

    def __init__(
        self,
        blueprints: Sequence[nn.Module],
        state: State,
        best: Stack,
        past: History,
        job: Job,
        engine: str,
    ) -> None:
        self.state, self.best, self.past, self.job = state, best, past, job
        self.count, self.epoch = len(blueprints), past.epochs
        self.losses: dict[int, tuple[Tensor, Tensor]] = {}
        self.best_epoch, self.best_loss = past.best_epoch.clone(), past.best_loss.clone()
        self.stopped: set[int] = set()
        self.diverged = set(_not_finite(state[WEIGHTS]).tolist()) & set(past.diverged)
        active = [member for member in range(self.count) if member not in self.diverged]
        self.engine = choose(engine, blueprints, job, self._copy, min(active, default=0))
        self.blocks = self._blocks(_numbers(active), state)
        if job.validation and self.best_epoch.any():  # the loss or the rows may be new ones
            for block in self._blocks(self.best_epoch.nonzero()[:, 0], {**state, WEIGHTS: best}):
                score = block.score(*job.validation).cpu().double()
                self.best_loss[block.members] = score.nan_to_num(math.inf, math.inf)

    def _copy(self, members: Tensor, state: State | None = None) -> State:
        learns = {name: tensor.requires_grad for name, tensor in self.state[WEIGHTS].items()}
        return {
            kind: {
                name: tensor.detach()[members].requires_grad_(kind == WEIGHTS and learns[name])
                for name, tensor in stack.items()
            }
            for kind, stack in (state or self.state).items()
        }

    def _blocks(self, members: Tensor, state: State) -> list[Block]:
        groups = members.split(self.engine.block_size) if len(members) else ()
        return [self.engine.block(group, self._copy(group, state)) for group in groups]

    def run(self, epochs: int, *, shuffle: bool, patience: int | None, progress: bool) -> None:
        rows, device = len(self.job.y), self.job.y.device
        with _progress_bar(epochs) if progress else nullcontext() as bar:
            for _ in range(epochs):
                if not self.blocks:
                    break
                order = (torch.randperm if shuffle else torch.arange)(rows, device="cpu")
                loss = self._epoch(order.to(device), patience)
                if bar is not None:
                    bar.set_postfix_str(f"median loss {loss:.4g}", refresh=False)
                    bar.update()

    def _epoch(self, order: Tensor, patience: int | None) -> float:
        """Returns the median of the latest losses."""
        training, validation = self.best_loss.new_full((2, self.count), math.nan)
        finished = torch.zeros_like(training, dtype=torch.bool)
        for block in self.blocks:
            training[block.members] = block.train(order)
            if self.job.validation:
                validation[block.members] = block.score(*self.job.validation).cpu().double()
            finished[block.members] = True
        with uninterrupted():
            self._commit(training, validation)

        leaving: set[int] = set()
        if (finished & ~training.isfinite()).any():
            leaving = set(_not_finite(self.state[WEIGHTS]).tolist()) - self.diverged
        self.diverged |= leaving
        if patience is not None:
            waited = self.epoch - self.best_epoch.clamp(min=self.past.epochs)
            tired = set((finished & (waited >= patience)).nonzero()[:, 0].tolist()) - leaving
            self.stopped |= tired
            leaving |= tired
        if leaving:
            self._drop(leaving)
        return float((validation if self.job.validation else training).nanmedian())

    def _commit(self, training: Tensor, validation: Tensor) -> None:
        improved, epoch = validation < self.best_loss, self.epoch + 1
        for block in self.blocks:
            first, last = int(block.members[0]), int(block.members[-1])
            is_run = last - first + 1 == len(block.members)
            where = slice(first, last + 1) if is_run else block.members
            for kind, stack in block.state().items():
                for name, tensor in stack.items():
                    self.state[kind][name][where] = tensor
        if improved.any():
            members = improved.nonzero()[:, 0]
            for name, tensor in self.state[WEIGHTS].items():
                own = members.to(tensor.device)
                self.best[name].index_copy_(0, own, tensor.index_select(0, own))
            self.best_epoch[members], self.best_loss[members] = epoch, validation[members]
        self.losses[epoch], self.epoch = (training, validation), epoch

    def _drop(self, leaving: set[int]) -> None:
        untouched, staying = [], []
        for block in self.blocks:
            members = block.members.tolist()
            if leaving.isdisjoint(members):
                untouched.append(block)
            else:
                staying += [member for member in members if member not in leaving]
        regrouped = self._blocks(_numbers(sorted(staying)), self.state)
        self.blocks = untouched + regrouped

    def history(self) -> History:
        training, validation = (
            torch.cat([earlier, *(pair[side][None] for pair in self.losses.values())])
            for side, earlier in enumerate((self.past.loss, self.past.validation_loss))
        )
        # The last step of all can be the one that ruins the weights.
        diverged = self.diverged | set(_not_finite(self.state[WEIGHTS]).tolist())
        return dataclasses.replace(
            History(training, validation, self.best_epoch, self.best_loss),
            stopped=tuple(sorted(self.stopped - diverged)),
            diverged=tuple(sorted(diverged)),
            engine=self.engine.name,
            reason=self.engine.reason,
        )


def _numbers(members: list[int]) -> Tensor:
    return torch.tensor(members, dtype=torch.long, device="cpu")


def _progress_bar(epochs: int) -> Any:
    tqdm = require("tqdm.auto", "A progress bar").tqdm
    return tqdm(total=epochs, unit="epoch", file=sys.stdout)


def _not_finite(weights: Stack) -> Tensor:
    """The members with NaN or infinity in a trainable tensor. A mask may hold infinity rightly."""
    trainable = [tensor.detach() for tensor in weights.values() if tensor.requires_grad]
    sums = sum(
        t.reshape(len(t), -1).sum(1, dtype=torch.promote_types(t.dtype, torch.float32))
        for t in trainable
    )
    return (~torch.as_tensor(sums).isfinite()).flatten().nonzero()[:, 0].cpu()
