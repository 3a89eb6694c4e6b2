"""Sort what a model or a step can reach into what a snapshot puts back or only watches."""

import io
import random
import threading
from argparse import Namespace
from collections import UserDict, UserList, deque
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from functools import lru_cache, partial
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchclinic._core import references
from torchclinic._core.references import Edge

MUTABLE = (dict, list, set, deque)
GENERATORS = (torch.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)
_STATEFUL = (nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler, SimpleNamespace, Namespace)
_CONTAINERS = (*MUTABLE, tuple, frozenset, UserDict, UserList)
_CODE = (FunctionType, partial, MethodType, ModuleType, type)
# These keep tensors whose memory they free and refill themselves, or trace the whole program.
_SEALED = ("torch.distributed", "torch._", "torch.fx", "IPython", "ipykernel", "logging")


class Scope(Enum):
    OWNED = auto()  # in a model, an optimizer, a scheduler, or an object of the reader's own class
    LOOSE = auto()  # in one of the reader's variables
    FOREIGN = auto()  # in a library's object, which may not survive being turned back


class Route(NamedTuple):
    """How an object was reached."""

    scope: Scope
    edge: Edge
    before: "Route | None" = None

    @property
    def name(self) -> str:
        steps: list[str] = []
        route: Route | None = self
        while route is not None:
            steps.append(route.edge.step)
            route = route.before if route.edge.way == "part" else None
        return "".join(reversed(steps))


@lru_cache(maxsize=1024)
def is_stateful(kind: type) -> bool:
    """Whether an object of this class is put back whole."""
    if issubclass(kind, _STATEFUL):
        return True
    if issubclass(kind, (Tensor, Iterator, threading.Thread, io.IOBase, *_CODE)):
        return False
    # An EMA from a library has a state dict. So has a data loader, which cannot be turned back.
    saves_itself = hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")
    return (saves_itself and not issubclass(kind, Iterable)) or references.is_readers_class(kind)


def reachable(named: dict[str, Any], *, through_code: bool) -> Iterator[tuple[Route, Any]]:
    """Each object once. Functions and libraries' objects are entered only `through_code`."""

    def follow(route: Route, owner: Any, edge: Edge) -> Route | None:
        kind: Any = type(owner)
        if kind is FunctionType:
            scope = Scope.LOOSE if references.readers_globals(owner) else Scope.FOREIGN
        elif issubclass(kind, _CODE) or edge.way == "class":
            scope = Scope.LOOSE
        elif is_stateful(kind):
            scope = Scope.OWNED
        elif issubclass(kind, (*_CONTAINERS, Tensor)):
            scope = route.scope
        elif str(kind.__module__).startswith(_SEALED):
            return None
        else:
            scope = Scope.FOREIGN
        return Route(scope, edge, route) if through_code or scope is Scope.OWNED else None

    scope = Scope.LOOSE if through_code else Scope.OWNED
    roots = [(Route(scope, Edge("argument", name, held)), held) for name, held in named.items()]
    return ((route, held) for route, held, is_first in references.walk(roots, follow) if is_first)
