"""What travels with a trainable to Ray's workers: variables, modules and paths."""

import dis
import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torchclinic._origins import is_library


@dataclass
class Cargo:
    """`variables` are pickled with the trainable. `texts` and `modules` are what its code names."""

    variables: dict[str, Any] = field(default_factory=dict)
    texts: list[tuple[str, Any]] = field(default_factory=list)
    modules: set[str] = field(default_factory=set)
    _seen: set[int] = field(default_factory=set)

    def add(self, name: str, value: Any, *, travels: bool = True) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if _is_parameter_store(value):
            for key, item in _small_parameters(value).items():
                self.add(key.rpartition(">_")[2], item, travels=False)
        elif isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, partial):
            self.add(name, value.func, travels=travels)
            arguments = {f"argument {n} of partial": item for n, item in enumerate(value.args, 1)}
            for key, item in {**arguments, **value.keywords}.items():
                self.add(key, item, travels=travels)
        elif isinstance(value, MethodType):
            self.add(name, value.__func__, travels=travels)
            self.add("self", value.__self__, travels=travels)
        elif isinstance(value, FunctionType | type):
            self._code(value, travels)
        else:
            self.texts += _texts(f"`{name}`", value)
            if travels:
                self.variables[name if name not in self.variables else f"{name} (another)"] = value
                self.add(name, type(value))

    def _code(self, value: Any, travels: bool) -> None:
        # What can be imported is pickled as its name, and takes no variables along.
        if value.__module__ not in (None, "__main__") and "<" not in value.__qualname__:
            self.modules.add(value.__module__)
            travels = False
            home = getattr(sys.modules.get(value.__module__), "__file__", None)
            if home is None or is_library(home):
                return
        if isinstance(value, type):
            parts = {k: v for k, v in vars(value).items() if not k.startswith(("__", "_abc"))}
            parts |= {k: v for k, v in vars(value).items() if isinstance(v, FunctionType)}
            parts |= {base.__name__: base for base in value.__bases__}
        else:
            parts = self._variables_of(value)
        for name, part in parts.items():
            self.add(name, part, travels=travels)

    def _variables_of(self, function: FunctionType) -> dict[str, Any]:
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        found = {p.name: p.default for p in parameters if p.default is not p.empty}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # not yet assigned
                found[name] = cell.cell_contents
        for steps in _instructions(function.__code__):
            for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
                if step.opname == "LOAD_GLOBAL" and step.argval in function.__globals__:
                    found[step.argval] = function.__globals__[step.argval]
                elif step.opname == "IMPORT_NAME" and step.argval:
                    self.modules.add(step.argval)
                elif step.opname == "LOAD_CONST" and _may_start_a_path(before, after):
                    is_named = before.opname in ("LOAD_GLOBAL", "LOAD_DEREF")
                    if is_named and isinstance(found.get(before.argval), str | PurePath):
                        continue  # it is joined to that
                    self.texts += _texts(f"`{function.__name__}`", step.argval)
        return found


def _instructions(code: CodeType) -> Iterator[list[dis.Instruction]]:
    yield [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _may_start_a_path(before: dis.Instruction, after: dis.Instruction) -> bool:
    """Not `config["data"]`, `folder / "model.pt"` or `Path(folder, "model.pt")`."""
    is_right_operand = after.opname in ("BINARY_SUBSCR", "BINARY_OP", "COMPARE_OP")
    is_keyword = after.opname == "KW_NAMES"
    return is_keyword or not (is_right_operand or before.opname.startswith("LOAD_FAST"))


def _texts(where: str, value: Any, depth: int = 3) -> list[tuple[str, Any]]:
    if isinstance(value, str | PurePath):
        return [(where, value)]
    items = getattr(value, "categories", value) if "ray" in type(value).__module__ else value
    if not isinstance(items, Mapping | list | tuple) and not _is_library_object(items):
        items = getattr(items, "__dict__", ())
    if not depth or not isinstance(items, Mapping | list | tuple):
        return []
    first = list(items.values() if isinstance(items, Mapping) else items)[:100]
    return [text for item in first for text in _texts(where, item, depth - 1)]


def _is_library_object(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] in ("ray", "torch", "numpy", "pandas")


def _is_parameter_store(value: Any) -> bool:
    """`tune.with_parameters` keeps its arguments in one, which sends them by the object store."""
    return type(value).__name__ == "_ParameterRegistry"


def _small_parameters(store: Any) -> dict[str, Any]:
    """Once Ray is running they are in its object store, and only small ones are worth fetching."""
    import ray
    from ray.experimental import get_local_object_locations

    found = dict(store.to_flush)
    if ray.is_initialized():
        places = get_local_object_locations(list(store.references.values()))
        for key, reference in store.references.items():
            if 0 < (places.get(reference, {}).get("object_size") or 0) < 2**16:
                found[key] = ray.get(reference)
    return found


def pickled_size(value: Any) -> int:
    """Raises whatever pickling does."""
    from ray import cloudpickle

    class Scale:
        n_bytes = 0

        def write(self, data: Any) -> None:
            self.n_bytes += memoryview(data).nbytes

    cloudpickle.CloudPickler(scale := Scale(), protocol=5).dump(value)
    return scale.n_bytes


def is_relative_path(text: str | PurePath) -> bool:
    name = os.fspath(text)
    try:
        return bool(name.strip("./\\")) and not os.path.isabs(name) and Path(name).exists()
    except (OSError, ValueError):
        return False
