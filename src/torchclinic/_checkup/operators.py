"""Watch every operator: which parameters it reads, and where NaN or infinity is born."""

import math
import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torchclinic._core.compat.dispatch import TorchDispatchMode
from torchclinic._core.containers import tensors_in
from torchclinic._core.source_lines import running_line
from torchclinic._core.tensors import dense_parts, untransformed


@dataclass(frozen=True)
class Origin:
    """`deliberate` marks an infinity that was asked for, as in an attention mask."""

    words: str
    layer: str = ""
    deliberate: bool = False


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    return is_dense and type(tensor) in (Tensor, torch.nn.Parameter)


def is_bad(tensor: Tensor) -> bool:
    """Whether it holds NaN or infinity. The sum is a quick first test."""
    if not (_is_plain(tensor) and tensor.is_floating_point() and tensor.element_size() > 1):
        return False
    tensor = untransformed(tensor).detach()
    return not math.isfinite(tensor.sum().item()) and not bool(tensor.isfinite().all())


class Operators(TorchDispatchMode):
    """`place` gives the running layer and words for the phase. `on_read` gets each input."""

    supports_higher_order_operators = True

    def __init__(
        self, place: Callable[[], tuple[str, str]], on_read: Callable[[Tensor], None]
    ) -> None:
        super().__init__()
        self.place, self.on_read = place, on_read
        self.refused: Origin | None = None  # of a bad value that made an operator raise
        self._origins: weakref.WeakKeyDictionary[UntypedStorage, Origin] = (
            weakref.WeakKeyDictionary()
        )

    def origin_of(self, tensor: Tensor) -> Origin | None:
        origins = (self._origins.get(part.untyped_storage()) for part in dense_parts(tensor))
        return next(filter(None, origins), None)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        try:
            result = func(*args, **(kwargs or {}))
        except RuntimeError as error:
            if re.search("(?i)between 0 and 1|nan|finite", str(error)):
                origins = map(self.origin_of, filter(is_bad, tensors_in([args, kwargs])))
                self.refused = next(filter(None, origins), None)
            raise
        name = func.name().removeprefix("aten::").partition(".")[0]
        if getattr(func, "is_view", False) or "empty" in name or name in ("resize_", "set_"):
            return result
        inputs = list(filter(_is_plain, tensors_in([args, kwargs])))
        for tensor in inputs:
            self.on_read(tensor)
        # Operators on lists of tensors work in place, and return nothing.
        outputs = list(tensors_in(args[:1] if result is None else result))
        if spoilt := list(filter(is_bad, outputs)):
            untouched = [t for t in inputs if self.origin_of(t) or all(t is not o for o in outputs)]
            origin = self._explain(name, [*args, *(kwargs or {}).values()], untouched, spoilt)
            for tensor in spoilt:
                self._origins[tensor.untyped_storage()] = origin
        return result

    def _explain(
        self, name: str, arguments: list[Any], inputs: list[Tensor], spoilt: list[Tensor]
    ) -> Origin:
        has_nan = any(bool(tensor.isnan().any()) for tensor in spoilt)
        layer, phase = self.place()
        line = running_line()
        where = f"`{name}`, {phase}{f', at {line}' if line else ''}"
        inherited = []
        for tensor in filter(is_bad, inputs):
            given = (
                f"a tensor of shape {list(tensor.shape)} that already held it on reaching {where}"
            )
            inherited.append(
                self.origin_of(tensor) or Origin(given, layer, not tensor.isnan().any())
            )
        if accidents := [origin for origin in inherited if not origin.deliberate]:
            return accidents[0]
        if inherited and not has_nan:
            return inherited[0]
        if inherited:
            return Origin(f"{where}, which made NaN from an infinite input", layer)
        asked_for = any(isinstance(value, float) and math.isinf(value) for value in arguments)
        return Origin(where, layer, asked_for and not has_nan)
