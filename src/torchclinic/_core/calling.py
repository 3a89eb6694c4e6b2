"""Call a model or a step, whatever form its inputs take."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from torchclinic._core.compat.dispatch import compiler_is_loaded
from torchclinic._wrappers import unwrapped


def feed(model: nn.Module, example: Any) -> Any:
    """A tuple is positional arguments, and a mapping keyword arguments, if `forward` takes them.

    Otherwise the model gets the example whole, as in `forward(self, batch)`.
    """
    if isinstance(example, Mapping):
        if _binds(model, (), example) or not accepts(model, 1):
            return model(**example)
    elif isinstance(example, tuple):
        # A named tuple of one field fits both ways, and its fields are meant to be read by name.
        is_record = len(example) == 1 and type(example) is not tuple
        if (accepts(model, len(example)) and not is_record) or not accepts(model, 1):
            return model(*example)
    return model(example)


def accepts(function: Any, count: int) -> bool:
    """Whether it can be called with `count` positional arguments, as far as can be told."""
    return callable(function) and _binds(function, range(count), {})


def _binds(function: Any, args: Any, kwargs: Mapping[Any, Any]) -> bool:
    try:
        signature = inspect.signature(
            unwrapped(function).forward if isinstance(function, nn.Module) else function
        )
    except (TypeError, ValueError):
        return True
    try:
        signature.bind(*args, **dict.fromkeys(kwargs))
    except TypeError:
        return False
    return True


def uncompiled() -> AbstractContextManager[None]:
    """A context in which compiled code runs as plain Python, and its compiled forms are kept."""
    if torch.compiler.is_compiling() or not compiler_is_loaded():  # loading it takes seconds
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run a block in eval mode without gradients, then give every submodule its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training
