"""The checkup from start to end."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchclinic._calling import check_count, check_step
from torchclinic._checkup import verdicts
from torchclinic._checkup.watching import Watch
from torchclinic._snapshot import as_list, restoring
from torchclinic._text import listed
from torchclinic.memory import holders, leaks
from torchclinic.optim import audit
from torchclinic.report import ClinicError, Finding, Report

_LEAK_STEPS = 6


def checkup(
    model: Any, optimizer: Any, step: Callable[[], object], *, scheduler: Any = None, steps: int = 5
) -> Report:
    """Run `step()`, one whole update, about a dozen times, and report what is wrong, worst first.

    `model`, `optimizer` and `scheduler` may be lists. They and the random state are restored.

    >>> model = nn.Linear(2, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> def step():
    ...     model(torch.ones(2)).backward()
    ...     optimizer.step()
    >>> checkup(model, optimizer, step).findings[0].code
    'gradients-not-cleared'
    """
    models, optimizers = as_list(model), as_list(optimizer)
    binding = list(audit(models, *optimizers, scheduler=scheduler).findings)
    check_step(step)
    check_count("steps", steps, 2)
    if not torch.is_grad_enabled():
        raise ClinicError("Gradients are switched off here. Call `checkup` outside `no_grad`.")
    variables = {name: value for _, name, value in holders.own_variables(step)}

    def others(kind: type) -> list[Any]:
        return [value for value in variables.values() if isinstance(value, kind)]

    watch = Watch(nn.ModuleList(models) if len(models) > 1 else models[0], optimizers)
    scalers = others(torch.amp.GradScaler)
    parts = (models + others(nn.Module), optimizers + others(Optimizer))
    schedulers = as_list(scheduler) + others(LRScheduler)
    start = _positions(schedulers)
    with ExitStack() as stack:
        stack.enter_context(restoring(*parts, schedulers))
        for scaler in filter(torch.amp.GradScaler.is_enabled, scalers):
            stack.callback(scaler.load_state_dict, scaler.state_dict())
        try:
            while watch.steps < steps and not watch.ruin:
                watch.run(step)
        except StopIteration:
            raise ClinicError(
                f"The step ran out of data in call {watch.steps}. Give it one fixed batch, or "
                "wrap the loader in `itertools.cycle`."
            ) from None
        except Exception as error:
            if not (findings := _explaining(error, binding, watch)):
                raise
        else:
            findings = _judged(watch, binding, models, scheduled=_positions(schedulers) != start)
            if not watch.ruin:
                findings += _memory(step, model, optimizer)
    return Report([*findings, _not_restored(variables)], title="Checkup")


def _positions(schedulers: list[Any]) -> list[int]:
    return [getattr(each, "last_epoch", 0) for each in schedulers]


def _judged(
    watch: Watch, binding: list[Finding], models: list[nn.Module], *, scheduled: bool
) -> list[Finding]:
    binding = [_by_use(finding, watch) for finding in binding]
    named = {name for finding in binding if finding.severity == "error" for name in finding.names}
    findings = [*binding, *verdicts.of_values(watch)]
    if not watch.ruin:  # after that, every symptom is a consequence
        findings += verdicts.of_parameters(watch, named, scheduled=scheduled)
    return [*findings, *verdicts.of_layers(watch, models)]


def _by_use(finding: Finding, watch: Watch) -> Finding:
    """A teacher, or an average of the model, is rightly in no optimizer: no gradient reaches it."""
    if finding.code in ("not-in-optimizer", "replaced-parameters") and not any(
        watch.lives[id(watch.named[name])].got_gradient for name in finding.names
    ):
        return dataclasses.replace(finding, severity="warning")
    return finding


def _explaining(error: Exception, binding: list[Finding], watch: Watch) -> list[Finding]:
    """An error that the findings account for is reported. Any other is the reader's to see."""
    what = f"Step {watch.steps} raised {type(error).__name__}: {listed([error])}"
    if watch.operators.refused:
        return [
            *binding,
            verdicts.non_finite(f"{what} Its input held NaN or infinity.", watch.operators.refused),
        ]
    if any(finding.code.startswith("state-") for finding in binding):
        return [
            *binding,
            Finding("step-failed", "error", what, "Mend the optimizer's state first."),
        ]
    return []


def _memory(step: Callable[[], object], model: Any, optimizer: Any) -> list[Finding]:
    try:
        return leaks.search(step, _LEAK_STEPS, {"model": model, "optimizer": optimizer})
    except Exception as error:
        message = f"A later step raised {listed([repr(error)])}, so memory was not watched."
        fix = "If it ran out of data or of schedule, give it enough for 15 steps."
        return [Finding("memory-unchecked", "warning", message, fix)]


def _not_restored(variables: dict[str, Any]) -> Finding:
    return Finding(
        "not-restored",
        "info",
        "The model, optimizer, scheduler and random state are as they were. Data iterators, "
        "counters, lists and files that the step changes are not put back.",
        names=tuple(name for name, value in variables.items() if isinstance(value, Iterator)),
    )
