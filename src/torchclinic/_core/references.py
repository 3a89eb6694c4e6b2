"""Follow Python's references from a function or an object, beyond containers, with their names.

No bytecode is read. A function of the reader's leads to all of its module's globals, used or not.
"""

import gc
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, CellType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor, nn

from torchclinic._core.compat.modules import TABLES, hook_tables
from torchclinic._core.containers import ATOMS, Attribute, attributes, items, spelt
from torchclinic._core.source_lines import is_library

MOST_OBJECTS = 3_000_000
# What IPython puts among the reader's globals: its shell, and other names for inputs and results.
_IPYTHONS = {"_", "_oh", "_ih", "_dh", "In", "get_ipython", "exit", "quit"}
_PLAIN_CONTAINERS = (dict, list, tuple, set, frozenset, deque)

Context = TypeVar("Context")


class Edge(NamedTuple):
    """A step to `held`. A "part" continues the name so far, and any other way starts a new one."""

    way: str
    key: Any
    held: Any

    @property
    def step(self) -> str:
        if self.way != "part":
            return str(self.key)
        return "" if self.key is ... else spelt(self.key)


def walk(
    roots: Iterable[tuple[Context, Any]],
    follow: Callable[[Context, Any, Edge], Context | None],
    *,
    wide: bool = False,
) -> Iterator[tuple[Context, Any, bool]]:
    """Every arrival at an object, nearest first, as (context, object, whether it is the first).

    `follow(context, owner, edge)` gives the context of what an edge leads to, or None to leave it.
    Libraries' own globals and classes are entered only when `wide`. It stops at `MOST_OBJECTS`.
    """
    waiting = deque(roots)
    seen: dict[int, object] = {}
    namespaces: set[int] = set()
    while waiting and len(seen) < MOST_OBJECTS:
        context, value = waiting.popleft()
        yield context, value, (is_first := id(value) not in seen)
        if not is_first:
            continue
        seen[id(value)] = value
        found = edges(value, wide=wide)
        namespace = readers_globals(value)
        if type(value) is FunctionType and namespace and id(namespace) not in namespaces:
            namespaces.add(id(namespace))
            found += variables(namespace)
        for edge in found:
            if type(edge.held) not in ATOMS and (inner := follow(context, value, edge)) is not None:
                waiting.append((inner, edge.held))


def readers_globals(value: object) -> dict[str, Any] | None:
    """The globals of a function or a module, unless it belongs to an installed library."""
    if type(value) is FunctionType:
        is_own = not is_library(value.__code__.co_filename) and _is_readers(value.__globals__)
        return value.__globals__ if is_own else None
    if issubclass(type(value), ModuleType) and "__file__" in (namespace := attributes(value)):
        return namespace if _is_readers(namespace) else None
    return None


def _is_readers(namespace: dict[str, Any]) -> bool:
    filename = namespace.get("__file__", "")  # a notebook has none
    return isinstance(filename, str) and not is_library(filename)


def is_readers_class(kind: type) -> bool:
    name = vars(kind).get("__module__")
    if not isinstance(name, str):
        return False
    if name == "__main__" or name not in sys.modules:
        return name.partition(".")[0] not in sys.modules.keys() - {"__main__"}
    return readers_globals(sys.modules[name]) is not None


def variables(namespace: dict[str, Any]) -> list[Edge]:
    return [
        Edge("global variable", name, held)
        for name, held in list(namespace.items())
        if isinstance(name, str) and not name.startswith("__") and name not in _IPYTHONS
    ]


def cells(function: FunctionType) -> dict[str, CellType]:
    """The variables that a function shares with the functions around it."""
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def edges(value: Any, *, wide: bool = False) -> list[Edge]:
    """What `value` holds directly. A function's globals are not among them."""
    kind = type(value)  # `isinstance` would run a proxy's own code
    if kind in _PLAIN_CONTAINERS:
        return _item_edges(value)
    if kind is FunctionType:
        return _function_edges(value)
    if kind is MethodType:
        return [Edge("object", "self", value.__self__), Edge("part", ..., value.__func__)]
    if kind is BuiltinFunctionType:
        return [Edge("part", Attribute("__self__"), value.__self__)]
    if kind is partial:
        return _dotted({"func": value.func, "args": value.args, "keywords": value.keywords})
    if kind is FrameType:
        return [Edge("part", ..., held) for held in gc.get_referents(value)]
    if issubclass(kind, ModuleType):
        namespace = attributes(value) if wide else readers_globals(value) or {}
        return _dotted({name: held for _, name, held in variables(namespace)})
    if issubclass(kind, type):
        return _dotted(dict(vars(value))) if wide or is_readers_class(value) else []
    if issubclass(kind, np.ndarray):
        return [Edge("part", ..., value.base)]

    own = attributes(value)
    if issubclass(kind, Tensor):
        has_gradient = value.is_leaf or value.retains_grad
        return _dotted({**own, "grad": value.grad if has_gradient else None, **hook_tables(value)})
    if issubclass(kind, nn.Module):
        return [*_dotted(_module_attributes(own)), Edge("class", kind.__name__, kind)]
    found = [*_item_edges(value), *_dotted(own)]
    # An object written in C, such as a queue or an iterator, has no names for what it holds.
    named = {id(own), id(kind), *(id(edge.held) for edge in found)}
    found += [Edge("part", ..., held) for held in gc.get_referents(value) if id(held) not in named]
    return [*found, Edge("class", kind.__name__, kind)]


def _dotted(named: dict[str, Any]) -> list[Edge]:
    pairs = list(named.items())
    return [Edge("part", Attribute(name), held) for name, held in pairs if type(held) not in ATOMS]


def _item_edges(value: Any) -> list[Edge]:
    pairs = items(value)
    found = [Edge("part", key, held) for key, held in pairs if type(held) not in ATOMS]
    return found + [Edge("part", ..., key) for key, _ in pairs if type(key) not in ATOMS]


def _module_attributes(own: dict[str, Any]) -> dict[str, Any]:
    """As the reader names them: `model.head`, not the table that holds it."""
    found = {name: held for table in TABLES for name, held in own.get(table, {}).items()}
    for name, held in own.items():
        # Most of a module's attributes are empty tables of hooks.
        if name not in TABLES and not (
            name[0] == "_" and isinstance(held, dict | set) and not held
        ):
            found[name] = held
    return found


def _function_edges(function: FunctionType) -> list[Edge]:
    code, found = function.__code__, []
    for name, cell in cells(function).items():
        with suppress(ValueError):  # not assigned yet
            found.append(Edge("closure variable", name, cell.cell_contents))
    names = code.co_varnames[: code.co_argcount]
    defaults = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    for name, held in (*defaults, *(function.__kwdefaults__ or {}).items()):
        found.append(Edge("default argument", name, held))
    return [*found, *_dotted(vars(function))]
