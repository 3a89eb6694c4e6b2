"""A loss and its gradient for all members at once, on outputs of [..., features, rows]."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.func import grad, vmap
from torch.nn import functional

from torchclinic._core.losses import recognise
from torchclinic.ensemble.fit_arguments import Loss

Pair = Callable[[Tensor, Tensor], Tensor]


def _bce_entries(z: Tensor, y: Tensor) -> Tensor:
    return functional.softplus(z, threshold=40).addcmul_(z, y, value=-1)


def _bce_slope(p: Tensor, y: Tensor) -> Tensor:
    return torch.ops.aten.binary_cross_entropy_backward(p.new_ones(()), p, y.expand_as(p), None, 0)


def _bce_of_probabilities(p: Tensor, y: Tensor) -> Tensor:
    # torch's own raises on NaN, and so would let one member stop them all.
    return -(y * p.log().clamp(min=-100) + (1 - y) * (-p).log1p().clamp(min=-100))


# For each loss: its entries, and their slopes.
_FORMS: dict[str, tuple[Pair, Pair]] = {
    "mse_loss": (lambda z, y: (z - y).square_(), lambda z, y: (z - y).mul_(2)),
    "binary_cross_entropy_with_logits": (_bce_entries, lambda z, y: z.sigmoid().sub_(y)),
    "binary_cross_entropy": (_bce_of_probabilities, _bce_slope),
    "cross_entropy": (
        lambda z, y: z.log_softmax(-2).mul_(y).neg_(),
        lambda z, y: z.softmax(-2) - y,
    ),
    "nll_loss": (lambda z, y: -z * y, lambda z, y: y.expand_as(z).neg()),
}


@dataclass(frozen=True)
class ClosedForm:
    """`targets` turns some rows of y into a table with a column for each output."""

    entries: Pair
    slope: Pair
    targets: Callable[[Tensor], Tensor]
    divisor: Callable[[int], int]

    def arrange(self, y: Tensor, leading: torch.Size) -> Tensor:
        return self.targets(y).view(*leading, -1).mT.contiguous()

    def values(self, z: Tensor, y: Tensor) -> Tensor:
        return self.entries(z, y).sum((-2, -1)) / self.divisor(z.shape[-1])


class AnyLoss:
    """Autograd differentiates the loss alone, and the layers keep their closed forms."""

    def __init__(self, loss: Loss, row_shape: torch.Size) -> None:
        def of_one(z: Tensor, y: Tensor) -> Tensor:
            # Copies, since the loss may change what it is given, and both are used again.
            output = z.T.clone(memory_format=torch.contiguous_format).view(-1, *row_shape)
            return loss(output, y.clone()).reshape(())

        self._values = vmap(of_one, randomness="different")
        self._slopes = vmap(grad(of_one), randomness="different")

    def arrange(self, y: Tensor, leading: torch.Size) -> Tensor:
        return y.view(*leading, *y.shape[1:])

    def divisor(self, rows: int) -> int:
        return 1

    def slope(self, z: Tensor, y: Tensor) -> Tensor:
        slopes = self._slopes(z, y.expand(len(z), *y.shape[1:]))
        return slopes.clone(memory_format=torch.contiguous_format)

    def values(self, z: Tensor, y: Tensor) -> Tensor:
        y = y.expand(*z.shape[:2], *y.shape[2:])
        return self._values(z.flatten(0, 1), y.flatten(0, 1)).view(z.shape[:2])


def head_for(loss: Loss, output: Tensor, batches: list[Tensor]) -> ClosedForm | AnyLoss:
    """`batches` are all the targets, and batches of each size that the loss will be given."""
    row_shape, width = output.shape[1:], output.shape[1:].numel()
    seen = [recognise(loss, (len(y), *row_shape), output.dtype, y) for y in batches]
    found = seen[0]
    if found is None or found.name not in _FORMS:
        return AnyLoss(loss, row_shape)
    given, smoothing = found.arguments, found.arguments.get("label_smoothing", 0.0)
    for each, y in zip(seen, batches, strict=True):
        if each is None or each.rearranged or each.name != found.name:
            return AnyLoss(loss, row_shape)
        target = each.arguments["target"]
        plain = all(each.arguments.get(key) is None for key in ("weight", "pos_weight"))
        plain &= target.dtype in (output.dtype, torch.long) and target.dtype == y.dtype
        if found.by_class:
            plain &= each.arguments["input"].shape == (len(y), width)
            if target.is_floating_point():
                plain &= bool(((target.sum(-1) - 1).abs() <= 1e-12).all())
            else:
                plain &= not (target == given["ignore_index"]).any()
        if not plain:
            return AnyLoss(loss, row_shape)

    def targets(y: Tensor) -> Tensor:
        if found.by_class and not y.is_floating_point():
            y = functional.one_hot(y.flatten(), width)
        table = y.reshape(-1, width).to(output.dtype)
        return table * (1 - smoothing) + smoothing / width if smoothing else table

    per_row, is_mean = 1 if found.by_class else width, given["reduction"] == "mean"
    return ClosedForm(*_FORMS[found.name], targets, lambda rows: rows * per_row if is_mean else 1)
