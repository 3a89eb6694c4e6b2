"""Check a scheduler against its optimizer, and attach it to another without losing its place."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from torchclinic._core.compat.optimizers import LAST_LR
from torchclinic._core.optimizers import PER_GROUP, innermost, nested_schedulers
from torchclinic._text import counted
from torchclinic.report import ClinicError, Finding

Group = dict[str, Any]

# What schedulers write into a parameter group, besides `lr`.
_SCHEDULE_KEYS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr")
# These work from each group's current rate, so a group that they never saw is no trouble.
_RELATIVE = (
    lr_scheduler.ConstantLR,
    lr_scheduler.ExponentialLR,
    lr_scheduler.LinearLR,
    lr_scheduler.MultiStepLR,
    lr_scheduler.PolynomialLR,
    lr_scheduler.StepLR,
)
_REPAIR = "Call `tc.optim.rebind(model, optimizer, scheduler=scheduler)`, which keeps its position."


def check_scheduler(scheduler: Any, optimizers: Sequence[Optimizer]) -> Iterator[Finding]:
    parts = nested_schedulers(scheduler)
    scheduler = parts[0]
    # SequentialLR restarts each of its schedulers from the rates that it saw when it was built.
    restarts = any(isinstance(part, lr_scheduler.SequentialLR) for part in parts)
    for part in parts:
        name = type(part).__name__
        if part is not scheduler:
            name += f" inside {type(scheduler).__name__}"
        steered = innermost(part.optimizer)
        if steered is not innermost(scheduler.optimizer) or steered not in optimizers:
            message = f"The {name} holds another optimizer, so it sets no learning rate here."
            yield Finding("scheduler-elsewhere", "error", message, _REPAIR, (name,))
            if part is scheduler:
                return
            continue
        groups = len(part.optimizer.param_groups)
        known = min(map(len, _lists(part, but=LAST_LR).values()), default=groups)
        adapts = isinstance(part, _RELATIVE) or getattr(part, "default_min_lr", None) is not None
        if known != groups and (restarts or not adapts):
            # Cosine annealing reads its list only when it turns round, after T_max.
            mild = isinstance(part, lr_scheduler.CosineAnnealingLR) and not restarts
            message = (
                f"The {name} was built for {counted(known, 'parameter group')}, and the optimizer "
                f"now has {groups}. It will fail, or leave the new ones unscheduled."
            )
            severity = "warning" if mild else "error"
            yield Finding("scheduler-groups", severity, message, _REPAIR, (name,))  # type: ignore[arg-type]


def _lists(part: Any, but: str = "") -> dict[str, list[Any]]:
    found = {name: getattr(part, name, None) for name in PER_GROUP if name != but}
    return {name: values for name, values in found.items() if isinstance(values, list)}


def usual_group(optimizer: Optimizer, count: int | None = None) -> int:
    """Of the first `count` groups, the one that a new group follows: one with the default rate."""
    rates = [group.get("initial_lr", group["lr"]) for group in optimizer.param_groups[:count]]
    return next((i for i, rate in enumerate(rates) if rate == optimizer.defaults.get("lr")), 0)


def require_attachable(scheduler: Any, optimizer: Optimizer) -> None:
    groups = len(optimizer.param_groups)
    for part in nested_schedulers(scheduler):
        known = max(map(len, _lists(part).values()), default=0)
        if known > groups:
            raise ClinicError(
                f"The {type(part).__name__} schedules {known} parameter groups, and this optimizer "
                f"has {groups}, so there is no telling which schedule to keep. Build a new one."
            )
        key = "betas" if getattr(part, "use_beta1", False) else "momentum"
        if getattr(part, "cycle_momentum", False) and key not in optimizer.defaults:
            raise ClinicError(
                f"The {type(part).__name__} cycles `{key}`, which {type(optimizer).__name__} does "
                "not have. Build a new scheduler for this optimizer."
            )


def attach(scheduler: Any, optimizer: Optimizer) -> Iterator[Finding]:
    """Point `scheduler` at `optimizer`, and give it a schedule for every group."""
    parts = nested_schedulers(scheduler)
    cyclic = any(hasattr(part, "cycle_momentum") for part in parts)
    keys = ["lr", *_SCHEDULE_KEYS]
    if any(getattr(part, "cycle_momentum", False) for part in parts):
        keys += ["momentum", "betas"]

    if any(part.optimizer is not optimizer for part in parts):
        _count_steps(optimizer)
        # The position of most schedules is the current rate, which lives in the optimizer.
        pairs = zip(optimizer.param_groups, parts[0].optimizer.param_groups, strict=False)
        for group, earlier in pairs:
            _copy_settings(earlier, group, keys)
        for part in parts:
            part.optimizer = optimizer
        message = "The scheduler now steers this optimizer, from where it stood."
        yield Finding("scheduler-moved", "info", message)

    groups = optimizer.param_groups
    known = min((len(v) for part in parts for v in _lists(part).values()), default=len(groups))
    if known == len(groups):
        return
    usual = usual_group(optimizer, known)
    for group in groups[known:]:
        if cyclic:  # these set absolute rates, whatever the group's own was
            _copy_settings(groups[usual], group, keys)
        elif "initial_lr" in groups[usual]:
            group.setdefault("initial_lr", copy.deepcopy(group["lr"]))
        if "swa_lr" in groups[usual]:
            group.setdefault("swa_lr", groups[usual]["swa_lr"])
    for part in parts:
        for name, values in _lists(part).items():
            own = {"base_lrs": "initial_lr", LAST_LR: "lr"}.get(name, "")
            added = [group.get(own, values[usual]) for group in groups[len(values) :]]
            setattr(part, name, [*values, *added])
    added_groups = counted(len(groups) - known, "more group")
    message = f"The scheduler now covers {added_groups}, on the schedule of group {usual}."
    yield Finding("scheduler-extended", "info", message)


def _copy_settings(source: Group, target: Group, keys: Sequence[str]) -> None:
    target.update({key: copy.deepcopy(source[key]) for key in keys if key in source})


def _count_steps(optimizer: Optimizer) -> None:
    """Building a scheduler makes an optimizer record its steps. Without that, schedulers warn."""
    before = [dict(group) for group in optimizer.param_groups]
    lr_scheduler.StepLR(optimizer, step_size=1)
    for group, settings in zip(optimizer.param_groups, before, strict=True):
        group.clear()
        group.update(settings)
