"""The loop over epochs. Blocks work on copies, and only a whole epoch reaches the ensemble."""

import dataclasses
import math
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from torchclinic._core.compat.kernels import copy_all
from torchclinic._core.interrupts import uninterrupted
from torchclinic._core.packages import require
from torchclinic.ensemble.engine_choice import choose, loop_engine
from torchclinic.ensemble.general_engines import WEIGHTS, Block, State
from torchclinic.ensemble.history import History
from torchclinic.ensemble.job import Job
from torchclinic.ensemble.lanes import Spread, in_turn, two_lanes
from torchclinic.ensemble.members import Stack


class Run:
    """Changes the tensors of `state` and `best` in place.

    `records` has, for each epoch, each member's training loss, held-out loss and metric.
    """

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
        self.records: dict[int, Tensor] = {}
        self.best_epoch = past.best_epoch.clone()
        self.at_best = torch.stack([past.best_loss, past.best_metric])
        self.stopped: set[int] = set()
        self.diverged = set(_not_finite(state[WEIGHTS]).tolist()) & set(past.diverged)
        active = [member for member in range(self.count) if member not in self.diverged]
        self.engine = choose(engine, blueprints, job, self._copy, min(active, default=0))
        self.loop = loop_engine(blueprints, job)
        self.blocks = self._blocks(_numbers(active), state)
        if job.held_out and self.best_epoch.any():  # the loss or the rows may be new ones
            for block in self._blocks(self.best_epoch.nonzero()[:, 0], {**state, WEIGHTS: best}):
                self.at_best[:, block.members] = self._scores(*self._try(block))
            self.at_best[0].nan_to_num_(math.inf, math.inf)
        self.to_beat = self._judged(self.at_best).nan_to_num(math.inf, math.inf)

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
        engine, blocks = self.engine, []
        for group in self.job.sampling.groups(members, mixed=engine.mixes_folds):
            count = math.ceil(len(group) / engine.block_size)
            if count % 2 and len(group) // (count + 1) >= engine.fewest_for_a_lane:
                count += 1  # whatever the threads, so that they do not change the dropout's masks
            blocks += [
                engine.block(own, self._copy(own, state)) for own in group.tensor_split(count)
            ]
        return blocks

    def _suits_lanes(self) -> bool:
        sizes = [len(block.members) for block in self.blocks]
        first, second = sum(sizes[::2]), sum(sizes[1::2])
        is_even = min(first, second) >= 0.75 * max(first, second)
        return is_even and first + second >= self.engine.fewest_for_a_lane * len(sizes)

    def run(self, epochs: int, *, shuffle: bool, patience: int | None, progress: bool) -> None:
        rows, end = len(self.job.training.y), self.epoch + int(epochs)
        with _progress_bar(epochs) if progress else nullcontext() as bar:
            while (blocks := self.blocks) and self.epoch < end:
                with two_lanes() if self._suits_lanes() else nullcontext(in_turn) as spread:
                    while self.blocks is blocks and self.epoch < end:
                        order = (torch.randperm if shuffle else torch.arange)(rows, device="cpu")
                        record = self._epoch(order, patience, spread)
                        if bar is not None:
                            loss = float(record[int(self.job.held_out is not None)].nanmedian())
                            bar.set_postfix_str(f"median loss {loss:.4g}", refresh=False)
                            bar.update()

    def _epoch(self, order: Tensor, patience: int | None, spread: Spread) -> Tensor:
        job, record = self.job, self.at_best.new_full((3, self.count), math.nan)
        rate, is_sound = job.rule.schedule(self.epoch), True

        def train(block: Block) -> tuple[Block, Tensor, Any]:
            rows = job.sampling.training_rows(block.members, order).to(job.training.y.device)
            return block, block.train(rows, rate), self._try(block) if job.held_out else None

        def train_or_part(block: Block) -> list[tuple[Block, Tensor, Any]]:
            try:
                return [train(block)]
            except Exception:
                if not self.engine.may_raise:
                    raise
            # One at a time, only the member with NaN fails. Any other error comes again.
            alone = block.members.split(1)
            return [train(self.loop.block(own, self._copy(own))) for own in alone]

        done = [each for results in spread(train_or_part, self.blocks) for each in results]
        for block, losses, tried in done:
            record[0, block.members] = losses
            is_sound &= math.isfinite(losses.sum())
            if tried is not None:
                record[1:, block.members] = self._scores(*tried)
        with uninterrupted():
            self._commit([block for block, _, _ in done], record)

        parted = set(self.blocks) - {block for block, _, _ in done}
        leaving = set() if is_sound else set(_not_finite(self.state[WEIGHTS]).tolist())
        leaving -= self.diverged
        self.diverged |= leaving
        if patience is not None:
            waited = self.epoch - self.best_epoch.clamp(min=self.past.epochs)
            tired = set((waited >= patience).nonzero()[:, 0].tolist()) - self.diverged
            leaving |= tired - self.stopped
            self.stopped |= tired
        if leaving or parted:
            self._regroup(leaving, parted)
        return record

    def _try(self, block: Block) -> tuple[Tensor, Tensor, Any]:
        """The block's held-out rows, its losses on them, and its outputs if there is a metric."""
        rows = self.job.sampling.held_out_rows(block.members).to(self.job.training.y.device)
        losses, outputs = block.score(rows)
        return rows, losses, outputs if self.job.metric else None

    def _scores(self, rows: Tensor, losses: Tensor, outputs: Any) -> Tensor:
        """Each member's held-out loss and metric."""
        job, count = self.job, len(losses)
        scores = self.at_best.new_full((2, count), math.nan)
        scores[0] = losses.cpu()
        if job.metric and job.held_out and outputs is not None:
            y = job.held_out.y[rows]
            scores[1] = job.metric(outputs, y if rows.ndim == 2 else y.expand(count, *y.shape))
        return scores

    def _judged(self, scores: Tensor) -> Tensor:
        """Lower is better."""
        return scores[1] * self.job.metric.sign if self.job.metric else scores[0]

    def _commit(self, blocks: list[Block], record: Tensor) -> None:
        for block in blocks:
            members, own = block.members.tolist(), block.state()
            pairs = [(self.state[kind][name], t) for kind in own for name, t in own[kind].items()]
            if len(members) == self.count:
                copy_all(*map(list, zip(*pairs, strict=True)))
                continue
            is_run = members[-1] - members[0] + 1 == len(members)
            where = slice(members[0], members[-1] + 1) if is_run else block.members
            for stacked, tensor in pairs:
                stacked[where] = tensor
        if self.job.held_out and (better := (now := self._judged(record[1:])) < self.to_beat).any():
            improved = better.nonzero()[:, 0]
            for name, tensor in self.state[WEIGHTS].items():
                there = improved.to(tensor.device)
                self.best[name].index_copy_(0, there, tensor.index_select(0, there))
            self.best_epoch[improved], self.to_beat[improved] = self.epoch + 1, now[improved]
            self.at_best[:, improved] = record[1:, improved]
        self.records[self.epoch] = record
        self.epoch += 1

    def _regroup(self, leaving: set[int], stale: set[Block]) -> None:
        untouched, staying = [], []
        for block in self.blocks:
            members = block.members.tolist()
            if leaving.isdisjoint(members) and block not in stale:
                untouched.append(block)
            else:
                staying += [member for member in members if member not in leaving]
        regrouped = self._blocks(_numbers(sorted(staying)), self.state)
        self.blocks = untouched + regrouped

    def history(self) -> History:
        past = self.past
        training, validation, metric = (
            torch.cat([earlier, *(record[side, None] for record in self.records.values())])
            for side, earlier in enumerate(
                (past.loss, past.validation_loss, past.validation_metric)
            )
        )
        # The last step of all can be the one that ruins the weights.
        diverged = self.diverged | set(_not_finite(self.state[WEIGHTS]).tolist())
        return dataclasses.replace(
            History(training, validation, self.best_epoch, self.at_best[0].clone()),
            validation_metric=metric,
            best_metric=self.at_best[1].clone(),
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
