"""Time the ways to train an ensemble side by side."""

import statistics
import time
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

import torchclinic as tc
from torchclinic._core.devices import synchronize

Timed = Callable[[], float]  # runs once, and returns the seconds that an epoch of all members took
Times = dict[Any, list[float]]


def timed(work: Callable[[], object], epochs: float) -> Timed:
    def run() -> float:
        start = time.perf_counter()
        work()
        synchronize()
        return (time.perf_counter() - start) / epochs

    return run


def fit(members: list[nn.Module], x: Tensor, y: Tensor, epochs: int, **options: object) -> Timed:
    """All of it, from building the ensemble on."""
    return timed(lambda: tc.ensemble.Ensemble(members).fit(x, y, epochs=epochs, **options), epochs)


def race(candidates: dict[Any, Timed], rounds: int) -> Times:
    times: Times = {name: [] for name in candidates}
    for _ in range(rounds):
        for name, run in candidates.items():
            times[name].append(run())
    return times


def ratios(times: Times, slow: Any, fast: Any) -> list[float]:
    return sorted(a / b for a, b in zip(times[slow], times[fast], strict=True))


def ratio(times: Times, slow: Any, fast: Any) -> float:
    return statistics.median(ratios(times, slow, fast))
