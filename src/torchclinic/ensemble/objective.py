"""The reader's loss, with weights for the rows, and safe from a member that has diverged."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.func import vmap
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torchclinic._core.calling import accepts
from torchclinic._core.containers import tensors_in, with_tensors
from torchclinic._core.losses import recognise
from torchclinic.report import ClinicError

Loss = Callable[[Any, Tensor], Tensor]


class Objective:
    """A trial of the loss sets `sums`, and `raises_on_nan`."""

    def __init__(self, loss: Loss) -> None:
        if isinstance(loss, type) or not accepts(loss, 2):
            raise ClinicError(
                "`loss` must be a function of (output, y), such as nn.CrossEntropyLoss()."
            )
        self.plain, self.sums, self.raises_on_nan = loss, False, False

    def __call__(self, output: Any, y: Tensor, weights: Tensor | None = None) -> Tensor:
        with _PassingNan() if self.raises_on_nan else nullcontext():
            if weights is None:
                return self.plain(output, y)
            losses = self._by_row(output, y)
        weighted = losses * weights.to(losses.dtype)
        return weighted.sum() if self.sums else weighted.mean()

    def _by_row(self, output: Any, y: Tensor) -> Tensor:
        def of_one(y: Tensor, *tensors: Tensor) -> Tensor:
            own = with_tensors(output, [tensor[None] for tensor in tensors])
            return self.plain(own, y[None]).reshape(())

        return vmap(of_one, randomness="different")(y, *tensors_in(output))

    def check_weighable(self, output: Any, y: Tensor, every_y: Tensor) -> None:
        """Rows can be weighted only in a loss that is a mean, or a sum, of a loss for each."""
        if isinstance(output, Tensor):
            shape = (len(every_y), *output.shape[1:])
            if found := recognise(self.plain, shape, output.dtype, every_y):
                given = found.arguments
                self.sums = given["reduction"] == "sum"
                is_labelled = found.by_class and not given["target"].is_floating_point()
                if (
                    self.sums
                    or not is_labelled
                    or (
                        given["weight"] is None and (given["target"] != given["ignore_index"]).all()
                    )
                ):
                    return
                raise ClinicError(
                    "This loss weights or ignores classes itself, which cannot be combined with "
                    "`sample_weight` or `class_weight`. Give it all as `class_weight`, and drop "
                    "the rows to ignore."
                )
        try:
            whole, rows = self.plain(output, y.clone()), self._by_row(output, y.clone())
        except Exception:
            whole = rows = torch.tensor(torch.nan)
        for self.sums in (False, True):
            if torch.isclose(whole, rows.sum() if self.sums else rows.mean(), 1e-3, 1e-7):
                return
        raise ClinicError(
            "`sample_weight` and `class_weight` need a loss that is the mean or the sum of a loss "
            "for each row, and this one is not. Put the weights in a column of y, and apply them "
            "in the loss."
        )


class _PassingNan(TorchFunctionMode):
    """torch's binary cross-entropy raises on NaN, and on a GPU ends the process."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.binary_cross_entropy:
            return func(*args, **(kwargs or {}))
        p, *others = args
        return func(p.nan_to_num(0.5), *others, **kwargs) + (0 * p).sum()
