"""Pair a file's layers with a model's across wrappers, and translate their weights' names."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from torchclinic._wrappers import WRAPPER_STEPS

Steps = tuple[str, ...]


def label(steps: Steps) -> str:
    return repr(".".join(steps)) if steps else "the top level"


def is_optional(key: str) -> bool:
    """Whether it is a counter that older files, or models that were not averaged, do without."""
    return key.rpartition(".")[2] in ("num_batches_tracked", "n_averaged")


def split(steps: Steps) -> tuple[Steps, str]:
    """A key as the path to a layer, and the name of a tensor within it."""
    cut = len(steps) - 1
    if len(steps) >= 3 and steps[-3] == "parametrizations":
        cut -= 2
    return steps[:cut], ".".join(steps[cut:])


def core(path: Steps) -> Steps:
    if WRAPPER_STEPS.isdisjoint(path):
        return path
    return tuple(step for step in path if step not in WRAPPER_STEPS)


def by_core(paths: Iterable[Steps]) -> dict[Steps, list[Steps]]:
    """Group paths that are equal but for wrapper steps, each group in an order that wrapping keeps.

    A group has several paths only if a real child is named like a wrapper: `fc` and `module.fc`.
    Where two such paths part, one goes on with a wrapper-like step and the other does not.
    Wrapping adds the same steps to both before that point, so it cannot swap them. Matching names
    one at a time could: wrapped, the first is spelt exactly as the second was.
    """
    groups = defaultdict(list)
    for path in paths:
        groups[core(path)].append(path)
    for group in groups.values():
        if len(group) > 1:
            group.sort(key=wrapper_order)
    return dict(groups)


def wrapper_order(path: Steps) -> list[str]:
    return [step if step in WRAPPER_STEPS else "" for step in path]


def translate(
    found: Mapping[str, Any], wanted: Collection[str]
) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
    """For each wanted name that a layer can supply: (name, value, the found names it came from)."""
    for name in wanted:
        if name in found:
            yield name, found[name], (name,)
        elif (made := _convert(found, name, wanted)) is not None:
            yield name, *made


def _convert(
    found: Mapping[str, Any], name: str, wanted: Collection[str]
) -> tuple[Tensor, tuple[str, ...]] | None:
    def tensors(*names: str) -> list[Tensor]:
        values = [found.get(each) for each in names]
        usable = [v for v in values if isinstance(v, Tensor) and v.layout == torch.strided]
        return usable if len(usable) == len(names) else []

    masked = f"{name}_orig", f"{name}_mask"
    if (pair := tensors(*masked)) and pair[0].shape == pair[1].shape:
        return pair[0] * pair[1].to(pair[0].dtype), masked

    base, _, ending = name.rpartition("_")
    is_masked = f"{base}_orig" in wanted and f"{base}_mask" in wanted
    if is_masked and ending in ("orig", "mask") and (plain := tensors(base)):
        return (plain[0] if ending == "orig" else (plain[0] != 0).to(plain[0].dtype)), (base,)

    newer = re.fullmatch(r"parametrizations\.(\w+)\.original([01])", name)
    for tensor_name in (newer[1],) if newer else (name, base):
        for names in _weight_norm_spellings(tensor_name):
            if (pair := tensors(*names)) and (dims := _normed_dims(*pair)) is not None:
                magnitude, direction = pair
                if tensor_name == name:
                    norm = torch.linalg.vector_norm(direction, dim=dims, keepdim=True)
                    return direction * (magnitude / norm), names
                if newer or ending in ("g", "v"):
                    return pair[int(newer[2]) if newer else "gv".index(ending)], names
    return None


def _weight_norm_spellings(name: str) -> list[tuple[str, str]]:
    newer = f"parametrizations.{name}.original"
    return [(f"{name}_g", f"{name}_v"), (f"{newer}0", f"{newer}1")]


def _normed_dims(magnitude: Tensor, direction: Tensor) -> list[int] | None:
    """The dimensions that weight norm divided over, or None if these two are something else."""
    if magnitude.ndim not in (0, direction.ndim) or not direction.is_floating_point():
        return None
    kept = [dim for dim, size in enumerate(magnitude.shape) if size != 1]
    dims = [dim for dim in range(direction.ndim) if dim not in kept]
    fits = len(kept) <= 1 and all(magnitude.shape[dim] == direction.shape[dim] for dim in kept)
    return dims if fits and dims else None
