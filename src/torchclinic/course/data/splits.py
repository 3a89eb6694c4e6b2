"""Labelled images in memory, divided into training, validation and test rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchclinic.report import ClinicError


@dataclass(frozen=True, eq=False)
class Split:
    """Images `x` of shape [rows, channels, height, width], and their class numbers `y`."""

    x: Tensor
    y: Tensor

    def __len__(self) -> int:
        return len(self.y)

    def __repr__(self) -> str:
        return f"Split({len(self):,} images of {'x'.join(map(str, self.x.shape[1:]))})"

    def to(self, device: torch.device | str) -> "Split":
        return Split(self.x.to(device), self.y.to(device))

    def take(self, rows: int) -> "Split":
        """A copy of the first `rows` rows, or of all if there are fewer. Classes stay mixed."""
        return Split(self.x[:rows].clone(), self.y[:rows].clone())

    def batches(self, batch_size: int, *, shuffle: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
        """One pass over the rows. Shuffling draws on torch's global generator."""
        if batch_size < 1:
            raise ClinicError(f"A batch cannot hold {batch_size} images. Use 1 or more.")
        order = torch.randperm(len(self)) if shuffle else torch.arange(len(self))
        for rows in order.to(self.x.device).split(batch_size):
            yield self.x[rows], self.y[rows]


@dataclass(frozen=True, eq=False)
class Images:
    """Three splits with no row in common, standardised by the training rows' statistics."""

    name: str
    classes: tuple[str, ...]
    train: Split
    validation: Split
    test: Split

    @property
    def channels(self) -> int:
        return self.train.x.shape[1]

    @property
    def chance(self) -> float:
        """The validation accuracy of always naming the commonest class."""
        return int(self.validation.y.bincount().max()) / len(self.validation)

    def to(self, device: torch.device | str) -> "Images":
        splits = (split.to(device) for split in (self.train, self.validation, self.test))
        return Images(self.name, self.classes, *splits)

    def __repr__(self) -> str:
        shape = "x".join(map(str, self.train.x.shape[1:]))
        return (
            f"{self.name}: {len(self.classes)} classes of {shape} images; {len(self.train):,} "
            f"to train, {len(self.validation):,} to validate, {len(self.test):,} to test"
        )


def hold_out(split: Split, share: float) -> tuple[Split, Split]:
    """Return (rest, held), where `held` has `share` of every class and at least one row of each."""
    # A generator of its own: which rows are held out must not depend on the run's seed.
    order = torch.randperm(len(split), generator=torch.Generator().manual_seed(0))
    held = torch.zeros(len(split), dtype=torch.bool)
    for label in split.y.unique():
        rows = order[split.y[order] == label]
        held[rows[: max(1, round(share * len(rows)))]] = True
    return Split(split.x[~held], split.y[~held]), Split(split.x[held], split.y[held])


def assemble(name: str, classes: Sequence[str], splits: Sequence[Split]) -> Images:
    """Make `Images` from the training, validation and test splits of pixels from 0 to 255."""
    mixed = [_mix_classes(split) for split in splits]
    std, mean = torch.std_mean(mixed[0].x, dim=(0, 2, 3), keepdim=True)
    for split in mixed:
        split.x.sub_(mean).div_(std.clamp(min=1.0))
    return Images(name, tuple(classes), *mixed)


def _mix_classes(split: Split) -> Split:
    """Order rows so that any run of them has the classes in the proportions of the whole."""
    position = torch.empty(len(split), dtype=torch.float64)
    for label in split.y.unique():
        rows = split.y == label
        count = int(rows.sum())
        position[rows] = torch.arange(count, dtype=torch.float64) / count
    order = position.argsort(stable=True)
    # A fresh tensor, because a one-channel view can keep strides that torch reads as channels-last.
    x = torch.empty(split.x.shape).copy_(split.x[order])
    return Split(x, split.y[order].long())
