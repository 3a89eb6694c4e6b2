"""Give each tensor the best of the reader's names that lead to it."""

import re
import sys
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchclinic._core import references
from torchclinic._core.compat.modules import hook_tables
from torchclinic._core.containers import ATOMS, Attribute
from torchclinic._core.references import Edge
from torchclinic._core.snapshot import Snapshot
from torchclinic._core.tensors import has_values, untransformed

_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
# The entries of a larger container go by its name, which keeps the work in step with their number.
_MOST_NAMED_ENTRIES = 256
_LBFGS_HISTORY = ("['old_dirs']", "['old_stps']", "['ro']", "['al']")
_SPELT_KEYS = ATOMS | {Attribute}


@dataclass(eq=False)
class Place:
    """A name for an object, such as `history['loss']`, and what kind of name it starts with."""

    name: str = ""
    kind: str = ""
    outer: "Place | None" = None
    bound: str = ""  # why it will stop growing, if something here or further out has a limit
    is_full: bool = False  # whether that limit has been reached
    children: dict[tuple[str, Any], "Place"] = field(default_factory=dict)

    @property
    def pattern(self) -> str:
        """The same for `seen['a']` and `seen['b']`, and for `model.0.cache` and `model.1.cache`."""
        return re.sub(r"\[.*?\]|\.\d+", "[]", self.name)

    def child(self, edge: Edge, key: Any) -> "Place":
        if (edge.way, key) not in self.children:
            is_part = edge.way == "part"
            name = self.name[:200] * is_part + edge.step
            bound = "LBFGS stops at its `history_size`" if name.endswith(_LBFGS_HISTORY) else ""
            self.children[edge.way, key] = Place(
                name, self.kind if is_part else edge.way, self, bound or self.bound, self.is_full
            )
        return self.children[edge.way, key]

    def outwards(self) -> list["Place"]:
        """This place, and each that it lies in."""
        found = [self]
        while found[-1].outer is not None:
            found.append(found[-1].outer)
        return found


@dataclass
class Survey:
    """What one walk found. It holds all of that, so it must be dropped before the next step."""

    tensors: dict[Place, list[Tensor]] = field(default_factory=dict)
    objects: dict[Place, list[Any]] = field(default_factory=dict)  # those that have the name itself
    hook_tables: list[dict[int, Any]] = field(default_factory=list)


_OURS = (Snapshot, Place, Survey)  # these hold tensors too, but are not the reader's


def survey(roots: Iterable[Edge], tree: Place) -> Survey:
    """Every tensor that the roots lead to, under the shortest name for it.

    The first survey of a `tree` adds the names. In later ones, whatever is new goes by the name of
    the container that gained it.
    """
    is_first_survey, found = not tree.children, Survey()

    def follow(context: tuple[Place, bool], owner: Any, edge: Edge) -> tuple[Place, bool] | None:
        place, is_named = context
        if issubclass(type(edge.held), _OURS):
            return None
        if edge.key is ...:
            return context
        if not is_named or (
            size_of(owner) > _MOST_NAMED_ENTRIES and type(edge.key) is not Attribute
        ):
            return None if _is_plain_record(edge.held) else (place, False)
        key = _identity(owner, edge)
        is_known = is_first_survey or (edge.way, key) in place.children
        return (place.child(edge, key), True) if is_known else (place, False)

    starts = [((tree.child(edge, edge.key), True), edge.held) for edge in roots]
    for (place, is_named), value, is_first in references.walk(starts, follow):
        kind = type(value)  # `isinstance` would run a proxy's own code
        if issubclass(kind, Tensor) and has_values(value):
            found.tensors.setdefault(place, []).append(untransformed(value))
        if is_named:
            found.objects.setdefault(place, []).append(value)
        if is_first and issubclass(kind, nn.Module | Tensor):
            found.hook_tables += filter(None, hook_tables(value).values())
        if is_first_survey and is_named and issubclass(kind, deque) and value.maxlen is not None:
            place.bound = f"stops at {value.maxlen:,} entries"
            place.is_full = size_of(value) == value.maxlen
    return found


def _is_plain_record(value: Any) -> bool:
    """Only numbers and text, as in most of a data set. Telling so is quicker than walking it."""
    if type(value) is dict:
        return ATOMS.issuperset(map(type, (*value, *value.values())))
    return type(value) in (list, tuple) and ATOMS.issuperset(map(type, value))


def size_of(value: Any) -> int:
    """How many entries a container has, without running its own code. 0 for anything else."""
    kind = type(value)
    if kind in _CONTAINERS:
        return len(value)
    if not issubclass(kind, _CONTAINERS):
        return 0
    return next(base for base in _CONTAINERS if issubclass(kind, base)).__len__(value)


def _identity(owner: Any, edge: Edge) -> Any:
    """What a child is known by from one survey to the next. In a queue, positions shift."""
    if type(edge.key) is int and not issubclass(type(owner), dict):
        return id(edge.held)
    return edge.step if type(edge.key) in _SPELT_KEYS else id(edge.key)


def near_roots(step: Any, given: dict[str, Any]) -> list[Edge]:
    """Where to look. The step's own names come first, so that they are the ones used."""
    own = [Edge("object", "step", step)]
    if type(step) is MethodType:
        own = references.edges(step)
    elif type(step) is FunctionType:  # it may be the reader's, and yet be installed
        own = references.edges(step) + references.variables(step.__globals__)
    return [*own, *(Edge("argument", name, value) for name, value in given.items())]


def far_roots(lodging: "Lodging | None" = None) -> list[Edge]:
    """All of the reader's modules, which may hold far more than the step can reach."""
    found = references.variables(vars(sys.modules["__main__"]))
    found += (each for each in _modules() if references.readers_globals(each.held) is not None)
    if lodging is not None:
        own = (
            each for each in references.edges(lodging.owner, wide=True) if each.key == lodging.key
        )
        found += (Edge("library variable", lodging.name, each.held) for each in own)
    return found


def _modules() -> list[Edge]:
    return [Edge("module", name, module) for name, module in list(sys.modules.items())]


class Lodging(NamedTuple):
    """A variable of a library's module or class. It may be rebound, so it is read anew."""

    name: str
    owner: Any
    key: str


def lodging_of(is_wanted: Callable[[Tensor], bool]) -> Lodging | None:
    """The nearest library variable that leads to such a tensor, if there is one.

    Libraries hold millions of objects, so this walk names nothing else and stops when it can.
    """

    def follow(last: tuple[Any, Any], owner: Any, edge: Edge) -> tuple[Any, Any] | None:
        if issubclass(type(edge.held), _OURS):
            return None
        return (owner, edge.key) if issubclass(type(owner), ModuleType | type) else last

    starts = [((None, None), edge.held) for edge in _modules()]
    for (owner, key), value, _ in references.walk(starts, follow, wide=True):
        is_tensor = issubclass(type(value), Tensor) and has_values(value)
        if is_tensor and owner is not None and is_wanted(untransformed(value)):
            return Lodging(f"{owner.__name__}.{key}", owner, key)
    return None
