"""Print the package's public names, arguments and commands, for `tests/released/` to hold it to.

python scripts/list_public_names.py > tests/released/public_names.json
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import pkgutil
from collections.abc import Iterator
from typing import Any

import torchclinic as tc
from torchclinic import cli
from torchclinic.course import figures, standins


def arguments(function: Any) -> list[str]:
    """Each as Python would print it, less its type. Keyword-only ones follow a star."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return []
    bare = [each.replace(annotation=each.empty) for each in parameters]
    return [f"*{each}" if each.kind is each.KEYWORD_ONLY else str(each) for each in bare]


def members(path: str, value: Any) -> Iterator[tuple[str, list[str]]]:
    # Results are made by the tools, so their constructors are not public.
    is_built_by_readers = not inspect.isclass(value) or value.__name__ in BUILT_BY_READERS
    yield path, arguments(value) if callable(value) and is_built_by_readers else []
    if inspect.isclass(value):
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        yield from ((f"{path}.{field.name}", []) for field in fields)
        for name, member in vars(value).items():
            if not name.startswith("_"):
                is_method = inspect.isroutine(member)
                yield f"{path}.{name}", arguments(getattr(value, name)) if is_method else []


BUILT_BY_READERS = {"Ensemble", "Finding", "History", "Images", "Plan", "Report", "Split"}
BUILT_BY_READERS |= {"EnsembleClassifier", "EnsembleRegressor"}


def names() -> Iterator[tuple[str, list[str]]]:
    topics = [value for name in tc.__all__ if inspect.ismodule(value := getattr(tc, name))]
    for module in (tc, *topics, figures):
        for name in (*module.__all__, *getattr(module, "ON_FIRST_USE", ())):
            yield from members(f"{module.__name__}.{name}", getattr(module, name))
    chapters = [m.name for m in pkgutil.iter_modules(figures.__path__) if m.name[2:].isdigit()]
    for module in (
        standins,
        *(importlib.import_module(f".{c}", figures.__name__) for c in chapters),
    ):
        for name, value in vars(module).items():
            if getattr(value, "__module__", None) == module.__name__ and name[0] != "_":
                yield from members(f"{module.__name__}.{name}", value)


def commands(parser: argparse.ArgumentParser) -> Iterator[tuple[str, list[str]]]:
    positional = []
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for command in action.choices.values():
                yield from commands(command)
        elif not action.option_strings:
            positional.append(f"{action.metavar}{action.nargs or ''}")
        yield from ((f"{parser.prog} {flag}", []) for flag in action.option_strings)
    yield parser.prog, positional


def public_names() -> dict[str, list[str]]:
    return dict(sorted([*names(), *commands(cli._parser())]))


if __name__ == "__main__":
    lines = (f" {json.dumps(name)}: {json.dumps(own)}" for name, own in public_names().items())
    print("{", ",\n".join(lines), "}", sep="\n")
