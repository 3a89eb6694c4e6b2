"""Call a model or a step, whatever form its inputs and outputs take."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from torchclinic.report import ClinicError


def feed(model: nn.Module, example: Any) -> Any:
    """A tuple is positional arguments, and a dictionary keyword arguments."""
    if isinstance(example, Mapping):
        return model(**example)
    return model(*example) if isinstance(example, tuple) else model(example)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in(vars(value))


def accepts(function: Any, count: int) -> bool:
    """Whether it can be called with `count` positional arguments, as far as can be told."""
    if not callable(function):
        return False
    try:
        signature = inspect.signature(
            function.forward if isinstance(function, nn.Module) else function
        )
    except (TypeError, ValueError):
        return True
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True


def check_step(step: Any) -> None:
    if not accepts(step, 0) or inspect.isgeneratorfunction(step):
        raise ClinicError(
            "`step` must be a plain function of no arguments that does one whole update. Pass it "
            "without calling it, and wrap one that takes arguments: `lambda: train_step(x, y)`."
        )


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise ClinicError(f"{name} is {value!r}. Give a whole number, {least} or more.")
