"""Find out, by running a model on three rows, whether its batches may be cut into chunks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchclinic._core.calling import feed
from torchclinic._core.compat.dispatch import unobserved
from torchclinic._core.compat.modules import BatchNorm, BatchOrInstanceNorm
from torchclinic._core.containers import ATOMS, map_tensors, tensors_in, walk
from torchclinic._core.patching import swapped
from torchclinic._core.random_state import random_state, set_random_state
from torchclinic._core.tensors import has_values, host_copy, same_values


@dataclass(frozen=True)
class Behaviour:
    """What a model's `forward` was seen to do.

    `by_row` says of each tensor in the output whether its row depends on that row of the input
    alone. `advances` is true if a call changes the model, as spectral norm does. `learning` names
    the buffers that it changes according to the data. `output` has the shape and dtype of the
    output, if that is one tensor. `remembers` is true if a call's output depends on the data of the
    call before, as with a hidden state that is carried over.
    """

    by_row: list[bool]
    advances: bool
    learning: list[str]
    output: Tensor | None
    remembers: bool


def batch_norms(model: nn.Module) -> dict[str, nn.Module]:
    """Those that take their statistics from the batch."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, BatchNorm) and (layer.training or layer.running_mean is None)
    }


def observe(model: nn.Module, x: Any, rows: int, restore: Callable[[], None]) -> Behaviour:
    """Run one sample between two pairs of neighbours. `restore` undoes what the calls change.

    Both calls have the same shape and the same random state, so also the same dropout masks.
    """

    forms: list[Tensor | None] = []

    def run(neighbour: int) -> list[Tensor]:
        chosen = [neighbour, rows // 2, neighbour]
        batch = map_tensors(lambda t: torch.stack([t[n] for n in chosen]) if t.ndim else t, x)
        with _without_batch_statistics(model):
            output = feed(model, batch)
        forms.append(
            torch.empty_like(output, device="meta") if isinstance(output, Tensor) else None
        )
        return [tensor.clone() for tensor in tensors_in(output)]

    try:
        with torch.no_grad():
            other, start, before = _unlike_the_first(x, rows), random_state(), _state(model)
            first = run(0)
            is_random, after = _has_drawn(start), _state(model)
            set_random_state(start)
            second = run(other)
            advances = bool(_changed(before, after)) or not all(_agree(first, second, 0))
            learning, remembers = [], False
            tolerance = _tolerance(model, first)
            if advances:
                restore()
                after_first, second = second, run(other)
                buffers = dict(model.named_buffers())
                learning = [name for name in _changed(after, _state(model)) if name in buffers]
                if not _all_close(after_first, second, tolerance):  # it reads what it changed
                    set_random_state(start)
                    remembers = not _all_close(after_first, run(other), tolerance)
            by_row = _agree(first, second, tolerance)
            if not is_random and not advances:  # then a sample's place must not matter either
                by_row = [
                    is_alone and _is_close(output[0], output[2], tolerance)
                    for is_alone, output in zip(by_row, first, strict=True)
                ]
            return Behaviour(by_row, advances, learning, forms[0], remembers)
    finally:
        restore()
        torch.clear_autocast_cache()  # its copies of the weights have no graph


def _has_drawn(start: dict[str, Any]) -> bool:
    def marks(state: dict[str, Any]) -> list[Any]:
        arrays = (held for held in walk(state) if isinstance(held, Tensor | np.ndarray))
        position = state["numpy"]["state"].get("pos")
        return [state["python"], position, *(each.tolist() for each in arrays)]

    return marks(random_state()) != marks(start)


def _unlike_the_first(x: Any, rows: int) -> int:
    tensors = [tensor for tensor in tensors_in(x) if tensor.ndim]
    unlike = (n for n in reversed(range(rows)) if not all(same_values(t[0], t[n]) for t in tensors))
    return next(unlike, 0)


@contextmanager
def _without_batch_statistics(model: nn.Module) -> Iterator[None]:
    """BatchNorm is known to mix samples, and has a warning of its own."""
    with ExitStack() as stack:
        for layer in batch_norms(model).values():
            stack.enter_context(swapped(layer, "forward", torch.clone))
        yield


def _state(model: nn.Module) -> dict[str, Any]:
    """Each layer's own numbers and tensors. A parameter counts if it is frozen and a vector."""
    found = {}
    for prefix, layer in model.named_modules():
        own = {**vars(layer), **dict(layer.named_buffers(recurse=False))}
        own |= {n: p for n, p in layer.named_parameters(recurse=False) if is_frozen_vector(p)}
        for name, value in () if isinstance(layer, BatchOrInstanceNorm) else own.items():
            if isinstance(value, Tensor) and has_values(value):
                with unobserved():
                    found[f"{prefix}.{name}".lstrip(".")] = host_copy(value)
            elif type(value) in ATOMS:
                found[f"{prefix}.{name}".lstrip(".")] = value
    return found


def is_frozen_vector(parameter: Tensor) -> bool:
    """Home-made spectral norms keep their state in such parameters."""
    is_frozen = has_values(parameter) and not parameter.requires_grad
    return is_frozen and parameter.numel() == max(parameter.shape, default=1)


def _changed(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    def is_same(old: Any, new: Any) -> bool:
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            return same_values(old, new)
        return type(old) is type(new) and old == new

    return [name for name, value in after.items() if not is_same(before.get(name, ...), value)]


def _tolerance(model: nn.Module, outputs: list[Tensor]) -> float:
    """Kernels may round a row differently for its place, or for how experts were shared out."""
    is_half = any(
        (tensor.is_floating_point() and tensor.itemsize < 4)
        or (
            torch.amp.is_autocast_available(tensor.device.type)
            and torch.is_autocast_enabled(tensor.device.type)
        )
        for tensor in (*outputs, *model.parameters())
    )
    return 2e-2 if is_half else 1e-4


def _agree(first: list[Tensor], second: list[Tensor], tolerance: float) -> list[bool]:
    return [
        one.shape[:1] == other.shape[:1] == (3,) and _is_close(one[1], other[1], tolerance)
        for one, other in zip(first, second, strict=True)
    ]


def _all_close(first: list[Tensor], second: list[Tensor], tolerance: float) -> bool:
    return all(_is_close(*pair, tolerance) for pair in zip(first, second, strict=True))


def _is_close(one: Tensor, other: Tensor, tolerance: float) -> bool:
    if one.shape != other.shape or not (one.is_floating_point() or one.is_complex()):
        return same_values(one, other)
    # The median, because a masked logit of -1e9 would make any difference look small.
    sizes = one.abs().nan_to_num(0, 0, 0).float()
    scale = float(sizes[sizes > 0].median().nan_to_num(0)) if sizes.any() else 0.0
    return torch.allclose(one, other, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
