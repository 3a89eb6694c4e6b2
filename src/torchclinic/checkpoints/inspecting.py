"""Describe a checkpoint, or the difference between two, with no model at hand."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor

from torchclinic._tensors import memory_of, same_values
from torchclinic._text import counted, format_bytes, listed
from torchclinic._wrappers import WRAPPER_STEPS
from torchclinic.checkpoints.cleaning import clean, weight_entries
from torchclinic.checkpoints.contents import Contents, Leaf, Steps, label, open_checkpoint
from torchclinic.checkpoints.reading import PathLike
from torchclinic.report import Finding, Report


class Inspection(Report):
    """A report on a file. `entries` maps each set of weights to its keys' shapes and dtypes."""

    def __init__(self, contents: Contents) -> None:
        self.format = contents.format
        found = weight_entries(contents.under(None)[1])
        self.entries = {
            ".".join(place): {
                ".".join(leaf.steps[len(place) :]): {
                    "shape": list(leaf.value.shape),
                    "dtype": str(leaf.value.dtype).removeprefix("torch."),
                }
                for leaf in leaves
                if isinstance(leaf.value, Tensor)
            }
            for place, leaves in found.items()
        }
        findings = [f for place, leaves in found.items() for f in _describe(place, leaves)]
        super().__init__(
            [*findings, *_describe_rest(contents)], title=f"Checkpoint ({self.format})"
        )

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "format": self.format, "entries": self.entries}


def inspect(path: PathLike) -> Inspection:
    """Say what a checkpoint holds. The tensors of zip and safetensors files are not read."""
    return Inspection(open_checkpoint(path))


def _describe(place: Steps, leaves: list[Leaf]) -> Iterator[Finding]:
    keys = [".".join(leaf.steps[len(place) :]) for leaf in leaves]
    tensors = {memory_of(x.value): x.value for x in leaves if isinstance(x.value, Tensor)}.values()
    dtypes = sorted({str(tensor.dtype).removeprefix("torch.") for tensor in tensors})
    size = format_bytes(sum(tensor.numel() * tensor.element_size() for tensor in tensors))
    message = (
        f"In {label(place)}: {counted(len(keys), 'tensor')}, "
        f"{counted(sum(map(torch.numel, tensors)), 'value')}, {size} ({', '.join(dtypes)})."
    )
    yield Finding("weights", "info", message, names=tuple(keys))
    steps = {step for leaf in leaves for step in leaf.steps[len(place) : -1]}
    fix = "`tc.checkpoints.load` copes with that, and `torchclinic checkpoint fix` removes it."
    if wrappers := sorted(steps & WRAPPER_STEPS):
        message = f"Keys in {label(place)} have steps that wrappers add: {', '.join(wrappers)}."
        yield Finding("wrapped", "warning", message, fix)
    known = set(keys)
    if masks := [k for k in keys if k.endswith("_mask") and f"{k[:-5]}_orig" in known]:
        message = "The model was saved with its pruning hooks on."
        yield Finding("masked", "warning", message, fix, tuple(masks))


def _describe_rest(contents: Contents) -> Iterator[Finding]:
    for code, places in (("optimizer", contents.optimizers), ("scheduler", contents.schedulers)):
        if places:
            yield Finding(code, "info", f"It has {code} state, in {listed(map(repr, places))}.")
    beside = contents.beside
    if contents.is_ours:
        extra = contents.root.get("extra")
        beside = extra if isinstance(extra, dict) else {} if extra is None else {"extra": extra}
        yield Finding("resumable", "info", "Torch Clinic saved it, with the random state.")
    if contents.is_ours and contents.root.get("plan"):
        yield Finding(
            "pruned", "info", "It has a pruning plan, with which `load` reshapes a model."
        )
    if beside:
        entries = (f"{_brief(key)} = {_brief(value)}" for key, value in beside.items())
        yield Finding("metadata", "info", f"Beside the weights: {listed(entries, 12)}.")


def _brief(value: Any) -> str:
    if isinstance(value, str | float | PurePath | None):
        return str(value)[:60]
    is_short = isinstance(value, int) and value.bit_length() < 200
    return str(value) if is_short else f"<{type(value).__name__.removeprefix('Stored')}>"


def diff(first: PathLike, second: PathLike, *, keys: tuple[str | None, str | None]) -> Report:
    """Compare the weights of two files, wrappers aside. Each kind of difference is a warning."""
    (a, _), (b, _) = (
        clean(open_checkpoint(path), key) for path, key in zip((first, second), keys, strict=True)
    )
    differences: dict[str, list[str]] = {"shape": [], "dtype": [], "values": []}
    largest = 0.0
    for key in filter(b.__contains__, a):
        ours, theirs = a[key], b[key]
        if not all(isinstance(v, Tensor) and not v.is_meta for v in (ours, theirs)):
            if repr(ours) != repr(theirs):
                differences["values"].append(key)
        elif ours.shape != theirs.shape:
            differences["shape"].append(key)
        elif ours.dtype != theirs.dtype:
            differences["dtype"].append(key)
        elif not same_values(ours, theirs):
            differences["values"].append(key)
            if ours.is_floating_point():
                gap = (ours.to_dense().double() - theirs.to_dense().double()).abs()
                largest = max(largest, gap.nan_to_num(torch.inf).max().item())

    by_most = f" The largest difference is {largest:.3g}." if largest else ""
    sentences = {
        "only-in-first": ([key for key in a if key not in b], f"only in {first}."),
        "only-in-second": ([key for key in b if key not in a], f"only in {second}."),
        "shape-differs": (differences["shape"], "with another shape."),
        "dtype-differs": (differences["dtype"], "with another dtype."),
        "values-differ": (differences["values"], f"with other values.{by_most}"),
    }
    findings = [
        Finding(code, "warning", f"{counted(len(names), 'tensor')} {ending}", names=tuple(names))
        for code, (names, ending) in sentences.items()
        if names
    ]
    same = Finding("same", "info", f"All {counted(len(a), 'tensor')} are equal, wrappers aside.")
    return Report(findings or [same], title="Diff")
