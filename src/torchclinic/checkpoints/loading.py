"""`load`, in five stages: read, find the weights, match, check, write.

Each hands the next a plain value. Only the first touches the file, and only the last changes
anything.
"""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from torchclinic._core.arguments import check_types
from torchclinic._core.files import PathLike
from torchclinic._core.plain_data import plain_data
from torchclinic._text import listed
from torchclinic.checkpoints.meta_and_dtensors import refuse_meta
from torchclinic.checkpoints.resuming import check_training_parts
from torchclinic.checkpoints.stage1_read import read
from torchclinic.checkpoints.stage2_find_weights import find_weights
from torchclinic.checkpoints.stage3_match import match_keys
from torchclinic.checkpoints.stage4_check import check
from torchclinic.checkpoints.stage5_write import write
from torchclinic.plan import Plan
from torchclinic.report import ClinicError, Finding, Report


class Loaded(Report):
    """What `load` did. `extra` is what was given to `save`, or another file's metadata."""

    def __init__(self, findings: Iterable[Finding], extra: Any, plan: Plan | None) -> None:
        super().__init__(findings, title="Load")
        self.extra, self.plan = extra, plan

    def to_dict(self) -> dict[str, Any]:
        plan = None if self.plan is None else self.plan.to_dict()
        return {**super().to_dict(), "extra": plain_data(self.extra), "plan": plan}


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
    refuse_meta(model)
    stored = read(path)
    try:
        contents = find_weights(stored)
        match = match_keys(contents, model, key, partial)
        checked = check(match, contents, model, optimizer, scheduler, key, partial)
    except ClinicError:
        raise
    except Exception as error:  # a malformed part of the file can fail in nearly any way
        raise ClinicError(
            f"Checking {path} failed ({type(error).__name__}: {listed([error])}), so nothing was "
            "loaded. The file is damaged, or was saved by another version of this model."
        ) from error
    write(checked, model, optimizer, scheduler)
    return Loaded(checked.findings, checked.extra, checked.plan)
