"""Walk Python's objects to find which of the reader's names leads to each tensor."""

import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from torchclinic._origins import is_library

_ATOMS = {type(None), bool, int, float, complex, str, bytes, range, CodeType}
_MOST_OBJECTS = 3_000_000
# IPython's other names for what its cells returned.
_ALIASES = {"_", "__", "___", "_oh", "_ih", "_dh"}

# A step from an object to one that it holds: (how it is reached, by what name, the object).
# "attribute" and "item" continue the name so far. Any other way starts a new name.
Edge = tuple[str, str, Any]


@dataclass(eq=False)
class Place:
    """A name for an object, such as `history['loss']`, and what kind of name it starts with."""

    name: str = ""
    kind: str = ""
    limit: int | None = None  # a deque's `maxlen`, here or further out
    hook: str = ""
    children: dict[tuple[str, str], "Place"] = field(default_factory=dict)

    def child(self, way: str, step: str) -> "Place":
        if (way, step) not in self.children:
            continues = way in ("attribute", "item")
            name, kind = (self.name[:200] + step, self.kind) if continues else (step, way)
            self.children[way, step] = Place(name, kind, self.limit, self.hook)
        return self.children[way, step]


def walk(
    roots: Iterable[Edge], tree: Place, *, grow: bool, wide: bool = False
) -> Iterator[tuple[Place, Tensor]]:
    """Every tensor that the roots lead to, with the shortest name for it.

    With `grow` false no name is added to `tree`: what is new since an earlier walk goes by the name
    of the container that gained it. Libraries' own globals are entered only when `wide`.
    """
    waiting = deque((tree.child(way, step), value, False) for way, step, value in roots)
    seen: dict[int, object] = {}
    hooked: dict[int, str] = {}
    places: dict[int, Place] = {}
    while waiting and len(seen) < _MOST_OBJECTS:
        place, value, is_new = waiting.popleft()
        kind = type(value)  # `isinstance` would run a proxy's own code
        if issubclass(kind, Tensor):
            yield place, value
        if id(value) in seen or kind is Place:
            continue
        seen[id(value)], places[id(value)] = value, place
        if kind is deque and not is_new:
            place.limit = value.maxlen
        if issubclass(kind, nn.Module):
            hooked.update(_used_by_hooks(value))
        for way, step, held in _edges(value, wide):
            if type(held) not in _ATOMS:
                known = not is_new and (grow or (way, step) in place.children)
                waiting.append((place.child(way, step) if known else place, held, not known))
    for key, hook in hooked.items():
        if key in places:
            places[key].hook = hook


def loaded_modules(*, wide: bool) -> list[Edge]:
    """The globals of the reader's own files and notebook, or with `wide` every module."""
    main = _variables("global variable", vars(sys.modules["__main__"]))
    modules = [("module", name, module) for name, module in list(sys.modules.items())]
    return [*main, *(edge for edge in modules if wide or _is_readers(edge[2]))]


def _is_readers(module: object) -> bool:
    filename = _attributes(module).get("__file__")
    return isinstance(filename, str) and not is_library(filename)


def _attributes(value: object) -> dict[str, Any]:
    with suppress(AttributeError, TypeError):
        attributes = object.__getattribute__(value, "__dict__")
        if isinstance(attributes, dict):
            return attributes
    return {}


def _variables(way: str, namespace: dict[str, Any]) -> list[Edge]:
    names = [name for name in list(namespace) if isinstance(name, str) and name not in _ALIASES]
    return [(way, name, namespace[name]) for name in names if not name.startswith("__")]


def _edges(value: Any, wide: bool) -> list[Edge]:
    kind = type(value)
    if kind is FunctionType:
        return _function_edges(value)
    if kind is MethodType:
        return [("object", "self", value.__self__), ("attribute", "", value.__func__)]
    if kind is BuiltinFunctionType:
        return [("attribute", ".__self__", value.__self__)]
    if kind is FrameType:
        return [
            ("attribute", f"<local {n}>", held) for n, held in enumerate(gc.get_referents(value))
        ]
    if issubclass(kind, ModuleType):
        variables = (
            _variables("attribute", _attributes(value)) if wide or _is_readers(value) else []
        )
        return [(way, f".{name}", held) for way, name, held in variables]
    if issubclass(kind, type):
        if not wide and _is_installed(value):
            return []
        return [("attribute", f".{name}", held) for name, held in list(vars(value).items())]
    if issubclass(kind, np.ndarray):
        return [("attribute", "", value.base)]

    attributes = _attributes(value)
    edges: list[Edge] = []
    if issubclass(kind, nn.Module):
        tables = [attributes.get(name, {}) for name in ("_modules", "_parameters", "_buffers")]
        attributes = {k: v for table in (*tables, attributes) for k, v in table.items()}
        attributes = {k: v for k, v in attributes.items() if not any(v is t for t in tables)}
    edges += (("attribute", f".{name}", held) for name, held in list(attributes.items()))
    if issubclass(kind, Tensor):
        if value.is_leaf or value.retains_grad:
            edges.append(("attribute", ".grad", value.grad))
        return [*edges, ("attribute", "._backward_hooks", value._backward_hooks)]
    if issubclass(kind, dict):
        for index, (key, held) in enumerate(list(dict.items(value))):
            step = f"[{key!r}]" if type(key) in _ATOMS else f"[<key {index}>]"
            edges += [("item", step, held), ("item", f"<key {index}>", key)]
    elif kind in (list, tuple, deque):
        edges += (("item", f"[{i}]", v) for i, v in enumerate(list(value)) if type(v) not in _ATOMS)
    elif not issubclass(kind, nn.Module):
        for name in vars(kind).get("__slots__", ()):
            with suppress(AttributeError, TypeError):
                edges.append(("attribute", f".{name}", object.__getattribute__(value, name)))
        named = {id(attributes), *(id(held) for _, _, held in edges)}
        edges += (("item", "", held) for held in gc.get_referents(value) if id(held) not in named)
    return [*edges, ("class", kind.__name__, kind)]


def _is_installed(kind: type) -> bool:
    name = vars(kind).get("__module__")
    if not isinstance(name, str):
        return True
    return name != "__main__" and name in sys.modules and not _is_readers(sys.modules[name])


def _function_edges(function: FunctionType) -> list[Edge]:
    code, edges = function.__code__, []
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            edges.append(("closure variable", name, cell.cell_contents))
    defaults = zip(
        code.co_varnames[: code.co_argcount][::-1],
        (function.__defaults__ or ())[::-1],
        strict=False,
    )
    for name, held in (*defaults, *(function.__kwdefaults__ or {}).items()):
        edges.append(("default argument", name, held))
    if not is_library(code.co_filename):
        used = {name: function.__globals__.get(name) for name in _names_in(code)}
        edges += _variables("global variable", used)
    return [*edges, *(("attribute", f".{name}", held) for name, held in vars(function).items())]


def _names_in(code: CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _used_by_hooks(module: nn.Module) -> Iterator[tuple[int, str]]:
    for table in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks"):
        for hook in _attributes(module).get(table, {}).values():
            if type(hook) is FunctionType:
                yield from ((id(held), hook.__name__) for _, _, held in _function_edges(hook))


def own_variables(function: Any) -> list[Edge]:
    """What a step can reach by name. These come first, so that its own names are the ones used."""
    kind = type(function)
    return (
        _edges(function, False)
        if kind in (FunctionType, MethodType)
        else [("object", "step", function)]
    )
