"""Find out whether a loss callable is one of torch's standard losses, by watching it run."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torchclinic._core.compat.dispatch import is_view

_BY_CLASS = {functional.cross_entropy, functional.nll_loss}
_BY_ENTRY = {
    functional.binary_cross_entropy,
    functional.binary_cross_entropy_with_logits,
    functional.huber_loss,
    functional.l1_loss,
    functional.mse_loss,
    functional.smooth_l1_loss,
}
_QUESTIONS = {"__get__", "__len__", "dim", "size"}
_RESHAPES = {"contiguous", "flatten", "float", "long", "reshape", "squeeze", "unsqueeze", "view"}
# These are harmless only while they leave the first dimension, the samples, alone.
_REARRANGEMENTS = {"__getitem__", "permute", "transpose"}


@dataclass(frozen=True)
class StandardLoss:
    """One call of `torch.nn.functional.<name>`, with every argument by its name.

    `rearranged` is true if the output or the target was more than reshaped on its way there.
    """

    name: str
    arguments: dict[str, Any]
    by_class: bool
    rearranged: bool

    def denominator(self) -> float:
        """What the sum over the entries is divided by to give their mean."""
        output, target = self.arguments["input"], self.arguments["target"]
        if not self.by_class:
            return float(target.numel())
        if target.is_floating_point():
            return float(target.numel() / output.shape[1])
        labels, weight = target[target != self.arguments["ignore_index"]], self.arguments["weight"]
        return float(len(labels) if weight is None else weight[labels.long()].sum())


class _Spy(TorchFunctionMode):
    def __init__(self, output: Tensor, target: Tensor) -> None:
        super().__init__()
        self.outputs, self.targets = [output], [target]
        self.result = torch.empty((), device="meta")
        self.found: StandardLoss | None = None
        self.rearranged = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func in _BY_CLASS | _BY_ENTRY and self.found is None:
            bound = inspect.signature(func).bind(*args, **kwargs)
            bound.apply_defaults()
            self.found = StandardLoss(name, bound.arguments, func in _BY_CLASS, self.rearranged)
            return self.result
        if name not in _QUESTIONS | _RESHAPES | _REARRANGEMENTS:
            raise LookupError(name)
        source, result = args[0], func(*args, **kwargs)
        if name in _REARRANGEMENTS:
            self.rearranged = True
            if (len(result), result.stride(0)) != (len(source), source.stride(0)) or (
                name == "__getitem__" and not is_view(result)
            ):
                raise LookupError(name)
        for family in (self.outputs, self.targets):
            if name not in _QUESTIONS and _among(source, family):
                family.append(result)
        return result


def _among(tensor: Tensor, family: list[Tensor]) -> bool:
    return any(tensor is member for member in family)


def recognise(
    loss: Callable[..., Tensor], shape: tuple[int, ...], dtype: torch.dtype, target: Any
) -> StandardLoss | None:
    """What `loss(output, target)` computes for an output of this shape, if it is a standard loss.

    A standard loss is a sum or mean over samples that do not interact. Nothing is computed.
    """
    if not isinstance(target, Tensor):
        return None
    spy = _Spy(output := torch.empty(shape, dtype=dtype, device="meta"), target)
    try:
        with spy:
            result = loss(output, target)
    except Exception:  # whatever else it does, the caller runs it for real and meets any error
        return None
    if spy.found is None or result is not spy.result:
        return None
    given = spy.found.arguments
    positives = given.get("pos_weight")
    plain = (
        _among(given["input"], spy.outputs)
        and _among(given["target"], spy.targets)
        and given["reduction"] in ("mean", "sum")
        and given.get("size_average") is None
        and given.get("reduce") is None
        and (positives is None or positives.numel() == 1 or positives.ndim < given["input"].ndim)
    )
    if spy.found.by_class:
        return spy.found if plain and given["input"].ndim >= 2 else None
    aligned = given["input"].shape == given["target"].shape and given.get("weight") is None
    return spy.found if plain and aligned else None
