"""A snapshot's steps: each puts one thing back in place, and does no harm if it is repeated."""

import copy
from collections import deque
from typing import Any

from torch import Tensor, nn

from torchclinic._core.compat.modules import hook_tables
from torchclinic._core.containers import attributes, items
from torchclinic._core.tensors import dense_parts, memory_of


def differs(container: Any, earlier: Any) -> bool:
    if len(container) != len(earlier):
        return True
    pairs = zip(items(container), items(earlier), strict=True)
    return any(
        now is not then or (key is not old and type(earlier) is dict)
        for (key, now), (old, then) in pairs
    )


def refill(container: Any, earlier: Any) -> None:
    # Only if need be: some dictionaries, such as frozen configurations, refuse to be written to.
    if differs(container, earlier):
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(earlier)


def set_attributes(value: Any, kind: type, earlier: dict[str, Any]) -> None:
    if type(value) is not kind:  # a lazy layer changes its class as it fills
        object.__setattr__(value, "__class__", kind)
    now = attributes(value)
    if now is attributes(value):
        refill(now, earlier)
    elif differs(now, earlier):  # it has slots, so `now` is only a copy
        for name in now.keys() - earlier.keys():
            object.__delattr__(value, name)
        for name, held_before in earlier.items():
            object.__setattr__(value, name, held_before)


def set_extra_state(layer: nn.Module, extra: Any) -> None:
    layer.set_extra_state(copy.deepcopy(extra))


def set_form(
    tensor: Tensor,
    kind: type[Tensor],
    data: Tensor,
    requires_grad: bool,
    gradient: Tensor | None,
    hooks: dict[str, dict[int, Any]],
) -> None:
    """Everything about a tensor but its values."""
    if not tensor.is_leaf:  # as after `total += loss`
        tensor.detach_()
    is_moved = list(map(memory_of, dense_parts(tensor))) != list(map(memory_of, dense_parts(data)))
    if type(tensor) is not kind or is_moved:
        tensor.data, tensor.__class__ = data, kind  # a lazy parameter changes both as it fills
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad = requires_grad
    if tensor.grad is not gradient:
        tensor.grad = gradient
    for name, table in hook_tables(tensor).items():
        refill(table, hooks.get(name, {}))


def write_values(data: Tensor, values: Tensor) -> None:
    if not data.untyped_storage().nbytes():
        return
    if data.is_nested or 0 not in data.stride():
        data.copy_(values)
    else:  # an expanded tensor refuses a plain copy
        first = tuple(slice(None if step else 1) for step in data.stride())
        data[first] = values[first].to(data.device)
