"""Find the tensors, optimizers and schedulers in whatever a checkpoint holds."""

from argparse import Namespace
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from torchclinic._text import listed
from torchclinic.checkpoints import layout
from torchclinic.checkpoints.reading import MAX_KEYS, PathLike, read, too_many_keys
from torchclinic.report import ClinicError

Steps = tuple[str, ...]

MAX_DEPTH = 64
_CONTAINERS = (dict, list, tuple, set, Namespace, SimpleNamespace)


@dataclass(frozen=True, eq=False)
class Leaf:
    """A value, and the way to it. Dictionaries and dots in keys both count as steps.

    The first `depth` steps lead to the dictionary that holds it.
    """

    steps: Steps
    depth: int
    value: Any

    @property
    def name(self) -> str:
        return ".".join(self.steps)

    @property
    def is_named_like_a_weight(self) -> bool:
        return self.steps[-1].startswith(("weight", "bias")) or len(self.steps) > self.depth + 1


@dataclass
class Contents:
    path: PathLike
    format: str
    root: Any
    leaves: list[Leaf] = field(default_factory=list)
    optimizers: dict[str, dict[str, Any]] = field(default_factory=dict)
    schedulers: dict[str, dict[str, Any]] = field(default_factory=dict)
    versions: dict[Steps, int] = field(default_factory=dict)
    # Top-level entries with no weights in them, such as the epoch.
    beside: dict[Any, Any] = field(default_factory=dict)
    is_ours: bool = False

    def under(self, key: str | None) -> tuple[Steps, list[Leaf]]:
        """The steps of `key`, and the leaves below it. In our own files, the model by default."""
        if key is None:
            key = "model" if self.is_ours else ""
        prefix = tuple(str(key).removesuffix(".").split(".")) if key != "" else ()
        size = len(prefix)
        found = [leaf for leaf in self.leaves if leaf.steps[:-1][:size] == prefix]
        if not self.leaves:
            raise ClinicError(
                f"{self.path} holds no named torch tensors (NumPy arrays do not count). Save a "
                "model's weights with `torch.save(model.state_dict(), path)`."
            )
        if not found:
            entries = dict.fromkeys(label(leaf.steps[: leaf.depth]) for leaf in self.leaves)
            raise ClinicError(
                f"{self.path} has no tensors under the key {key!r}. It has them in: "
                f"{listed(entries)}."
            )
        return prefix, found


def label(steps: Steps) -> str:
    return repr(".".join(steps)) if steps else "the top level"


def open_checkpoint(path: PathLike) -> Contents:
    stored = read(path)
    contents = Contents(path, stored.format, stored.contents)
    walk = _Walk(contents)
    walk.visit(stored.contents, ())
    contents.is_ours = layout.is_ours(stored.contents, path)
    if isinstance(stored.contents, dict):
        # Beside a nested state dict, a tensor at the top is a loss or the like.
        nested = [leaf for leaf in contents.leaves if leaf.depth and leaf.is_named_like_a_weight]
        holders = {leaf.steps[0] for leaf in nested or contents.leaves}
        holders |= {name.partition(".")[0] for name in (*contents.optimizers, *contents.schedulers)}
        contents.beside = {
            key: value
            for key, value in stored.contents.items()
            if isinstance(key, str) and key.partition(".")[0] not in holders
        }
    return contents


class _Walk:
    def __init__(self, contents: Contents) -> None:
        self.contents, self.keys = contents, 0
        self.ancestors: set[int] = set()
        self.barren: set[int] = set()  # so that a container which appears often is walked once

    def visit(self, container: Any, steps: Steps, collect: bool = True) -> bool:
        """Walk `container`, and say whether anything of interest was in it."""
        if not isinstance(container, _CONTAINERS) or id(container) in self.barren:
            return False
        self._check(container, steps)
        self.ancestors.add(id(container))
        fruitful = False
        not_weights: set[Any] = set()
        if isinstance(container, dict) and collect:
            if isinstance(container.get("param_groups"), list) and "state" in container:
                self.contents.optimizers[".".join(steps)] = container
                fruitful, not_weights = True, {"state", "param_groups"}
            elif container.keys() & {"_last_lr", "base_lrs", "_schedulers"}:
                self.contents.schedulers[".".join(steps)] = container
                fruitful, not_weights = True, set(container) if steps else set()
            self._note_versions(container, steps)

        for key, value in self._items(container):
            self.keys += 1
            if self.keys > MAX_KEYS * 8:  # an optimizer's state adds several for each parameter
                raise too_many_keys(self.contents.path)
            own = (*steps, *str(key).split("."))
            # Modules may put values that are not tensors in a state dict, under these names.
            is_leaf = (
                isinstance(value, Tensor) or own[-1] == "_extra_state" or "_packed_params" in own
            )
            wanted = collect and key not in not_weights
            if is_leaf and wanted and isinstance(container, dict):
                self._check(None, own)
                self.contents.leaves.append(Leaf(own, len(steps), value))
                fruitful = True
            fruitful |= self.visit(value, own, wanted and not is_leaf)
        self.ancestors.remove(id(container))
        if not fruitful and collect:
            self.barren.add(id(container))
        return fruitful

    def _items(self, container: Any) -> Iterable[tuple[str | int, Any]]:
        if isinstance(container, list | tuple | set):
            self.keys += len(container) // 16  # long lists of numbers are real, and cheap to skip
            return [(i, v) for i, v in enumerate(container) if isinstance(v, _CONTAINERS)]
        mapping = container if isinstance(container, dict) else vars(container)
        if len(mapping) > MAX_KEYS or len(self.contents.leaves) > MAX_KEYS:
            raise too_many_keys(self.contents.path)
        return [(k if isinstance(k, str | int) else "?", v) for k, v in mapping.items()]

    def _check(self, container: Any, steps: Steps) -> None:
        path = self.contents.path
        if id(container) in self.ancestors:
            raise ClinicError(
                f"In {path}, {listed([label(steps)])} contains itself, so it is no state dict. "
                "Save the weights in a file of their own."
            )
        if len(steps) > MAX_DEPTH:
            raise ClinicError(
                f"{path} nests its contents more than {MAX_DEPTH} levels deep, far more than any "
                "real model. Save the weights in a file of their own."
            )

    def _note_versions(self, container: dict[Any, Any], steps: Steps) -> None:
        metadata = getattr(container, "_metadata", None)
        for path, entry in metadata.items() if isinstance(metadata, dict) else ():
            self.keys += 1
            version = entry.get("version") if isinstance(entry, dict) else None
            if isinstance(path, str) and type(version) is int:
                self.contents.versions[(*steps, *path.split(".")) if path else steps] = version
