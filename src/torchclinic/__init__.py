"""Diagnostics for PyTorch models, and the helpers of the Torch Clinic workbook."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from torchclinic.report import ClinicError, Finding, Report

if TYPE_CHECKING:
    from torchclinic import checkpoints, course, memory, optim, profiling, tuning

__version__ = "0.1.0"
__all__ = [
    "ClinicError",
    "Finding",
    "Report",
    "checkpoints",
    "course",
    "memory",
    "optim",
    "profiling",
    "tuning",
]


def __getattr__(name: str) -> ModuleType:
    # Topics load on first use, so that nobody waits for a library they do not need.
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
