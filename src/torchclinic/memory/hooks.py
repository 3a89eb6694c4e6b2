"""Watch the reader's hooks, or hold them back, for the length of a block."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchclinic._core.compat.autograd import node_number
from torchclinic._core.compat.modules import hook_tables
from torchclinic._core.interrupts import uninterrupted
from torchclinic.memory.holders import Place, Survey, size_of


@contextmanager
def intercepted(tables: Iterable[dict[int, Any]], call: Callable[..., Any]) -> Iterator[None]:
    """`call(hook, *arguments)` runs in place of each hook in the tables, other than torch's own."""
    swaps = [
        (table, key, hook, partial(call, hook))
        for table in tables
        for key, hook in table.items()
        if _is_readers(hook)
    ]
    try:
        for table, key, _, substitute in swaps:
            table[key] = substitute
        yield
    finally:
        with uninterrupted():
            for table, key, hook, substitute in swaps:
                if table.get(key) is substitute:  # it may have been removed meanwhile
                    table[key] = hook


def _is_readers(hook: Any) -> bool:
    return not str(getattr(hook, "__module__", "")).startswith(("torch.", "torchclinic."))


def name_of(hook: Any) -> str:
    function = hook.func if isinstance(hook, partial) else hook
    return str(getattr(function, "__name__", type(function).__name__))


class _NewTensorHooks(TorchFunctionMode):
    def __init__(self, call: Callable[..., Any]) -> None:
        super().__init__()
        self.call = call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.register_hook and not args[0].is_leaf and _is_readers(args[1]):
            args = args[0], partial(self.call, args[1])
        return func(*args, **(kwargs or {}))


@contextmanager
def on_activations(model: nn.Module, call: Callable[..., Any]) -> Iterator[None]:
    """`intercepted`, for the backward hooks that a `forward` in the block puts into its graph."""
    with intercepted(tables_of(model, "backward"), call), _NewTensorHooks(call):
        yield


def tables_of(model: nn.Module, direction: str) -> list[dict[int, Any]]:
    """The layers' tables of "forward" or "backward" hooks, those that run before included."""
    tables = (item for layer in model.modules() for item in hook_tables(layer).items())
    return [table for name, table in tables if table and direction in name]


def skip(_hook: Any, *_: Any) -> None:
    """For `intercepted`, to hold the hooks back."""


def feeding(run: Callable[[], object], survey: Survey, places: list[Place]) -> dict[Place, str]:
    """Run one more step, and name the hook, if any, during which each of these places grows."""
    found: dict[Place, str] = {}

    def marks() -> list[list[int]]:
        return [list(map(_mark, survey.objects.get(place, ()))) for place in places]

    def call(hook: Any, *arguments: Any) -> Any:
        before, result = marks(), hook(*arguments)
        for place, then, now in zip(places, before, marks(), strict=True):
            if then != now:
                found.setdefault(place, name_of(hook))
        return result

    if survey.hook_tables:
        with intercepted(survey.hook_tables, call):
            run()
    return found


def _mark(value: Any) -> int:
    is_attached = issubclass(type(value), Tensor) and value.grad_fn is not None
    return node_number(value.grad_fn) if is_attached else size_of(value)
