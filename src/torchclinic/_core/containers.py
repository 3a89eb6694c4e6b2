"""The one walk over containers: batches, outputs, attributes, and whatever those hold.

A container is opened as Python stores it, so none of its own code runs, and a `UserDict`, a named
tuple or a dataclass needs no case of its own.
"""

import copy
import functools
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from types import (
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchclinic._text import listed
from torchclinic.report import ClinicError

ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, CodeType, torch.dtype, torch.device}
)
# These hold things, but are not data: a batch that mentions a model does not contain its weights.
_NOT_DATA = (Tensor, nn.Module, Optimizer, type, FunctionType, MethodType, ModuleType)
_SEQUENCES = (list, tuple, deque, set, frozenset)


class Attribute(str):
    """A key that is reached with a dot."""


def spelt(key: object) -> str:
    """A key as it is written after its container's name, such as `.weight` or `['loss']`."""
    if type(key) is Attribute:
        return f".{key}"
    return f"[{key!r}]" if type(key) in ATOMS else f"[<{type(key).__name__}>]"


def attributes(value: object) -> dict[str, Any]:
    """An object's own attributes and slots. Without slots, this is its live `__dict__`."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        found = {}
    found = found if isinstance(found, dict) else {}
    if slots := _slots(type(value)):  # type: ignore[arg-type]
        found = dict(found)
        for name, slot in slots:
            with suppress(AttributeError):  # not assigned yet
                found[name] = slot.__get__(value)
    return found


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[tuple[str, MemberDescriptorType]]:
    declared = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [
        item for own in declared for item in own.items() if type(item[1]) is MemberDescriptorType
    ]


def items(value: Any) -> list[tuple[Any, Any]]:
    """The keys and values of a dictionary, list, tuple, set or deque, or of a subclass of one."""
    kind = type(value)  # `isinstance` would run a proxy's own code
    if issubclass(kind, dict):
        return list((OrderedDict if issubclass(kind, OrderedDict) else dict).items(value))
    if kind is MappingProxyType:
        return list(value.items())
    for base in _SEQUENCES:
        if issubclass(kind, base):
            return list(enumerate(base.__iter__(value)))
    return []


def parts(value: Any) -> list[tuple[Any, Any]]:
    """Everything that a container or a plain object holds, each with its key."""
    kind = type(value)
    if kind is list or kind is tuple:
        return list(enumerate(value))
    if kind in ATOMS or issubclass(kind, _NOT_DATA):
        return []
    return [*items(value), *((Attribute(name), held) for name, held in attributes(value).items())]


def walk(value: Any, enter: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """`value` and everything in it, depth first and once each. Numbers and strings are left out.

    With `enter`, only the containers that it accepts are opened.
    """
    waiting, seen = [value], {}
    while waiting:
        held = waiting.pop()
        if type(held) not in ATOMS and id(held) not in seen:
            seen[id(held)] = held
            yield held
            if enter is None or enter(held):
                waiting += [part for _, part in reversed(parts(held))]


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Each tensor once, in the same order for containers that were built alike."""
    return (held for held in walk(value) if issubclass(type(held), Tensor))


def with_tensors(value: Any, tensors: Iterable[Any]) -> Any:
    """A copy of `value`, of the same types, with these in place of `tensors_in(value)`."""
    if isinstance(value, Tensor):
        (only,) = tensors
        return only
    everything = list(walk(value))
    olds = [held for held in everything if issubclass(type(held), Tensor)]
    news = list(tensors)
    # `deepcopy` knows how to rebuild any container. Its memo says what to put in, and what to keep.
    holders = _holders(everything, olds)
    memo = {id(held): held for held in everything if id(held) not in holders}
    memo.update(zip(map(id, olds), news, strict=True))
    try:
        result = copy.deepcopy(value, memo)
        if set(map(id, tensors_in(result))) <= set(map(id, tensors_in(news))):
            return result
        reason = "it copies its tensors in a way of its own"
    except (TypeError, copy.Error, RuntimeError, KeyError) as error:
        reason = listed([error])
    raise ClinicError(
        f"A {type(value).__name__} cannot be rebuilt with other tensors in it ({reason}). Use a "
        "dictionary, a tuple or a dataclass in its place."
    )


def _holders(everything: Sequence[Any], tensors: Sequence[Tensor]) -> set[int]:
    """The ids of the containers from which some tensor can be reached."""
    parents: dict[int, list[int]] = {}
    for container in everything:
        for _, part in parts(container):
            parents.setdefault(id(part), []).append(id(container))
    found: set[int] = set()
    waiting = list(map(id, tensors))
    while waiting:
        fresh = set(parents.get(waiting.pop(), ())) - found
        found |= fresh
        waiting += fresh
    return found


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of `value`, of the same types, with `function(tensor)` in place of each tensor."""
    return with_tensors(value, [function(tensor) for tensor in tensors_in(value)])


def join_tensors(join: Callable[[list[Tensor]], Tensor], values: Sequence[Any]) -> Any:
    """Like the first of `values`, with `join` of the tensors that they all have in each place."""
    columns = [list(tensors_in(value)) for value in values]
    if len({len(column) for column in columns}) > 1:
        raise ClinicError(
            "The model returns more tensors in one call than in another, so its outputs cannot be "
            "joined. Wrap it in a module that always returns the same ones."
        )
    return with_tensors(values[0], [join(list(each)) for each in zip(*columns, strict=True)])
