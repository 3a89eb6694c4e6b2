"""The tuned engine: a block of multi-layer perceptrons as a few large matrix products.

On a shared batch, the first layer of all members is one product, with the bias as one more input.
Plain SGD needs no gradient tensors: the slope of the loss is scaled by minus the learning rate, and
the backward products add straight to the weights.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from torchclinic.ensemble import mlp_layers
from torchclinic.ensemble.fit_arguments import Job
from torchclinic.ensemble.general_engines import WEIGHTS, State
from torchclinic.ensemble.members import Stack
from torchclinic.ensemble.mlp_losses import AnyLoss, ClosedForm
from torchclinic.ensemble.mlp_tracing import Affine, Pointwise
from torchclinic.ensemble.optimizers import Updater

_STRETCH_ENTRIES = 2**20  # bounds what is gathered, and kept for the losses, at one time
_SPARSE_BELOW, _SPARSE_FROM_WEIGHTS = 0.35, 40_000


@dataclass
class Batch:
    """With `columns`, `x` has just those inputs: the others are zero in every row of the batch."""

    x: Tensor
    columns: Tensor | None = None


class Recipe:
    """What the blocks of one `fit` share: the layers, the loss, and the prepared inputs."""

    def __init__(
        self, layers: tuple[Affine | Pointwise, ...], head: ClosedForm | AnyLoss, job: Job
    ) -> None:
        assert isinstance(layers[0], Affine)
        self.layers, self.first, self.head, self.job = layers, layers[0], head, job
        self.x = self.inputs(job.x)
        rule = job.rule
        self.folds = rule.name == "sgd" and not rule.momentum and not rule.weight_decay.any()
        # One-hot inputs leave most columns of a batch empty, and SGD does not move their weights.
        density = (self.x != 0).sum(0) / len(self.x)
        used = float((1 - (1 - density) ** job.batch_sizes[0]).mean())
        on_cpu = self.x.device.type == "cpu"  # finding the columns would make a GPU wait
        self.sparse = on_cpu and self.folds and job.samples is None and used < _SPARSE_BELOW
        self._latest: tuple[Tensor, bool, list[Batch]] | None = None

    def inputs(self, x: Tensor) -> Tensor:
        x = x.reshape(len(x), -1)
        return torch.cat([x, x.new_ones(len(x), 1)], 1) if self.first.bias else x

    def batches(self, rows: Tensor, sparse: bool) -> list[Batch]:
        """`rows` is [steps, batch]. Blocks ask for the same rows in turn, so the answer is kept."""
        if rows.shape[0] > 1 and self._latest is not None:
            earlier, was_sparse, batches = self._latest
            if was_sparse == sparse and rows.is_cpu and torch.equal(earlier, rows):
                return batches
        x = self.x.index_select(0, rows.flatten()).view(*rows.shape, -1)
        if sparse:
            used = x.abs().amax(1) > 0
            counts = used.sum(1).tolist()
            columns = used.nonzero()[:, 1].contiguous().split(counts)
            parts = x.mT[used].split(counts)
            batches = [Batch(part.T, own) for part, own in zip(parts, columns, strict=True)]
        else:
            batches = list(map(Batch, x.unbind()))
        if rows.shape[0] > 1:
            self._latest = rows, sparse, batches
        return batches


class MlpBlock:
    def __init__(self, recipe: Recipe, members: Tensor, state: State) -> None:
        self.recipe, self.members, job = recipe, members, recipe.job
        self.affine = [layer for layer in recipe.layers if isinstance(layer, Affine)]
        self.packed = {kind: self._pack(kind, stack) for kind, stack in state.items()}
        weights = self.packed[WEIGHTS]
        self.sparse = recipe.sparse and weights[0].numel() >= _SPARSE_FROM_WEIGHTS
        if self.sparse:  # each input's weights lie together, so that they can be picked out
            weights[0] = weights[0].permute(2, 0, 1).contiguous().permute(1, 2, 0)
        self.first = weights[0].flatten(0, 1)
        self.by_input = self.first.T
        self.gradients = [] if recipe.folds else [torch.empty_like(w) for w in weights]
        moments = {kind: self.packed[kind] for kind in job.rule.moments}
        self.updater = None if recipe.folds else Updater(job.rule, members, weights, moments)
        rates = -job.rule.lr[members] if recipe.folds else torch.ones(len(members), device="cpu")
        self.rates = rates.to(self.first.dtype).to(self.first.device).view(-1, 1, 1)
        self.samples = None if job.samples is None else job.samples[members]
        self.stages = list(self._stages())

    def _pack(self, kind: str, stack: Stack) -> list[Tensor]:
        packed = []
        for layer in self.affine:
            weight = stack[layer.weight].detach()
            if kind == "step":
                has_own_bias = layer.bias and layer is not self.affine[0]
                packed += [weight, weight.clone()] if has_own_bias else [weight]
                continue
            parts = [weight.mT if layer.inputs_first else weight]
            parts += [stack[layer.bias].detach().unsqueeze(2)] if layer.bias else []
            packed += [torch.cat(parts, 2)] if layer is self.affine[0] else parts
        return [tensor.contiguous() for tensor in packed]

    def state(self) -> State:
        state: State = {kind: {} for kind in self.packed}
        for kind, tensors in self.packed.items():
            remaining = iter(tensors)
            for layer in self.affine:
                weight = bias = next(remaining)
                if layer.bias and layer is not self.affine[0]:
                    bias = next(remaining)
                elif layer.bias and kind != "step":
                    weight = weight[..., :-1]
                if kind != "step":
                    weight, bias = weight.mT if layer.inputs_first else weight, bias[..., -1]
                state[kind] |= {layer.weight: weight, **({layer.bias: bias} if layer.bias else {})}
        return state

    def _stages(self) -> Iterator[mlp_layers.Linear | mlp_layers.Activation | mlp_layers.Dropout]:
        start, layers = 1, self.recipe.layers
        for before, layer in pairwise(layers):
            if isinstance(layer, Affine):
                own = slice(start, start := start + 1 + bool(layer.bias))
                yield mlp_layers.Linear(self.packed[WEIGHTS][own], self.gradients[own] or None)
            elif layer.name == "dropout":
                yield mlp_layers.Dropout(*layer.options)
            else:
                function, fresh = mlp_layers.ACTIVATIONS[layer.name], isinstance(before, Affine)
                yield mlp_layers.Activation(function, layer.options, may_overwrite=fresh)

    def train(self, order: Tensor) -> Tensor:
        job, outputs = self.recipe.job, self.packed[WEIGHTS][-1].shape[1] * len(self.members)
        size = min(job.batch_size, len(order))
        steps = max(1, _STRETCH_ENTRIES // (size * max(outputs, self.first.shape[1])))
        whole = len(order) // size * size
        stretches = [*order[:whole].view(-1, size).split(steps)]
        stretches += [order[None, whole:]] if whole < len(order) else []
        total = torch.stack([self._stretch(rows) * rows.shape[1] for rows in stretches]).sum(0)
        return total / len(order)

    def _stretch(self, rows: Tensor) -> Tensor:
        """Some steps on batches of one size. Their losses are worked out together afterwards."""
        recipe, head = self.recipe, self.recipe.head
        if self.samples is None:
            picked, batches = rows[:, None], iter(recipe.batches(rows, self.sparse))
        else:
            picked = self.samples[:, rows].transpose(0, 1).contiguous()
            shape = (*picked.shape[1:], -1)
            batches = (Batch(recipe.x.index_select(0, r.view(-1)).view(shape)) for r in picked)
        targets = head.arrange(recipe.job.y.index_select(0, picked.flatten()), picked.shape)
        scale = self.rates / head.divisor(rows.shape[1])
        pairs = zip(batches, targets.unbind(), strict=True)
        outputs = torch.stack([self._step(batch, y, scale) for batch, y in pairs])
        return head.values(outputs, targets).sum(0).cpu().double()

    def _step(self, batch: Batch, y: Tensor, scale: Tensor) -> Tensor:
        x, weight = batch.x, self.packed[WEIGHTS][0]
        if batch.columns is not None:
            chosen = self.by_input.index_select(0, batch.columns)
            signal = torch.mm(chosen.T, x.T).view(*weight.shape[:2], -1)
        elif x.ndim == 2:
            signal = torch.mm(self.first, x.T).view(*weight.shape[:2], -1)
        else:
            signal = torch.bmm(weight, x.mT)
        for stage in self.stages:
            signal = stage.forward(signal)
        slope = self.recipe.head.slope(signal, y).mul_(scale)
        for stage in reversed(self.stages):
            slope = stage.backward(slope)

        into, keep = (self.gradients[0], 0) if self.updater else (weight, 1)
        if batch.columns is not None:
            self.by_input.index_copy_(0, batch.columns, chosen.addmm_(x.T, slope.flatten(0, 1).T))
        elif x.ndim == 2:
            into.flatten(0, 1).addmm_(slope.flatten(0, 1), x, beta=keep)
        else:
            into.baddbmm_(slope, x, beta=keep)
        if self.updater:
            self.updater.step(self.gradients)
        return signal

    def score(self, x: Tensor, y: Tensor) -> Tensor:
        outputs = []
        for rows in x.split(self.recipe.job.scoring_rows):
            signal = torch.mm(self.first, self.recipe.inputs(rows).T)
            signal = signal.view(len(self.members), -1, len(rows))
            for stage in self.stages:
                if not isinstance(stage, mlp_layers.Dropout):
                    signal = stage.forward(signal)
                    del stage.saved
            outputs.append(signal)
        head = self.recipe.head
        targets = head.arrange(y.contiguous(), torch.Size([1, 1, len(y)]))
        return head.values(torch.cat(outputs, 2)[None], targets)[0]
