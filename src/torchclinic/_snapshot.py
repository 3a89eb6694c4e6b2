"""Remember models, optimizers and schedulers, so that running them can leave no trace."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils._python_dispatch import _disable_current_modes

from torchclinic._optimizers import check_types, held, nested_schedulers
from torchclinic._state import random_state_restorer
from torchclinic._tensors import has_values


def as_list(value: Any) -> list[Any]:
    """An argument that may be absent, one thing, or several, as a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def refill(container: Any, earlier: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(earlier)


def restorer(tensor: Tensor) -> Callable[[], None]:
    """A function that gives `tensor` today's memory and values back. The backup is on the CPU."""
    kind, data = type(tensor), tensor.data
    values = data.to("cpu", copy=True) if has_values(tensor) else None

    def restore() -> None:
        tensor.data, tensor.__class__ = data, kind  # a lazy parameter changes both as it fills
        if values is None:
            return
        if data.layout != torch.strided:
            tensor.data = values.to(data.device, copy=True)
        elif 0 in data.stride():  # an expanded tensor refuses a plain copy
            first = tuple(slice(None if step else 1) for step in data.stride())
            data[first] = values[first]
        else:
            data.copy_(values)

    return restore


class Snapshot:
    """Values, gradients, flags, modes, hooks, attributes, optimizer state and random state.

    `restore` works in place, any number of times. With `weights=False` the parameters' own values
    are not copied, for callers that only run forward and backward.
    """

    def __init__(
        self, model: Any, optimizer: Any = None, scheduler: Any = None, *, weights: bool = True
    ) -> None:
        models: Sequence[nn.Module] = as_list(model)
        optimizers: Sequence[Optimizer] = as_list(optimizer)
        for each in models:
            check_types(each)
        for each_optimizer in optimizers:
            check_types(nn.Module(), each_optimizer)
        self._undo: list[Callable[[], object]] = [random_state_restorer()]
        self._seen: set[int] = set()
        # The backup is none of the reader's memory, so `track` and `limit` must not count it.
        with _disable_current_modes():
            parameters = [p for each in models for p in each.parameters()]
            for parameter in [*parameters, *(p for each in optimizers for p in held(each))]:
                self._parameter(parameter, weights)
            for module in (module for each in models for module in each.modules()):
                self._module(module)
            schedulers = [s for each in as_list(scheduler) for s in nested_schedulers(each)]
            for part in (*optimizers, *schedulers):
                self._remember(vars(part), values=True)

    def restore(self) -> None:
        with _disable_current_modes(), torch.no_grad():
            for undo in self._undo:
                undo()

    def _parameter(self, parameter: Tensor, weights: bool) -> None:
        if weights:
            self._remember(parameter, values=True)
        self._seen.add(id(parameter))
        self._undo.append(partial(setattr, parameter, "requires_grad", parameter.requires_grad))
        if parameter.is_leaf:
            self._remember(parameter.grad, values=True)
            self._undo.append(partial(setattr, parameter, "grad", parameter.grad))

    def _module(self, module: nn.Module) -> None:
        self._undo.append(partial(setattr, module, "__class__", type(module)))
        for value in (*module._buffers.values(), *vars(module).values()):
            if isinstance(value, Tensor) and value.is_leaf:
                self._remember(value, values=True)
        self._remember(vars(module), values=False)
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            extra = copy.deepcopy(module.get_extra_state())
            self._undo.append(lambda: module.set_extra_state(copy.deepcopy(extra)))

    def _remember(self, value: Any, *, values: bool, depth: int = 4) -> None:
        if id(value) in self._seen:
            return
        if isinstance(value, Tensor):
            if values and (is_lazy(value) or not value.is_inference()):
                self._seen.add(id(value))
                self._undo.append(restorer(value))
        elif isinstance(value, dict | list | set | deque) and depth:
            self._seen.add(id(value))
            earlier = dict(value) if isinstance(value, dict) else list(value)
            self._undo.append(partial(_refill_if_changed, value, earlier))
            for item in value.values() if isinstance(value, dict) else value:
                self._remember(item, values=values, depth=depth - 1)


def _refill_if_changed(container: Any, earlier: Any) -> None:
    # Some dictionaries, such as frozen configurations, refuse to be written to.
    def identities(items: Any) -> list[int]:
        return [*map(id, items), *map(id, items.values() if isinstance(items, dict) else ())]

    if identities(container) != identities(earlier):
        refill(container, earlier)


@contextmanager
def restoring(model: Any, optimizer: Any = None, scheduler: Any = None) -> Iterator[Snapshot]:
    """Put everything back when the block ends, however it ends."""
    snapshot = Snapshot(model, optimizer, scheduler)
    try:
        yield snapshot
    finally:
        snapshot.restore()
