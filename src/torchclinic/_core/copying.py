"""The one way to copy a module."""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn

from torchclinic._core.compat.modules import hook_tables
from torchclinic._core.containers import walk
from torchclinic._core.references import edges
from torchclinic._text import listed
from torchclinic.report import ClinicError

_TABLES = (dict, OrderedDict, set)


def held_by(model: nn.Module) -> Iterator[Any]:
    """Everything in the attributes of the model's layers: tensors, hooks, settings and the rest."""
    return walk([v for layer in model.modules() for v in vars(layer).values() if not _is_empty(v)])


def _is_empty(value: Any) -> bool:
    """Most of a module's attributes are empty tables of hooks, which are slow to walk and copy."""
    return type(value) in _TABLES and not value


def copy_module(
    model: nn.Module, twins: Mapping[int, Any] | None = None, *, readers_hooks: bool = True
) -> nn.Module:
    """A deep copy that shares nothing with the model. Tied weights stay tied.

    `twins` says, by the `id` of a tensor, what to put in its place. With `readers_hooks=False`,
    only torch's own hooks come along, which compute weights.
    """
    memo = dict(twins or {})
    functions = []
    for held in held_by(model):
        if type(held) is FunctionType:
            functions.append(held)
        elif isinstance(held, Tensor) and not held.is_leaf and id(held) not in memo:
            memo[id(held)] = held.detach().clone()  # such as a pruned weight: `deepcopy` refuses it
    # `deepcopy` shares functions, so `lambda x: self.head(x)` would still use the original.
    bound, leading = _bound_to(model, functions) if functions else ([], set())
    memo.update((id(function), _blank_twin(function, leading)) for function in bound)
    for layer in model.modules():
        memo.update((id(v), type(v)()) for v in vars(layer).values() if _is_empty(v))
        for table in () if readers_hooks else hook_tables(layer).values():
            torchs = {k: h for k, h in table.items() if type(h).__module__.startswith("torch.")}
            memo[id(table)] = OrderedDict(torchs)
    try:
        result = copy.deepcopy(model, memo)
        for function in bound:
            _fill(memo[id(function)], function, leading, memo)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise ClinicError(
            f"The model cannot be copied ({listed([error])}). Take that attribute off it first, or "
            "pass the model from before it was wrapped or sharded."
        ) from error
    return result


def _bound_to(
    model: nn.Module, functions: list[FunctionType]
) -> tuple[list[FunctionType], set[int]]:
    """The functions that lead to a part of the model, and the `id` of everything on the way."""
    captured: list[tuple[FunctionType, Any, list[Any]]] = []
    for function in functions:  # it grows as they turn out to hold others
        for edge in edges(function):
            within = list(walk(edge.held, lambda held: isinstance(held, dict | list | tuple)))
            captured.append((function, edge.held, within))
            functions += [f for f in within if type(f) is FunctionType and f not in functions]
    leading = {id(part) for part in (*model.modules(), *model.parameters(), *model.buffers())}
    count = 0
    while count < (count := len(leading)):
        for function, value, within in captured:
            if not leading.isdisjoint(map(id, within)):
                leading |= {id(function), id(value)}
    return [function for function in functions if id(function) in leading], leading


def _blank_twin(function: FunctionType, leading: set[int]) -> FunctionType:
    def twin_of(cell: CellType) -> CellType:
        return CellType() if cell != CellType() and id(cell.cell_contents) in leading else cell

    closure = tuple(map(twin_of, function.__closure__ or ()))
    return FunctionType(function.__code__, function.__globals__, function.__name__, None, closure)


def _fill(twin: FunctionType, function: FunctionType, leading: set[int], memo: Any) -> None:
    def carried(value: Any) -> Any:
        return copy.deepcopy(value, memo) if id(value) in leading else value

    for new, old in zip(twin.__closure__ or (), function.__closure__ or (), strict=True):
        if new is not old:
            new.cell_contents = carried(old.cell_contents)
    twin.__defaults__ = tuple(map(carried, function.__defaults__ or ()))
    twin.__kwdefaults__ = {k: carried(v) for k, v in (function.__kwdefaults__ or {}).items()}
    vars(twin).update({name: carried(value) for name, value in vars(function).items()})
