"""Which rows each member trains on, and which it is scored on. Row numbers are on the CPU."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchclinic._core.arguments import check_count
from torchclinic._text import listed
from torchclinic.report import ClinicError

# With this many members in a fold, sharing its batches gains more than larger blocks would.
_ENOUGH_FOR_A_BLOCK = 12


class Sampling:
    """`folds` has each row's fold, and member `i` holds out the fold `i % fold_count`.

    `samples`, under a bootstrap, says for each member which row stands in for each row.
    """

    def __init__(
        self, rows: int, held_out_rows: int, folds: Tensor | None, samples: Tensor | None
    ) -> None:
        self.folds, self.samples = folds, samples
        self.is_shared = folds is None and samples is None
        self.held_out = [torch.arange(held_out_rows, device="cpu")]
        self.training_counts = [rows]
        if folds is not None:
            self.held_out = [(folds == k).nonzero()[:, 0] for k in range(int(folds.max()) + 1)]
            self.training_counts = [rows - len(each) for each in self.held_out]
        self.fold_count = len(self.held_out)

    def groups(self, members: Tensor, *, mixed: bool) -> list[Tensor]:
        """Those that can train in step: of one fold, or if `mixed`, of folds of one size."""
        keys = members % self.fold_count
        is_few = len(members) < _ENOUGH_FOR_A_BLOCK * self.fold_count
        if mixed and (is_few or self.samples is not None):
            keys = torch.tensor(self.training_counts, device="cpu")[keys]
        return [members[keys == key] for key in keys.unique()]

    def training_rows(self, members: Tensor, order: Tensor) -> Tensor:
        """[rows] if the members share them, and otherwise [members, rows]."""
        if self.folds is not None:
            held = self._folds_of(members)
            kept = self.folds[order] != held[:, None]
            order = order.expand_as(kept)[kept].view(len(held), -1).squeeze(0)
        if self.samples is None:
            return order
        return self.samples[members].gather(1, order.expand(len(members), -1))

    def held_out_rows(self, members: Tensor) -> Tensor:
        """Shaped as `training_rows` are."""
        if self.folds is None:
            return self.held_out[0]
        return torch.stack([self.held_out[k] for k in self._folds_of(members).tolist()]).squeeze(0)

    def _folds_of(self, members: Tensor) -> Tensor:
        """One entry if they all hold out the same fold."""
        held = members % self.fold_count
        return held[:1] if (held == held[0]).all() else held


class Holdouts(NamedTuple):
    """Folds of one size, for early stopping alone: any number of members may share them.

    `rows` has each row's fold, or -1 for one that all members train on.
    """

    rows: Tensor
    folds: int

    @classmethod
    def dealt(cls, y: Tensor, share: float, members: int) -> "Holdouts":
        hands = min(max(2, round(1 / share)), len(y))
        rows, count = _dealt(hands, y, None), min(hands, members)
        for fold in range(len(y) % hands):  # these have one row more than the others
            own = (rows == fold).nonzero()[:, 0]
            rows[own[torch.randint(len(own), (), device="cpu")]] = -1
        return cls(rows.masked_fill(rows >= count, -1), count)


def samples_within(folds: Tensor, members: int, generator: torch.Generator) -> Tensor:
    """A bootstrap sample for each member, of the rows outside its fold."""
    count = int(folds.max()) + 1
    samples = torch.empty(members, len(folds), dtype=torch.long, device="cpu")
    for fold in range(count):
        rows, own = (folds != fold).nonzero()[:, 0], samples[fold::count]
        own.copy_(rows[torch.randint(len(rows), own.shape, generator=generator, device="cpu")])
    return samples


def folds_from(
    given: Any, y: Tensor, members: int, generator: Callable[[], torch.Generator]
) -> Tensor:
    """Each row's fold, from a count, a label for each row, a splitter, or its splits."""
    if isinstance(given, Holdouts):
        return given.rows
    if isinstance(given, str) or not (isinstance(given, Iterable) or hasattr(given, "split")):
        check_count("folds", given, 2)
        folds = _dealt(int(given), y.cpu(), generator())
    elif hasattr(given, "get_n_splits"):
        try:
            splits = list(given.split(y.numpy(force=True), y.numpy(force=True)))
        except ValueError as error:
            raise ClinicError(
                f"The splitter cannot divide y alone ({listed([error])}). Call it yourself, as in "
                "`folds=list(splitter.split(x, y, groups))`."
            ) from error
        folds = _from_splits(splits, len(y))
    elif (entries := given if hasattr(given, "shape") else list(given)) is given or not all(
        isinstance(entry, tuple | list) for entry in entries
    ):
        folds = _from_labels(entries, len(y))
    else:
        folds = _from_splits(entries, len(y))
    if (count := int(folds.max()) + 1) < 2:
        raise ClinicError("`folds` makes one fold, which leaves no rows to train on. Give more.")
    if members % count:
        raise ClinicError(
            f"{count:,} folds need {count:,} members for each setting, and there are {members:,}. "
            f"Build the ensemble from a multiple of {count:,}."
        )
    return folds


def _dealt(count: int, y: Tensor, generator: torch.Generator | None) -> Tensor:
    """Shuffled, and dealt like cards. Sorting first gives each fold its share of each class."""
    if count > len(y):
        raise ClinicError(f"{len(y):,} rows cannot make {count:,} folds. Give fewer folds.")
    order = torch.randperm(len(y), generator=generator, device="cpu")
    if y.numel() == len(y) and not y.is_complex() and (y == y.long()).all():
        order = order[y.flatten().long()[order].argsort(stable=True)]
    return order.argsort() % count


def _from_labels(labels: Any, rows: int) -> Tensor:
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    try:
        numbers = {label: number for number, label in enumerate(sorted(set(labels)))}
    except TypeError:
        numbers = {}
    if not numbers or len(labels) != rows or any(label != label for label in numbers):
        raise ClinicError(
            f"`folds` must be a number of folds, a fold for each of the {rows:,} rows with none "
            "missing, or a splitter from scikit-learn."
        )
    return torch.tensor([numbers[label] for label in labels], device="cpu")


def _from_splits(splits: Iterable[Any], rows: int) -> Tensor:
    folds, everything = torch.full((rows,), -1, device="cpu"), list(range(rows))
    for fold, pair in enumerate(splits):
        sides = [torch.as_tensor(side, device="cpu") for side in pair]
        sides = [s.nonzero()[:, 0] if s.dtype == torch.bool else s.long() for s in sides]
        is_whole = len(sides) == 2 and torch.cat(sides).sort().values.tolist() == everything
        if not is_whole or not len(sides[1]) or (folds[sides[1]] >= 0).any():
            folds[0] = -1
            break
        folds[sides[1]] = fold
    if (folds < 0).any():
        raise ClinicError(
            "The splits in `folds` must hold out each row once, and train on all the others, as "
            "KFold's do. For other splits, call `fit` for each, with `validation=`."
        )
    return folds
