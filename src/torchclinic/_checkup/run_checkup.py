"""The checkup from start to end."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchclinic._checkup import rules
from torchclinic._checkup.recorder import Recorder
from torchclinic._core.arguments import as_list, check_count, check_step
from torchclinic._core.snapshot import Snapshot, restoring
from torchclinic._text import listed
from torchclinic.memory import leaks
from torchclinic.optim import audit
from torchclinic.report import ClinicError, Finding, Report

_LEAK_STEPS = 6


def checkup(
    model: Any, optimizer: Any, step: Callable[[], object], *, scheduler: Any = None, steps: int = 5
) -> Report:
    """Run `step()`, one whole update, about a dozen times, and report what is wrong, worst first.

    `model`, `optimizer` and `scheduler` may be lists. They are restored, and so is whatever
    other training state the step can reach, such as an EMA or a `GradScaler`.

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
    with restoring(step, model, optimizer, scheduler) as snapshot:
        seen = Recorder(nn.ModuleList(models) if len(models) > 1 else models[0], optimizers)
        start = _positions(snapshot.schedulers)
        try:
            while seen.steps < steps and not seen.ruin:
                seen.run(step)
        except StopIteration:
            raise ClinicError(
                f"The step ran out of data in call {seen.steps}. Give it one fixed batch, or "
                "wrap the loader in `itertools.cycle`."
            ) from None
        except Exception as error:
            if not (findings := _explaining(error, binding, seen)):
                raise
        else:
            scheduled = _positions(snapshot.schedulers) != start
            findings = _judged(seen, binding, models, scheduled=scheduled)
            if not seen.ruin:
                findings += _memory(step, model, optimizer)
    return Report([*findings, *snapshot.findings(), _not_restored(snapshot)], title="Checkup")


def _positions(schedulers: list[Any]) -> list[int]:
    return [getattr(each, "last_epoch", 0) for each in schedulers]


def _judged(
    seen: Recorder, binding: list[Finding], models: list[nn.Module], *, scheduled: bool
) -> list[Finding]:
    binding = [_by_use(finding, seen) for finding in binding]
    named = {name for finding in binding if finding.severity == "error" for name in finding.names}
    findings = [*binding, *rules.of_values(seen)]
    if not seen.ruin:  # after that, every symptom is a consequence
        findings += rules.of_parameters(seen, named, scheduled=scheduled)
    return [*findings, *rules.of_layers(seen, models)]


def _by_use(finding: Finding, seen: Recorder) -> Finding:
    """A teacher, or an average of the model, is rightly in no optimizer: no gradient reaches it."""
    if finding.code in ("not-in-optimizer", "replaced-parameters") and not any(
        seen.lives[id(seen.named[name])].got_gradient for name in finding.names
    ):
        return dataclasses.replace(finding, severity="warning")
    return finding


def _explaining(error: Exception, binding: list[Finding], seen: Recorder) -> list[Finding]:
    """An error that the findings account for is reported. Any other is the reader's to see."""
    what = f"Step {seen.steps} raised {type(error).__name__}: {listed([error])}"
    if seen.operators.refused:
        return [
            *binding,
            rules.non_finite(f"{what} Its input held NaN or infinity.", seen.operators.refused),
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
        fix = "If it ran out of data or of schedule, give it enough for 20 steps."
        return [Finding("memory-unchecked", "warning", message, fix)]


def _not_restored(snapshot: Snapshot) -> Finding:
    return Finding(
        "not-restored",
        "info",
        "Tensors, models, optimizers, schedulers, your own objects and the random state were put "
        "back. Iterators, files, NumPy arrays, other libraries' objects, and counters and lists in "
        "plain variables were not.",
        names=snapshot.not_restored(),
    )
