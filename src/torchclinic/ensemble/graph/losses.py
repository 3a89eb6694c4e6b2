"""A loss and its gradient for all members at once, on outputs of [..., entries, rows]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.func import grad, vmap
from torch.nn import functional

from torchclinic._core.losses import StandardLoss, recognise
from torchclinic.ensemble.graph.memory import Tape
from torchclinic.ensemble.objective import Objective

aten = torch.ops.aten


@dataclass(frozen=True)
class _Form:
    """A loss of each entry, and the calls that give its slope divided by `factor`."""

    entries: Callable[[Tensor, Tensor], Tensor]
    slope: Callable[[Tape, Tensor, Tensor], Tensor]
    factor: float = 1.0


def _bce_of_probabilities(p: Tensor, y: Tensor) -> Tensor:
    # torch's own raises on NaN, and so would let one member stop them all.
    return -(y * p.log().clamp(min=-100) + (1 - y) * (-p).log1p().clamp(min=-100))


def _bce_slope(p: Tensor, y: Tensor, out: Tensor) -> None:
    out.copy_(aten.binary_cross_entropy_backward(p.new_ones(()), p, y.expand_as(p), None, 0))


def _huber(delta: float, factor: float) -> _Form:
    def entries(z: Tensor, y: Tensor) -> Tensor:
        near = (distance := (z - y).abs_()).clamp(max=delta)
        return distance.sub_(near, alpha=0.5).mul_(near).mul_(factor)

    return _Form(
        entries,
        lambda t, z, y: t.each(torch.clamp, t.each(torch.sub, z, y), -delta, delta),
        factor,
    )


_NLL = _Form(lambda z, y: z * -y, lambda t, z, y: y, -1)
_L1 = _Form(
    lambda z, y: (z - y).abs_(), lambda t, z, y: t.each(torch.sign, t.each(torch.sub, z, y))
)
# Cross-entropy is NLL after a log-softmax, which is added to the graph.
_FORMS: dict[str, Callable[[dict[str, Any]], _Form]] = {
    "cross_entropy": lambda _: _NLL,
    "nll_loss": lambda _: _NLL,
    "mse_loss": lambda _: _Form(
        lambda z, y: (z - y).square_(), lambda t, z, y: t.each(torch.sub, z, y), 2
    ),
    "l1_loss": lambda _: _L1,
    "huber_loss": lambda given: _huber(given["delta"], 1),
    "smooth_l1_loss": lambda given: _huber(b, 1 / b) if (b := given["beta"]) else _L1,
    "binary_cross_entropy_with_logits": lambda _: _Form(
        lambda z, y: functional.softplus(z, threshold=40).addcmul_(z, y, value=-1),
        lambda t, z, y: t.each(torch.sub, t.each(torch.sigmoid, z), y),
    ),
    "binary_cross_entropy": lambda _: _Form(
        _bce_of_probabilities, lambda t, z, y: t.each(_bce_slope, z, y)
    ),
}


class ClosedForm:
    """One of torch's standard losses. Its targets are a table, and maybe a table of weights."""

    def __init__(self, found: StandardLoss, output: Tensor) -> None:
        given, self.by_class = found.arguments, found.by_class
        self.form, self.width, self.dtype = (
            _FORMS[found.name](given),
            output[0].numel(),
            output.dtype,
        )
        self.needs_log_softmax = found.name == "cross_entropy"
        self.is_mean, self.smoothing = given["reduction"] == "mean", given.get("label_smoothing", 0)
        self.class_weight, self.ignored = given.get("weight"), given.get("ignore_index")
        self.pos_weight = given.get("pos_weight")
        self.row_shape = given["input"].shape[1:]

    def arrange(self, targets: Sequence[Tensor]) -> list[Tensor]:
        """From [steps, members or 1, rows, ...] to [steps, members or 1, entries, rows]."""
        y, leading = targets[0], targets[0].shape[:3]
        weights = [each.to(self.dtype).unsqueeze(2) for each in targets[1:]]
        if self.by_class:
            table = self._classes(y, leading)
            return [(table * weights[0] if weights else table).contiguous()]
        if self.pos_weight is not None:
            # Weighting the positives is the same as a softer target and a weight for the entry.
            positive = y.reshape(*leading, *self.row_shape) * self.pos_weight
            whole = (positive + 1 - y.reshape(positive.shape)).reshape(*leading, -1)
            y = (positive.reshape(whole.shape) / whole).nan_to_num_(0)
            weights = [(whole.mT * weights[0] if weights else whole.mT).to(self.dtype)]
        return [y.reshape(*leading, -1).to(self.dtype).mT.contiguous(), *weights]

    def _classes(self, y: Tensor, leading: torch.Size) -> Tensor:
        """The share of each log-probability in the loss, times the rows if that is a mean."""
        weight = None if self.class_weight is None else self.class_weight[:, None]
        counts = None
        if y.is_floating_point():
            table = y.reshape(*leading, -1).to(self.dtype).mT
        else:
            labels = y.reshape(*leading[:2], 1, -1)
            table = (labels == torch.arange(self.width, device=y.device)[:, None]).to(self.dtype)
            if self.ignored is not None:
                table *= labels != self.ignored
            if self.ignored is not None or weight is not None:
                counts = (table if weight is None else table * weight).sum(2, True)
        if self.smoothing:
            counted = 1.0 if y.is_floating_point() else table.sum(2, True)
            table = table * (1 - self.smoothing) + counted * (self.smoothing / self.width)
        table = table if weight is None else table * weight
        if counts is not None and self.is_mean:  # a batch with no label that counts has no slope
            table = (table / counts.mean(3, True)).nan_to_num_(0, 0)
        return table

    def _divisor(self, rows: int) -> int:
        return rows * (1 if self.by_class else self.width) if self.is_mean else 1

    def scale(self, rows: int) -> float:
        """What `slope` leaves to be multiplied in, with the learning rates."""
        return self.form.factor / self._divisor(rows)

    def slope(self, t: Tape, z: Tensor, y: Tensor, *weights: Tensor) -> Tensor:
        slope = self.form.slope(t, z, y)
        return t.each(torch.mul, slope, *weights) if weights else slope

    def values(self, z: Tensor, y: Tensor, *weights: Tensor) -> Tensor:
        """[steps, members]."""
        entries = self.form.entries(z, y)
        entries = entries.mul_(*weights) if weights else entries
        return entries.sum((-2, -1)) / self._divisor(z.shape[-1])


class AnyLoss:
    """Autograd differentiates the loss alone, and the layers keep their closed forms."""

    needs_log_softmax = False

    def __init__(self, loss: Objective, row_shape: torch.Size) -> None:
        def of_one(z: Tensor, y: Tensor, *weights: Tensor) -> Tensor:
            # Copies, since the loss may change what it is given, and both are used again.
            output = z.T.clone(memory_format=torch.contiguous_format).view(-1, *row_shape)
            return loss(output, y.clone(), *weights).reshape(())

        self._values = vmap(of_one, randomness="different")
        self._slopes = vmap(grad(of_one), randomness="different")

    def arrange(self, targets: Sequence[Tensor]) -> list[Tensor]:
        return list(targets)

    def scale(self, rows: int) -> float:
        return 1.0

    def slope(self, t: Tape, z: Tensor, *targets: Tensor) -> Tensor:
        def run(z: Tensor, *targets: Tensor, out: Tensor) -> None:
            out.copy_(_outside_inference(self._slopes, z, targets, 1))

        return t.put(run, z, *targets, shape=z.shape)

    def values(self, z: Tensor, *targets: Tensor) -> Tensor:
        return _outside_inference(self._values, z, targets, 2).view(z.shape[:2])


def _outside_inference(run: Any, z: Tensor, targets: Sequence[Tensor], leading: int) -> Tensor:
    """The reader's own code may use autograd, or keep a tensor."""
    with torch.inference_mode(False), torch.no_grad():
        given = [t.clone().expand(*z.shape[:leading], *t.shape[leading:]) for t in (z, *targets)]
        return run(*map(partial(torch.flatten, end_dim=leading - 1), given))


def head_for(loss: Objective, output: Tensor, batches: list[Tensor]) -> ClosedForm | AnyLoss:
    """`batches` are all the targets, and batches of each size that the loss will be given."""
    row_shape, width = output.shape[1:], output.shape[1:].numel()
    seen = [recognise(loss.plain, (len(y), *row_shape), output.dtype, y) for y in batches]
    ignores = False
    for each, y in zip(seen, batches, strict=True):
        if each is None or seen[0] is None or each.rearranged or each.name != seen[0].name:
            return AnyLoss(loss, row_shape)
        given, target = each.arguments, each.arguments["target"]
        plain = target.dtype == y.dtype or (target.is_floating_point() and not each.by_class)
        plain &= target.dtype in (output.dtype, torch.long)
        plain &= not any(
            getattr(given.get(k), "requires_grad", 0) for k in ("weight", "pos_weight")
        )
        if not plain or (each.by_class and given["input"].shape != (len(y), width)):
            return AnyLoss(loss, row_shape)
        ignores |= each.by_class and bool((target == given["ignore_index"]).any())
    assert seen[0] is not None
    head = ClosedForm(seen[0], output)
    head.ignored = head.ignored if ignores else None
    return head
