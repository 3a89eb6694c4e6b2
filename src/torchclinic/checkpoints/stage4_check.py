"""Stage 4 of `load`: refuse whatever would not load rightly, and settle what is to be written."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from torchclinic._core.compat.state_dicts import EXTRA_STATE, metadata_of
from torchclinic._core.devices import accelerator
from torchclinic._text import counted, listed
from torchclinic.checkpoints import dtype_conversion
from torchclinic.checkpoints.file_format import decode
from torchclinic.checkpoints.key_names import Steps, by_core, core, is_optional, label
from torchclinic.checkpoints.resuming import fit_optimizer, fit_scheduler
from torchclinic.checkpoints.stage2_find_weights import Contents
from torchclinic.checkpoints.stage3_match import Match
from torchclinic.checkpoints.target_model import Target, is_ordinary
from torchclinic.checkpoints.tied_weights import check_ties
from torchclinic.plan import Plan
from torchclinic.report import ClinicError, Finding


@dataclass
class Checked:
    """All that is to be written, and all that `load` will say. None leaves a part alone."""

    weights: dict[str, Any]  # by the model's keys
    kept: list[str]  # the keys that get nothing
    metadata: dict[str, Any]
    plan: Plan | None
    extra: Any
    are_plain_copies: bool  # each weight goes into a tensor that cannot fail to take it
    findings: list[Finding] = field(default_factory=list)
    optimizer: dict[str, Any] | None = None
    scheduler: dict[str, Any] | None = None
    random: dict[str, Any] | None = None


def check(
    match: Match,
    contents: Contents,
    model: nn.Module,
    optimizer: Optimizer | None,
    scheduler: Any,
    key: str | None,
    partial: bool,
) -> Checked:
    target = match.target
    misfits = {**match.misfits, **_unloadable(target, match.values)}
    values = {name: value for name, value in match.values.items() if name not in misfits}
    _check_writable(target, values)
    covered = check_ties(target, values, contents.path)
    findings = [
        *_describe_plan(target, optimizer),
        *_check_coverage(match, contents, values, misfits, covered, key, partial),
        *_describe_conversions(match, values, covered),
        *_describe_what_no_file_settles(target, values),
    ]
    weights = {name: _ready(name, value, target.state[name]) for name, value in values.items()}
    checked = Checked(
        weights,
        [name for name, tie in target.tie.items() if tie not in covered],
        _metadata(match, contents),
        target.plan,
        decode(contents.root["extra"] if contents.is_ours else contents.beside),
        all(_is_plain_copy(v, target.state[k]) for k, v in weights.items()),
        findings,
    )
    if optimizer is not None and target.plan is not None and contents.root["optimizer"] is None:
        message = "The file has no optimizer state, so the optimizer keeps its own."
        findings.append(Finding("no-optimizer-state", "warning", message))
    elif optimizer is not None:
        checked.optimizer, order, by_name = fit_optimizer(contents, model, optimizer, match)
        if scheduler is not None:
            checked.scheduler = fit_scheduler(contents, scheduler, checked.optimizer, order)
        findings += _describe_resume(contents, by_name, scheduler)
    if optimizer is not None and contents.is_ours:
        checked.random = decode(contents.root["random"])
        findings += _describe_generators(checked.random, model)
    return checked


def _unloadable(target: Target, values: dict[str, Any]) -> dict[str, str]:
    """Why some of the tensors that match cannot be loaded after all."""
    reasons = {}
    for key, value in values.items():
        own = target.state[key]
        is_pair = isinstance(value, Tensor) and isinstance(own, Tensor)
        if is_pair and (lost := dtype_conversion.what_is_lost(value, own.dtype)):
            reasons[key] = lost
    for keys in target.lazy_layers:
        loaded = [key for key in keys if key in values and key not in reasons]
        if len(loaded) < len(keys):  # its first call would set all of its tensors afresh
            reasons.update(dict.fromkeys(loaded, "in a lazy layer that can be filled only in part"))
    return reasons


def _check_writable(target: Target, values: dict[str, Any]) -> None:
    """torch would write to an inference tensor, and only then raise."""
    sealed = [key for key in values if is_ordinary(own := target.state[key]) and own.is_inference()]
    if sealed and not torch.is_inference_mode_enabled():
        raise ClinicError(
            f"The model has tensors that were made in inference mode ({listed(sealed, 2)}), and "
            "torch lets them change only there. Load inside `torch.inference_mode()`, or build the "
            "model outside it."
        )


def _check_coverage(
    match: Match,
    contents: Contents,
    values: dict[str, Any],
    misfits: dict[str, str],
    covered: set[Hashable],
    key: str | None,
    partial: bool,
) -> Iterator[Finding]:
    target = match.target
    absent = [k for k, tie in target.tie.items() if tie not in covered and not is_optional(k)]
    place = match.place()
    unexpected, beside = _unused(match, place, contents, key)
    problems = {
        "of another shape or type": [f"{k} is {how}" for k, how in misfits.items()],
        "missing from the file": [name for name in absent if name not in misfits],
        "that the model lacks": unexpected,
    }
    summary = " ".join(
        f"{counted(len(names), 'tensor')} {problem}: {listed(names, 4)}."
        for problem, names in problems.items()
        if names
    )
    if not covered & target.required:
        raise ClinicError(
            f"No tensor in {contents.path} fits this model, so nothing was loaded. {summary} "
            "Build the model with the sizes that it was saved with."
        )
    if summary and not partial:
        raise ClinicError(
            f"{contents.path} does not fit this model, so nothing was loaded. {summary} Build the "
            "model as it was when saved, or pass `partial=True` to load what fits."
        )

    tensors = counted(len(values), "tensor")
    yield Finding("loaded", "info", f"Loaded {tensors} from {label(place)}.")
    if absent:
        sizes = {target.tie[k]: _size(values.get(k, v), target) for k, v in target.state.items()}
        share = sum(sizes[tie] for tie in covered) / max(1, sum(sizes.values()))
        message = (
            f"Loaded {min(share, 0.999):.1%} of the model's values. {summary} What was not loaded "
            "keeps the values that it had."
        )
        yield Finding("partial", "warning", message, names=tuple(absent))
    elif unexpected:
        yield Finding("unused", "warning", f"Skipped {summary}", names=tuple(unexpected))
    if match.runners_up:
        message = "Other entries of the file also fit this model, though less well."
        fix = "To load one of them, give `key=` and `partial=True`."
        yield Finding("other-entries", "warning", message, fix, tuple(match.runners_up))
    if beside:
        message = f"The same state dict has {counted(len(beside), 'more tensor')}, left unread."
        yield Finding("left-beside", "warning" if key is None else "info", message, names=beside)


def _size(value: Any, target: Target) -> int:
    return target.once_cut(value).numel() if isinstance(value, Tensor) and not is_lazy(value) else 0


def _unused(
    match: Match, place: Steps, contents: Contents, key: str | None
) -> tuple[list[str], tuple[str, ...]]:
    """Tensors in the matched dictionaries that nothing took: within the prefix, and outside it."""
    used = set(match.used())
    dictionaries = {leaf.steps[: leaf.depth] for leaf in used}
    # A model may be spread over several dictionaries: {"encoder": ..., "decoder": ...}.
    spread = any(len(steps) > len(place) for steps in dictionaries)
    inside: list[str] = []
    outside: list[str] = []
    for leaf in contents.leaves:
        if leaf in used or is_optional(leaf.name):
            continue
        within = core(leaf.steps[:-1])[: len(match.prefix)] == match.prefix
        if leaf.steps[: leaf.depth] in dictionaries:
            chosen = key is None or leaf.name.startswith(str(key))
            (inside if within and chosen else outside).append(leaf.name)
        elif spread and within and leaf.depth > len(place):
            outside.append(leaf.name)
    return inside, tuple(outside)


def _describe_plan(target: Target, optimizer: Optimizer | None) -> Iterator[Finding]:
    if count := sum(isinstance(old, nn.Parameter) for old in target.cut):
        message = f"The file is of a pruned model, so {counted(count, 'parameter')} were cut."
        yield Finding("reshaped", "info", message)
    if count and optimizer is None:
        message = "Reshaping made new parameters, so an optimizer built before this load is stale."
        fix = "Build it now, or pass it to `load` as `optimizer=`."
        yield Finding("optimizers-stale", "warning", message, fix)


def _describe_conversions(
    match: Match, values: dict[str, Any], covered: set[Hashable]
) -> Iterator[Finding]:
    narrowed, vanished = [], []
    for key, value in values.items():
        own = match.target.state[key]
        is_pair = isinstance(value, Tensor) and isinstance(own, Tensor)
        if is_pair and dtype_conversion.rounds(value.dtype, own.dtype):
            narrowed.append(key)
            vanished += [key] * dtype_conversion.mostly_vanishes(value, own.dtype)
    if translated := [key for key in match.converted if key in values]:
        message = "Converted pruning masks or weight norm to the form that this model uses."
        yield Finding("converted", "info", message, names=tuple(translated))
    if narrowed:
        message = "Rounded to the model's dtype, which is narrower than the file's."
        yield Finding("rounded", "info", message, names=tuple(narrowed))
    if vanished:
        message = "Most of the values in these tensors are too small for the model, and became 0."
        fix = "If they matter, give the model the file's dtype."
        yield Finding("underflow", "warning", message, fix, tuple(vanished))
    if tied := [k for k, tie in match.target.tie.items() if tie in covered and k not in values]:
        message = "These are tied to tensors that were loaded, and so were loaded with them."
        yield Finding("tied", "info", message, names=tuple(tied))


def _describe_what_no_file_settles(target: Target, values: dict[str, Any]) -> Iterator[Finding]:
    if filled := tuple(key for keys in target.lazy_layers for key in keys if key in values):
        message = (
            "Lazy layers took their input sizes from the file. Only the model's first call will "
            "show whether its inputs have those sizes."
        )
        yield Finding("lazy-filled", "info", message, names=filled)
    if target.unsaved:
        message = (
            "The model does not save these buffers, so they keep the values that they had. If it "
            "came from `to_empty`, those are garbage: build it on a real device instead."
        )
        yield Finding("unsaved-buffers", "info", message, names=tuple(target.unsaved))


def _describe_resume(contents: Contents, by_name: bool, scheduler: Any) -> Iterator[Finding]:
    parts = ["the optimizer", *["the scheduler"] * (scheduler is not None)]
    parts += ["the random state"] * contents.is_ours
    yield Finding("resumed", "info", f"Restored {', '.join(parts)}.")
    if not by_name:
        yield Finding(
            "optimizer-by-position",
            "warning",
            "The file's optimizer has no parameter names, so its state was matched by position. "
            "The shapes agree, but it is right only if the parameters are in the same order.",
            "Save with `tc.checkpoints.save`, which stores names.",
        )
    if not contents.is_ours:
        message = "The random state was not restored, so the run will not repeat exactly."
        yield Finding("no-random-state", "info", message)
    elif scheduler is None and contents.root["scheduler"] is not None:
        message = "The file also holds a scheduler, which was not restored."
        yield Finding("scheduler-skipped", "warning", message, "Pass it as `scheduler=`.")


def _describe_generators(saved: dict[str, Any], model: nn.Module) -> Iterator[Finding]:
    # A device's entry is a list, with a state for each card.
    theirs = {kind for kind, states in saved.items() if isinstance(states, list) and states}
    ours = {parameter.device.type for parameter in model.parameters()} - {"cpu"}
    present = {device.type} if theirs and (device := accelerator()) else set()
    if differing := sorted((ours - theirs) | (theirs - present)):
        message = (
            f"The file was saved on another kind of device, so the generator of {listed(differing)}"
            " was not restored, and the run will not repeat exactly."
        )
        yield Finding("no-random-state", "info", message)


def _ready(key: str, value: Any, own: Any) -> Any:
    if key.endswith(EXTRA_STATE) or not isinstance(value, Tensor):
        return decode(value)
    # A device may lack the file's dtype, or the memory to convert from it.
    is_for_device = isinstance(own, Tensor) and own.device.type != "cpu" and not value.is_quantized
    return value.to(own.dtype) if is_for_device else value


def _is_plain_copy(value: Any, own: Any) -> bool:
    """Whether `own.copy_(value)` needs no memory, runs nobody's code, and has no way to fail."""
    if not (is_ordinary(value) and is_ordinary(own)) or value.shape != own.shape:
        return False
    return 0 not in own.stride() if own.is_cpu else own.is_contiguous() and value.is_contiguous()


def _metadata(match: Match, contents: Contents) -> dict[str, Any]:
    """The model's own, with the layer versions that the file states."""
    metadata = {name: dict(entry) for name, entry in metadata_of(match.target.state).items()}
    theirs = by_core(contents.versions)
    paths = (tuple(filter(None, name.split("."))) for name in metadata)
    for whole, group in by_core(paths).items():
        stated = {contents.versions[path] for path in theirs.get((*match.prefix, *whole), ())}
        # A wrapper shares its model's path and is always version 1, so the highest is the model's.
        newest = max(metadata[".".join(path)].get("version", 1) for path in group)
        for path in group:
            if stated and metadata[".".join(path)].get("version") == newest:
                metadata[".".join(path)]["version"] = max(stated)
    return metadata
