"""See what an autograd graph keeps alive."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from torchclinic._calling import tensors_in


def next_node_number() -> int:
    """Autograd numbers its nodes as it makes them. Later ones have this number or more."""
    return torch._C._autograd._get_sequence_nr()


def nodes_behind(tensors: Iterable[Tensor], since: int = 0) -> set[Any]:
    """The nodes that these tensors keep alive, without the leaves and any older than `since`."""
    found: set[Any] = set()
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
    while waiting:
        node = waiting.pop()
        is_new = node is not None and node not in found and node._sequence_nr() >= since
        if is_new and node.next_functions:
            found.add(node)
            waiting += (following for following, _ in node.next_functions)
    return found


def saved_by(node: Any) -> Iterator[Tensor]:
    """The raw form is read, because unpacking a checkpointed tensor would recompute it."""
    for name in _saved_names(node.__class__):
        with suppress(RuntimeError):  # a custom Function's are gone after backward
            saved = getattr(node, name)
            for item in saved if isinstance(saved, tuple | list) else [saved]:
                yield from tensors_in(getattr(item, "data", None))
    yield from tensors_in(getattr(node, "__dict__", None))


@functools.cache
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
