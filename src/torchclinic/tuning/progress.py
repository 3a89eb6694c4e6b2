"""One line of progress in place of Tune's tables. Importing this imports Ray."""

import enum
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from ray import tune

from torchclinic._core.environment import environment


class Progress(tune.Callback):
    """Rewrites its line on a screen, and adds one now and then to a log file."""

    def __init__(self) -> None:
        self.total, self.line, self.shown_at = 0, "", 0.0

    def setup(self, *args: Any, total_num_samples: int | None = None, **info: Any) -> None:
        self.total = total_num_samples if total_num_samples and total_num_samples < 10**9 else 0

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        if time.monotonic() - self.shown_at > (0.5 if _is_screen() else 30):
            self._show(trials, max(self.total, len(trials)), last=False)

    def on_experiment_end(self, trials: list[Any], **info: Any) -> None:
        self._show(trials, len(trials), last=True)

    def _show(self, trials: list[Any], total: int, *, last: bool) -> None:
        counts = Counter(trial.status for trial in trials)
        line = f"{counts['TERMINATED']} of {total} trials finished"
        for status, word in (("RUNNING", "running"), ("PAUSED", "paused"), ("ERROR", "failed")):
            line += f", {counts[status]} {word}" if counts[status] else ""
        if not _is_screen():
            print(line, flush=True)
        elif line != self.line or last:
            print(f"\r{' ' * len(self.line)}\r{line}", end="\n" if last else "", flush=True)
        self.line, self.shown_at = line, time.monotonic()


def _is_screen() -> bool:
    return sys.stdout.isatty() or type(sys.stdout).__module__.startswith("ipykernel")


def run_quietly(run: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Tune has no setting for its default output. A search that sets its own keeps it."""
    verbose = options.get("verbose")
    is_default = verbose is None or isinstance(verbose, enum.Enum)
    if not is_default or options.get("progress_reporter") is not None:
        return run(*args, **options)
    options["callbacks"] = [*(options.get("callbacks") or ()), Progress()]
    # Tune's reporter for notebooks clears the cell, and its newer output is never silent.
    options |= {"verbose": 0, "progress_reporter": tune.CLIReporter()}
    with environment({"RAY_AIR_NEW_OUTPUT": "0"}):
        return run(*args, **options)
