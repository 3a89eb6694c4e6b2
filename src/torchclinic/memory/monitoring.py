"""Record memory once an iteration."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from torchclinic._text import counted, format_bytes
from torchclinic.memory.cards import gpus
from torchclinic.memory.tracking import Usage, track
from torchclinic.report import ClinicError

if TYPE_CHECKING:
    from torchclinic._figures import Picture


class Monitor:
    """`series` has a list of bytes for each kind of figure, with None where one was not known."""

    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        self.series: dict[str, list[int | None]] = {"tensors": []}

    def record(self) -> None:
        """Take one reading. On CUDA it runs `nvidia-smi`, which takes tens of milliseconds."""
        earlier = len(self.series["tensors"])
        readings: dict[str, int | None] = {"tensors": self._usage.current}
        if torch.cuda.is_initialized():
            device = torch.device("cuda", torch.cuda.current_device())
            readings["allocated"] = torch.cuda.memory_allocated()
            readings["reserved"] = torch.cuda.memory_reserved()
            used = (card.memory_used for card in gpus() if card.device == device)
            readings["nvidia-smi (GPUtil)"] = next(used, None)
        for name, value in readings.items():
            self.series.setdefault(name, [None] * earlier).append(value)

    def plot(self) -> "Picture":
        if not self.series["tensors"]:
            raise ClinicError("There is nothing to plot. Call `record()` once in each iteration.")
        from torchclinic.memory.charts import readings

        return readings(self.series)

    def __repr__(self) -> str:
        lines = [counted(len(self.series["tensors"]), "reading")]
        for name, values in self.series.items():
            if known := [value for value in values if value is not None]:
                lines.append(f"{name}: from {format_bytes(known[0])} to {format_bytes(known[-1])}")
        return "\n".join(lines)


@contextmanager
def monitor() -> Iterator[Monitor]:
    """Track the block. Call `record()` in each iteration, and `plot()` afterwards.

    >>> with monitor() as watched:
    ...     kept = []
    ...     for _ in range(3):
    ...         kept.append(torch.ones(256))
    ...         watched.record()
    >>> watched.series["tensors"]
    [1024, 2048, 3072]
    """
    with track() as usage:
        yield Monitor(usage)
