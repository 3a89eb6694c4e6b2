"""Refuse targets that do not suit the loss, before training meets them or is misled by them."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchclinic._core.containers import map_tensors, tensors_in
from torchclinic._core.losses import StandardLoss, recognise
from torchclinic._text import listed
from torchclinic.report import ClinicError

_BINARY = ("binary_cross_entropy", "binary_cross_entropy_with_logits")
# These broadcast, and then reduce, so that their result does not show it.
_BROADCASTING = {
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "dist"),
    *("poisson_nll_loss", "gaussian_nll_loss", "hinge_embedding_loss", "soft_margin_loss"),
}
_OUT_OF_RANGE = re.compile(r"out of (bounds|range)(?!.*size 0$)|Class values|between 0 and 1")
_ROUNDING = 1e-5


def check_targets(
    loss: Callable[[Any, Tensor], Tensor], output: Any, rows: int, y: Tensor, what: str
) -> set[str]:
    """`output` is a member's for a batch of `rows` rows. Returns the calls that the loss makes.

    The loss runs on the CPU, because on a GPU a bad label would end the process.
    """
    if isinstance(output, Tensor) and output.shape[:1] == (rows,):
        found = recognise(loss, (len(y), *output.shape[1:]), output.dtype, y)
        if found is not None:
            _check_standard(found, what)
            return {found.name}
    calls: set[str] = set()
    with torch.enable_grad():
        output, y = map_tensors(Tensor.cpu, output), y.cpu()
        for start in (*range(0, len(y) - rows, rows), len(y) - rows):
            own, labels = map_tensors(torch.clone, output), y[start : start + rows].clone()
            try:
                with _Watcher(labels, calls, what):
                    loss(own, labels)
            except ClinicError:
                raise
            except Exception as error:
                # Another error may come of these rows' being together, or the caller will meet it.
                if _OUT_OF_RANGE.search(str(error)):
                    raise ClinicError(
                        f"The loss cannot take a label in rows {start:,} to {start + rows - 1:,} "
                        f"of the {what} y ({listed([error])}). Number the classes from 0, and give "
                        "the members an output for each."
                    ) from error
    return calls


def _check_standard(found: StandardLoss, what: str) -> None:
    labels = found.arguments["target"]
    if found.name in _BINARY:
        _check_probabilities(labels, what)
    elif found.by_class and not labels.is_floating_point():
        classes, labels = found.arguments["input"].shape[1], labels.long()
        bad = ((labels < 0) | (labels >= classes)) & (labels != found.arguments["ignore_index"])
        if bad.any():
            raise ClinicError(
                f"The {what} y holds the label {int(labels[bad][0])}, but the members have "
                f"{classes} outputs. Number the classes from 0 to {classes - 1}."
            )


def _check_probabilities(labels: Tensor, what: str) -> None:
    if (bad := (labels < -_ROUNDING) | (labels > 1 + _ROUNDING)).any():
        raise ClinicError(
            f"The {what} y holds the label {float(labels[bad][0]):g}, but binary cross-entropy "
            "takes labels from 0 to 1. Write the two classes as 0 and 1."
        )


class _Watcher(TorchFunctionMode):
    """Runs every call on the CPU, and follows what is computed from `y`."""

    def __init__(self, y: Tensor, calls: set[str], what: str) -> None:
        super().__init__()
        self.rows, self.calls, self.what = len(y), calls, what
        self.from_y = {id(y): y}
        # `output[:, None] - y` asks for every pair.
        self.paired: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        self.calls.add(name)
        given = list(tensors_in((args, kwargs)))
        if not all(tensor.is_cpu for tensor in given):
            args, kwargs = map_tensors(Tensor.cpu, (args, kwargs))
        if name in _BROADCASTING:
            self._refuse_every_pair(given, None)
        # Without a reduction, or with weights, the loss may go on to mask such labels.
        if name in _BINARY and kwargs.get("reduction") != "none" and kwargs.get("weight") is None:
            _check_probabilities(args[1], self.what)
        result = func(*args, **kwargs)
        for tensor in tensors_in(result):
            self._refuse_every_pair(given, tensor.shape)
            if any(id(each) in self.from_y for each in given):
                self.from_y[id(tensor)] = tensor
            if name in ("unsqueeze", "__getitem__") and tensor.requires_grad:
                self.paired |= {id(tensor): tensor} if tensor.ndim > given[0].ndim else {}
        return result

    def _refuse_every_pair(self, given: list[Tensor], result: torch.Size | None) -> None:
        by_row = [tensor for tensor in given if tensor.shape[:1] == (self.rows,)]
        for y in (tensor for tensor in by_row if id(tensor) in self.from_y):
            for output in (tensor for tensor in by_row if tensor.requires_grad):
                if output.ndim == y.ndim or (result is not None and id(output) in self.paired):
                    continue
                try:
                    both = torch.Size(np.broadcast_shapes(output.shape, y.shape))
                except ValueError:
                    continue
                if result in (None, both) and both.numel() > max(output.numel(), y.numel()):
                    raise ClinicError(
                        f"The loss combines outputs of {list(output.shape)} with {self.what} "
                        f"targets of {list(y.shape)}, which broadcast to {list(both)}: every "
                        "output is compared with every row's target. Give y the outputs' shape, "
                        "with `y.unsqueeze(-1)` or `y.squeeze(-1)`. If you do mean every pair, "
                        "give both sides as many dimensions, as in `output[:, None] - y[None, :]`."
                    )
