"""What travels with a trainable to Ray's workers: variables, modules and paths."""

from abc import ABC
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from torchclinic._core import containers, references
from torchclinic._core.compat.ray import is_parameter_store, pickled_globals, stored_parameters
from torchclinic._core.source_lines import is_library
from torchclinic.tuning.source_code import read_source

_CODE = (FunctionType, MethodType, ModuleType, partial, type)
# What these libraries' objects hold is their own business, and is not a path to the reader's data.
_OPAQUE = ("logging", "numpy", "pandas", "pathlib", "ray", "torch")
# Among more words than this, as in a vocabulary, one is bound to be the name of a folder.
_MOST_WORDS = 100


@dataclass
class Captured:
    """`variables` are pickled with the trainable. `texts` and `modules` are what it names.

    `unread` are the functions whose source could not be found.
    """

    variables: dict[str, Any] = field(default_factory=dict)
    texts: list[tuple[str, str | PurePath]] = field(default_factory=list)
    modules: set[str] = field(default_factory=set)
    unread: list[str] = field(default_factory=list)
    _seen: dict[tuple[int, bool], Any] = field(default_factory=dict)

    def add(self, name: str, value: Any, *, weigh: bool = True) -> None:
        """Without `weigh`, it is not pickled with the trainable, or is counted already."""
        if (id(value), weigh) in self._seen:
            return
        self._seen[id(value), weigh] = value
        parts: dict[str, Any] = {}
        if is_parameter_store(value):
            parts, weigh = stored_parameters(value), False
        elif isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, partial):
            parts = {f"argument {n} of partial": item for n, item in enumerate(value.args, 1)}
            parts |= {name: value.func, **value.keywords}
        elif isinstance(value, MethodType):
            parts = {name: value.__func__, "self": value.__self__}
        elif isinstance(value, FunctionType | type):
            if (sent := pickled_globals(value)) is None:  # the worker imports it
                self.modules.add(value.__module__)
                weigh = False
            if isinstance(value, FunctionType):
                parts = self._function_parts(value, sent)
            elif sent is not None or references.is_readers_class(value):
                parts = _class_parts(value)
        else:
            self._data(name, value, weigh)
        for key, part in parts.items():
            self.add(key, part, weigh=weigh)

    def _function_parts(
        self, function: FunctionType, sent: dict[str, Any] | None
    ) -> dict[str, Any]:
        used = sent or {}
        if is_library(function.__code__.co_filename):
            if sent is None:
                return {}
        elif source := read_source(function):
            self.modules.update(source.imports)
            self.texts += [(f"`{function.__name__}`", text) for text in source.texts]
            if sent is None:
                namespace = function.__globals__
                used = {name: namespace[name] for name in source.names if name in namespace}
        elif not function.__name__.startswith("__"):  # as dataclasses and named tuples make them
            self.unread.append(function.__name__)
        return {**used, **{str(key): held for _, key, held in references.edges(function)}}

    def _data(self, name: str, value: Any, weigh: bool) -> None:
        if weigh:
            unique = name
            while unique in self.variables:
                unique += " (another)"
            self.variables[unique] = value
        texts = [value] if isinstance(value, str | PurePath) else []
        code = {}
        for held in containers.walk(value, _may_hold_paths):
            for each in held.modules() if isinstance(held, nn.Module) else [held]:
                found = each if isinstance(each, _CODE) else type(each)
                code[id(found)] = found
            if _may_hold_paths(held):
                texts += [p for _, p in containers.parts(held) if isinstance(p, str | PurePath)]
        if len(texts) > _MOST_WORDS:
            texts = [text for text in texts if not is_plain_word(text)]
        self.texts += [(f"`{name}`", text) for text in texts]
        for found in code.values():
            self.add(name, found, weigh=False)


def _class_parts(kind: type) -> dict[str, Any]:
    parts = {base.__name__: base for base in kind.__bases__}
    for name, held in vars(kind).items():
        if isinstance(held, classmethod | staticmethod):
            held = held.__func__
        elif isinstance(held, property):
            held = held.fget
        is_pythons_own = name.startswith("__") or name in vars(ABC)
        if isinstance(held, FunctionType) or not is_pythons_own:
            parts[name] = held
    return parts


def _may_hold_paths(value: Any) -> bool:
    if isinstance(value, (set, *_CODE)):  # `with_parameters` keeps its arguments' names in a set
        return False
    home = str(type(value).__module__)
    return home == "ray.tune.search.sample" or home.partition(".")[0] not in _OPAQUE


def is_plain_word(text: str | PurePath) -> bool:
    return isinstance(text, str) and text.isidentifier()


def pickled_size(value: Any) -> int:
    """Raises whatever pickling does."""
    from ray import cloudpickle

    class Scale:
        n_bytes = 0

        def write(self, data: Any) -> None:
            self.n_bytes += memoryview(data).nbytes

    cloudpickle.CloudPickler(scale := Scale(), protocol=5).dump(value)
    return scale.n_bytes
