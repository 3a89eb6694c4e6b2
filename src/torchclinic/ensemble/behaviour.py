"""What a module holds besides its weights, which decides whether one can stand for another."""

from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchclinic._core.compat.modules import RNN_WEIGHT_REFERENCES, TABLES
from torchclinic._core.containers import ATOMS, parts
from torchclinic._core.references import edges
from torchclinic._core.tensors import has_values, host_copy
from torchclinic._wrappers import WRAPPER_STEPS, unwrapped

_NOT_SETTINGS = {*TABLES, RNN_WEIGHT_REFERENCES, "training"}
_CODE = (FunctionType, MethodType, partial)


def behaviour(module: nn.Module) -> tuple[Hashable, ...]:
    """Everything but the tensors' values that could affect `forward`. In doubt, two differ.

    Objects are numbered as they are met, so equal summaries mean that they are shared alike too.
    """
    layers = list(module.modules())
    numbers = {id(layer): number for number, layer in enumerate(layers)}
    summary: list[Any] = []
    waiting: list[Any] = []
    for layer in layers:
        summary += type(layer), layer.training or not module.training
        for table in TABLES:
            for name, held in vars(layer)[table].items():
                summary += table, name, numbers.setdefault(id(held), len(numbers))

    def note(contents: list[tuple[Any, Any]]) -> None:
        summary.append(len(contents))
        for key, held in contents:
            if type(held) in ATOMS:
                summary.append((key, type(held), held))
                continue
            if id(held) not in numbers:
                numbers[id(held)] = len(numbers)
                waiting.append(held)
            summary.append((key, numbers[id(held)]))

    for layer in layers:
        note(_settings(layer))
    for value in waiting:
        summary += type(value), _essence(value)
        note(_contents(value))
    return tuple(summary)


def refers_to(layers: Iterable[nn.Module], targets: Iterable[object]) -> bool:
    """Whether a list, a function or another setting of these layers leads to one of `targets`."""
    return not set(map(id, targets)).isdisjoint(map(id, _reached(layers)))


def _reached(layers: Iterable[nn.Module]) -> Iterator[Any]:
    waiting, seen = [held for layer in layers for _, held in _settings(layer)], {}
    while waiting:
        if type(value := waiting.pop()) not in ATOMS and id(value) not in seen:
            seen[id(value)] = value
            yield value
            waiting += [held for _, held in _contents(value)]


def _settings(layer: nn.Module) -> list[tuple[str, Any]]:
    own = vars(layer)
    is_compiler = not WRAPPER_STEPS.isdisjoint(own[TABLES[0]]) and unwrapped(layer) is not layer
    if is_compiler and not isinstance(layer, nn.DataParallel):
        own = {name: held for name, held in own.items() if name.endswith("hooks")}
    # Most of a module's attributes are empty tables of hooks.
    return [
        (name, held)
        for name, held in own.items()
        if name not in _NOT_SETTINGS and not (isinstance(held, (dict, set)) and not held)
    ]


def _contents(value: Any) -> list[tuple[Any, Any]]:
    return [(e.key, e.held) for e in edges(value)] if type(value) in _CODE else parts(value)


def _essence(value: Any) -> Hashable:
    """What `_contents` does not show of it."""
    if isinstance(value, Tensor) and has_values(value):
        exact = torch.cdouble if value.is_floating_point() else value.dtype
        entries = host_copy(value).to_dense().to(exact).numpy(force=True)
        return value.shape, value.dtype, hash(entries.tobytes())
    if isinstance(value, int | float | str | np.generic):
        return value
    if type(value) in _CODE:
        return getattr(value, "__code__", None)
    is_open = isinstance(value, dict | list | tuple | set) or hasattr(value, "__dict__")
    return None if (is_open or parts(value)) and not callable(value) else id(value)
