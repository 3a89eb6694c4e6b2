"""Load a checkpoint into a model: match, validate, write, and say what was done."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from torchclinic._optimizers import check_types, cut_state
from torchclinic._tensors import same_values
from torchclinic._text import counted, listed
from torchclinic._wrappers import bare_parameters
from torchclinic.checkpoints import layout
from torchclinic.checkpoints.contents import Contents, label, open_checkpoint
from torchclinic.checkpoints.layers import by_core, core, split
from torchclinic.checkpoints.matching import Match, Target, best_match, is_optional
from torchclinic.checkpoints.reading import PathLike
from torchclinic.checkpoints.resuming import check_training_parts, fit_optimizer, fit_scheduler
from torchclinic.checkpoints.rollback import all_or_nothing
from torchclinic.checkpoints.writing import write_into
from torchclinic.plan import Plan
from torchclinic.report import ClinicError, Finding, Report


class Loaded(Report):
    """What `load` did. `extra` is what was given to `save`, or another file's metadata."""

    def __init__(self, findings: Iterable[Finding], extra: Any, plan: Plan | None) -> None:
        super().__init__(findings, title="Load")
        self.extra, self.plan = extra, plan


def load(
    model: nn.Module,
    path: PathLike,
    *,
    key: str | None = None,
    partial: bool = False,
    optimizer: Optimizer | None = None,
    scheduler: Any = None,
) -> Loaded:
    """Find this model's weights in a file or a folder of shards, and load them or refuse.

    `key` names the entry to use when several fit, as in "ema" or "state_dict.teacher".
    `partial=True` loads what fits. Given an `optimizer`, it also restores that, the `scheduler`
    and the random generators. No code from the file runs, and a refusal changes nothing.
    """
    check_types(model)
    check_training_parts(model, optimizer, scheduler)
    if meta := [
        name for name, p in (*model.named_parameters(), *model.named_buffers()) if p.is_meta
    ]:
        raise ClinicError(
            f"The model is on the meta device ({listed(meta, 2)}), which has no memory to load "
            'into. Call `model.to_empty(device="cpu")` first.'
        )
    contents = open_checkpoint(path)
    planned = contents.root.get("plan") if contents.is_ours else None
    plan = None if planned is None else Plan.from_dict(planned)
    if plan is not None and partial:
        plan = plan.without(plan.misfits(model))
    try:
        with all_or_nothing(model, optimizer, scheduler):
            findings = [] if plan is None else _reshape(model, optimizer, plan)
            target = Target(model)
            match = best_match(target, contents, key)
            findings += _validate(target, match, contents, key, partial)
            extra = layout.decode(contents.root["extra"] if contents.is_ours else contents.beside)
            resumed: dict[Any, Any] = {}
            if optimizer is not None and plan is not None and contents.root["optimizer"] is None:
                message = "The file has no optimizer state, so the optimizer keeps its own."
                findings.append(Finding("no-optimizer-state", "warning", message))
            elif optimizer is not None:
                resumed[optimizer], order, by_name = fit_optimizer(
                    contents, model, optimizer, match.prefix
                )
                if scheduler is not None:
                    resumed[scheduler] = fit_scheduler(
                        contents, scheduler, resumed[optimizer], order
                    )
                findings += _describe_resume(contents, by_name, scheduler)

            write_into(model, _state_dict(target, match, contents))
            for part, saved in resumed.items():
                part.load_state_dict(saved)
            if optimizer is not None and contents.is_ours:
                layout.set_random_state(layout.decode(contents.root["random"]))
    except ClinicError:
        raise
    except Exception as error:  # from a module's own loading code, or a malformed part of the file
        raise ClinicError(
            f"Loading {path} failed ({type(error).__name__}: {listed([error])}). Everything is as "
            "it was before. The file is damaged, or was saved by another version of this model."
        ) from error
    return Loaded(findings, extra, plan)


def _reshape(model: nn.Module, optimizer: Optimizer | None, plan: Plan) -> list[Finding]:
    """Cut the model to its saved size, and move the optimizer along with it."""
    replaced = plan.apply(model)
    if not replaced:
        return []
    message = f"The file is of a pruned model, so {counted(len(replaced), 'parameter')} were cut."
    findings = [Finding("reshaped", "info", message)]
    if optimizer is None:
        message = "Reshaping made new parameters, so an optimizer built before this load is stale."
        fix = "Build it now, or pass it to `load` as `optimizer=`."
        return [*findings, Finding("optimizers-stale", "warning", message, fix)]
    names: dict[Tensor, str] = {new: name for name, new in bare_parameters(model).items()}
    for group in optimizer.param_groups:
        group["params"][:] = [replaced.get(old, old) for old in group["params"]]
    for old, new in replaced.items():
        if state := optimizer.state.pop(old, None):
            optimizer.state[new] = cut_state(state, plan, names[new], old)
    return findings


def _validate(
    target: Target, match: Match, contents: Contents, key: str | None, partial: bool
) -> Iterator[Finding]:
    _check_ties(target, match, contents)
    absent = [k for k, tie in target.tie.items() if tie not in match.covered and not is_optional(k)]
    missing = [name for name in absent if name not in match.misfits]
    unexpected, beside = _unused(match, contents, key)
    problems = {
        "of another shape or type": [f"{k} is {how}" for k, how in match.misfits.items()],
        "missing from the file": missing,
        "that the model lacks": unexpected,
    }
    summary = " ".join(
        f"{counted(len(names), 'tensor')} {problem}: {listed(names, 4)}."
        for problem, names in problems.items()
        if names
    )
    if not match.covered & target.required:
        raise ClinicError(
            f"No tensor in {contents.path} fits this model, so nothing was loaded. {summary} "
            "Build the model with the sizes that it was saved with."
        )
    if summary and not partial:
        raise ClinicError(
            f"{contents.path} does not fit this model, so nothing was loaded. {summary} Build the "
            "model as it was when saved, or pass `partial=True` to load what fits."
        )

    place = match.place()
    tensors = counted(len(match.values), "tensor")
    yield Finding("loaded", "info", f"Loaded {tensors} from {label(place)}.")
    if absent:
        sizes = {target.tie[k]: _size(match.values.get(k, v)) for k, v in target.state.items()}
        share = sum(sizes[tie] for tie in match.covered) / max(1, sum(sizes.values()))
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
    yield from _describe_conversions(target, match)


def _size(value: Any) -> int:
    return value.numel() if isinstance(value, Tensor) and not is_lazy(value) else 0


def _check_ties(target: Target, match: Match, contents: Contents) -> None:
    first: dict[Hashable, str] = {}
    for key, value in match.values.items():
        other = first.setdefault(target.tie[key], key)
        if other != key and not same_values(value, match.values[other].to(value.dtype)):
            raise ClinicError(
                f"The model ties {listed([other])} to {listed([key])}, but {contents.path} has "
                "different values for them, so one would overwrite the other. Untie them, or use "
                "a checkpoint that was trained with the tie."
            )


def _unused(match: Match, contents: Contents, key: str | None) -> tuple[list[str], tuple[str, ...]]:
    """Tensors in the matched dictionaries that nothing took: within the prefix, and outside it."""
    used = set(match.used())
    dictionaries = {leaf.steps[: leaf.depth] for leaf in used}
    # A model may be spread over several dictionaries: {"encoder": ..., "decoder": ...}.
    place = match.place()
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


def _describe_conversions(target: Target, match: Match) -> Iterator[Finding]:
    translated, narrowed = [], []
    for key, leaves in match.sources.items():
        value, own = match.values.get(key), target.state[key]
        if isinstance(value, Tensor) and isinstance(own, Tensor):
            if split(leaves[0].steps)[1] != split(tuple(key.split(".")))[1]:
                translated.append(key)
            if own.is_floating_point() and value.dtype.itemsize > own.dtype.itemsize:
                narrowed.append(key)
    if translated:
        message = "Converted pruning masks or weight norm to the form that this model uses."
        yield Finding("converted", "info", message, names=tuple(translated))
    if narrowed:
        message = "Rounded to the model's dtype, which is narrower than the file's."
        yield Finding("rounded", "info", message, names=tuple(narrowed))
    if tied := [
        k for k, tie in target.tie.items() if tie in match.covered and k not in match.values
    ]:
        message = "These are tied to tensors that were loaded, and so were loaded with them."
        yield Finding("tied", "info", message, names=tuple(tied))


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


def _state_dict(target: Target, match: Match, contents: Contents) -> dict[str, Any]:
    """The matched values under the model's keys, with the layer versions that the file states."""
    state: dict[str, Any] = OrderedDict()
    for key, own in target.state.items():
        if key in match.values:
            value = match.values[key]
            # A module keeps its extra state as given, so that must not point into the file.
            kept = key.endswith("_extra_state") or not isinstance(value, Tensor)
            state[key] = layout.decode(value) if kept else value
        elif target.tie[key] not in match.covered and not (
            isinstance(own, Tensor) and is_lazy(own)
        ):
            state[key] = own  # or a layer might take its absence for an old file, and reset it

    metadata = {name: dict(entry) for name, entry in getattr(target.state, "_metadata", {}).items()}
    theirs, paths = (
        by_core(contents.versions),
        (tuple(filter(None, n.split("."))) for n in metadata),
    )
    for whole, group in by_core(paths).items():
        stated = {contents.versions[path] for path in theirs.get((*match.prefix, *whole), ())}
        # A wrapper shares its model's path and is always version 1, so the highest is the model's.
        newest = max(metadata[".".join(path)].get("version", 1) for path in group)
        for path in group:
            if stated and metadata[".".join(path)].get("version") == newest:
                metadata[".".join(path)]["version"] = max(stated)
    vars(state)["_metadata"] = metadata
    return state
