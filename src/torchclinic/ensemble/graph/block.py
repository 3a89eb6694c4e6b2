"""Train a block of members by running one list of kernel calls for every batch.

Plain SGD needs no gradient tensors: the slope of the loss is scaled by minus the learning rate, and
the backward products add straight to the weights. Any other optimizer finds all the gradients in
one flat tensor.
"""

import threading
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchclinic._core.containers import tensors_in
from torchclinic.ensemble.general_engines import WEIGHTS, State
from torchclinic.ensemble.graph import one_hot
from torchclinic.ensemble.graph.losses import AnyLoss, ClosedForm
from torchclinic.ensemble.graph.memory import Arena, Call, Tape
from torchclinic.ensemble.graph.nodes import Graph
from torchclinic.ensemble.graph.program import Walk, add_to_weights
from torchclinic.ensemble.job import Data, Job
from torchclinic.ensemble.members import Stack
from torchclinic.ensemble.optimizers import Updater, are_alike

_STRETCH_ENTRIES = 2**20  # bounds what is kept for the losses at one time


class Recipe:
    """What the blocks of one `fit` share."""

    def __init__(
        self, graph: Graph, scoring: Graph, head: ClosedForm | AnyLoss, output: Tensor, job: Job
    ) -> None:
        self.graph = graph.then("log_softmax") if head.needs_log_softmax else graph
        self.scoring, self.head, self.job, self.arena = scoring, head, job, Arena()
        self.row_shape = output.shape[1:]
        self.inputs = _tables(job.training)
        self.held_out = _tables(job.held_out) if job.held_out else []
        self.sparse = None
        if job.rule.is_plain_sgd and job.sampling.is_shared:
            self.sparse = one_hot.sparse_input(graph, self.inputs, job.batch_sizes[0])


def _tables(data: Data) -> list[Tensor]:
    return [tensor.reshape(len(tensor), -1).contiguous() for tensor in tensors_in(data.x)]


@dataclass
class _Program:
    """Fill `inputs`, as [rows of all members, entries], and `targets`. Then make the calls."""

    inputs: list[Tensor]
    targets: list[Tensor]
    calls: list[Call]
    output: Tensor
    scale: Tensor


class GraphBlock:
    @torch.inference_mode()
    def __init__(self, recipe: Recipe, members: Tensor, state: State) -> None:
        self.recipe, self.members, rule = recipe, members, recipe.job.rule
        self.programs: dict[tuple[bool, torch.Size, int], _Program] = {}
        self.generator: torch.Generator | None = None
        if any(n.operator == "dropout" for n in (*recipe.graph.nodes, *recipe.scoring.nodes)):
            # Its own, so that the masks do not depend on which thread draws first.
            self.generator = torch.Generator().manual_seed(
                int(torch.randint(2**62, (), device="cpu"))
            )
        learners = recipe.graph.learners
        self.own = {
            kind: {name: tensor.detach().contiguous().clone() for name, tensor in stack.items()}
            for kind, stack in state.items()
        }
        self.like = self.own[WEIGHTS][learners[0]]
        self.updater = None if rule.is_plain_sgd else self._updater()
        rates = -rule.lr[members] if rule.is_plain_sgd else torch.ones(len(members), device="cpu")
        self.rates = rates.to(self.like.dtype).to(self.like.device).view(-1, 1, 1)
        self.sparse = None
        if recipe.sparse is not None:
            weight = self.own[WEIGHTS][recipe.sparse.weight]
            if weight.numel() >= one_hot.SPARSE_FROM_WEIGHTS:
                self.sparse = one_hot.SparseLayer(weight)

    def _updater(self) -> Updater:
        rule, learners, own = self.recipe.job.rule, self.recipe.graph.learners, self.own
        self.gradients = {name: torch.zeros_like(own[WEIGHTS][name]) for name in learners}
        stacks = {"gradients": self.gradients, **own}
        counts = [torch.cat([own["step"][name] for name in learners])] if "step" in own else []
        if rule.max_norm is None and are_alike(rule, self.members, counts):
            lists = {k: [_flatten(s, learners)] for k, s in stacks.items() if k != "step"}
            if counts:
                lists["step"] = [counts[0][:1]]
                own["step"] |= dict.fromkeys(learners, counts[0][:1].expand(len(self.members)))
        else:
            lists = {kind: [stack[name] for name in learners] for kind, stack in stacks.items()}
        self.update_with = lists["gradients"]
        return Updater(rule, self.members, lists[WEIGHTS], {k: lists[k] for k in rule.moments})

    def state(self) -> State:
        return self.own

    def _program(self, rows: torch.Size, targets: list[Tensor] | None) -> _Program:
        """For batches of [members or 1, rows]. Without `targets` it only scores."""
        key = targets is None, rows, threading.get_ident()
        if key not in self.programs:
            self.programs[key] = self._written(rows, targets)
        return self.programs[key]

    def _written(self, rows: torch.Size, targets: list[Tensor] | None) -> _Program:
        recipe, tape, weights = self.recipe, Tape(self.like, self.generator), self.own[WEIGHTS]
        tables = recipe.held_out if targets is None else recipe.inputs
        inputs = [table.new_empty(*rows, table.shape[1]) for table in tables]
        graph, special = recipe.scoring if targets is None else recipe.graph, {}
        if self.sparse and recipe.sparse and targets is not None:
            special[recipe.sparse.position] = self.sparse
        walk = Walk(tape, graph, inputs, weights, special)
        output, scale = self.like.new_empty(walk.output.shape), torch.empty_like(self.rates)
        tape.keep(walk.output, output)
        own = [torch.empty_like(t[0], memory_format=torch.contiguous_format) for t in targets or ()]
        if targets is not None:
            slope = tape.each(torch.mul, recipe.head.slope(tape, walk.output, *own), scale)
            gradients: Stack = {}
            walk.backward(slope, gradients.__setitem__)
            if self.updater is None:
                add_to_weights(tape, [(weights[name], g) for name, g in gradients.items()])
            else:
                for name, gradient in gradients.items():
                    tape.keep(gradient, self.gradients[name])
        calls = tape.calls(recipe.arena)
        if targets is not None and self.updater is not None:
            calls += self.updater.calls(self.update_with)
        return _Program([x.flatten(0, 1) for x in inputs], own, calls, output, scale)

    @torch.inference_mode()
    def train(self, rows: Tensor, rate: float) -> Tensor:
        if self.updater is not None:
            self.updater.set_rate(rate)
        rows = rows if rows.ndim == 2 else rows[None]
        count, size = rows.shape[1], min(self.recipe.job.batch_size, rows.shape[1])
        outputs = len(self.members) * self.recipe.row_shape.numel()
        widest = max(outputs, *(table.shape[1] for table in self.recipe.inputs))
        steps, whole = max(1, _STRETCH_ENTRIES // (size * widest)), count // size * size
        batches = rows[:, :whole].unflatten(1, (-1, size)).transpose(0, 1).contiguous()
        stretches = [*batches.split(steps), *[rows[None, :, whole:]] * (whole < count)]
        totals = [self._stretch(each, rate) * (each.shape[2] / count) for each in stretches]
        if self.sparse:
            self.sparse.write_back()
        return torch.stack(totals).cpu().double().sum(0)

    def _stretch(self, rows: Tensor, rate: float) -> Tensor:
        """Some steps on batches of one size. Their losses are worked out together afterwards."""
        recipe, head = self.recipe, self.recipe.head
        targets = head.arrange([_rows_of(each, rows) for each in recipe.job.training.targets])
        program = self._program(rows.shape[1:], targets)
        scale = head.scale(rows.shape[2]) * (rate if self.updater is None else 1)
        torch.mul(self.rates, scale, out=program.scale)
        outputs = program.output.new_empty(len(rows), *program.output.shape)
        feeds = [map(own.copy_, each) for own, each in zip(program.targets, targets, strict=True)]
        feeds += self._input_feeds(rows, program.inputs)
        calls, output = program.calls, program.output
        for kept, *_ in zip(outputs, *feeds, strict=False):
            for call in calls:
                call()
            kept.copy_(output)
        return head.values(outputs, *targets).sum(0)

    def _input_feeds(self, rows: Tensor, buffers: list[Tensor]) -> list[Any]:
        """Iterators, each step of which puts the next batch in its place."""
        if self.sparse and self.recipe.sparse:
            return [map(self.sparse.take, self.recipe.sparse.batches(rows[:, 0]))]
        pairs = zip(self.recipe.inputs, buffers, strict=True)
        if rows.shape[1] == 1:  # one gather and small copies take less time than small gathers
            return [map(into.copy_, _rows_of(table, rows[:, 0])) for table, into in pairs]
        own = rows.flatten(1)
        return [map(partial(torch.index_select, table, 0, out=into), own) for table, into in pairs]

    def score(self, rows: Tensor) -> tuple[Tensor, Any]:
        recipe, head, parts = self.recipe, self.recipe.head, []
        assert recipe.job.held_out is not None
        rows = rows if rows.ndim == 2 else rows[None]
        with torch.inference_mode():
            for chunk in rows.split(recipe.job.scoring_rows, 1):
                program = self._program(chunk.shape, None)
                for table, into in zip(recipe.held_out, program.inputs, strict=True):
                    torch.index_select(table, 0, chunk.flatten(), out=into)
                for call in program.calls:
                    call()
                parts.append(program.output.expand(len(self.members), -1, -1).clone())
        outputs = torch.cat(parts, 2)
        targets = head.arrange([_rows_of(t, rows[None]) for t in recipe.job.held_out.targets])
        z = outputs.log_softmax(1) if head.needs_log_softmax else outputs
        by_row = outputs.mT.reshape(len(outputs), rows.shape[1], *recipe.row_shape)
        return head.values(z[None], *targets)[0], by_row


def _rows_of(tensor: Tensor, rows: Tensor) -> Tensor:
    return tensor.index_select(0, rows.flatten()).view(*rows.shape, *tensor.shape[1:])


def _flatten(stack: Stack, names: tuple[str, ...]) -> Tensor:
    """One tensor with all of these, whose views take their places in `stack`."""
    flat = torch.cat([stack[name].flatten() for name in names])
    parts = flat.split([stack[name].numel() for name in names])
    stack |= {name: part.view(stack[name].shape) for name, part in zip(names, parts, strict=True)}
    return flat
