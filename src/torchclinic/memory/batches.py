"""Search for the largest batch that fits, with whole steps."""

import gc
import warnings
from collections.abc import Callable
from numbers import Real
from typing import Any

from torch import UntypedStorage

from torchclinic._calling import accepts, check_count
from torchclinic._snapshot import restoring
from torchclinic._text import format_bytes
from torchclinic.memory.failures import empty_cache, fits
from torchclinic.memory.tracking import Usage, Watcher, check_bytes
from torchclinic.report import ClinicError


class _Trial(Usage):
    def __init__(self, *, cpu_only: bool) -> None:
        super().__init__()
        self.cpu_only, self.allocated = cpu_only, 0

    def _growth(self, storage: UntypedStorage) -> int:
        return 0 if self.cpu_only and storage.device.type != "cpu" else super()._growth(storage)

    def _count(self, storage: UntypedStorage) -> None:
        self.allocated += storage.nbytes()
        super()._count(storage)


def max_batch_size(
    step: Callable[[int], object],
    *,
    model: Any = None,
    optimizer: Any = None,
    margin: float = 0.1,
    budget: float | None = None,
    cap: int = 65_536,
) -> int:
    """The largest size at which `step(batch_size)` runs twice in a row, less a share `margin`.

    `budget` bounds the bytes that the steps make, as `limit` does. Without one, a card is filled
    for real, and CPU tensors get half the free memory. No size above `cap` is tried, and if `cap`
    fits it is the answer. The model and optimizer are restored after every trial.

    >>> import torch
    >>> max_batch_size(lambda size: torch.ones(size, 256), budget=100 * 1024)
    90
    """
    if not accepts(step, 1):
        raise ClinicError("`step` must be a function that takes a batch size and does one update.")
    if not isinstance(margin, Real) or not 0 <= margin < 1:
        raise ClinicError(f"margin is {margin!r}. Give a share from 0 to below 1, such as 0.1.")
    check_count("cap", cap)
    allowed = _half_the_free_memory() if budget is None else check_bytes(budget)
    allocated: dict[int, int] = {}

    with restoring(model, optimizer) as snapshot:

        def size_fits(size: int) -> bool:
            usage = _Trial(cpu_only=budget is None)
            with Watcher(usage, allowed):
                # The second step is the larger: it starts with the optimizer's state in place.
                worked = all(fits(lambda: step(size)) for _ in range(2))
            allocated[size] = usage.allocated
            snapshot.restore()
            if not worked:
                gc.collect()
            empty_cache()
            return worked

        # BatchNorm refuses a batch of one, so that is tried only if two do not fit.
        good, bad = 0, cap + 1
        while bad - good > 1:
            size = min(max(2, 2 * good), cap) if bad > cap else (good + bad) // 2
            good, bad = (size, bad) if size_fits(size) else (good, size)

    if not good:
        within = "" if budget is None else f" in {format_bytes(allowed)}"
        raise ClinicError(
            f"Not even a batch of one fits{within}. The gradients and optimizer state may be too "
            "large by themselves: `tc.memory.predict_peak` shows each part."
        )
    if good < cap:
        return max(1, int(good * (1 - margin) + 1e-9))
    if any(size <= cap // 2 and made == allocated[cap] for size, made in allocated.items()):
        warnings.warn(
            f"`step({cap})` allocates no more than a batch of half that size. It may ignore its "
            "argument, or slice data that has fewer rows. Pass the number of rows as `cap=`.",
            stacklevel=2,
        )
    return cap


def _half_the_free_memory() -> int:
    import psutil

    return int(psutil.virtual_memory().available // 2)
