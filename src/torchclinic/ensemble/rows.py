"""Count, pick and check the rows of `x`, which is a tensor or a container of tensors."""

from typing import Any

import numpy as np
from torch import Tensor

from torchclinic._core.containers import ATOMS, map_tensors, tensors_in, walk
from torchclinic._text import listed
from torchclinic.report import ClinicError


def take(x: Any, rows: Tensor | slice) -> Any:
    """A copy of these rows, which `forward` may change."""
    if isinstance(rows, slice):
        return map_tensors(lambda tensor: tensor[rows].clone(), x)
    return x[rows] if isinstance(x, Tensor) else map_tensors(lambda tensor: tensor[rows], x)


def count_rows(name: str, x: Any) -> int:
    """Refuses an `x` that `take` could not divide."""
    shapes = [tensor.shape for tensor in tensors_in(x)]
    if not shapes:
        raise ClinicError(
            f"{name} is a {type(x).__name__}, but must be one tensor, array or table with a row "
            "for each sample, or a container of such. Convert a list with `np.array`."
        )
    if not shapes[0] or any(shape[:1] != shapes[0][:1] for shape in shapes):
        raise ClinicError(
            f"{name} holds tensors of {listed([list(shape) for shape in shapes])}, but each needs "
            "one row for each sample. Put the samples first, and pad sequences. Keep what all "
            "samples share in the members, as a buffer."
        )
    if any(_has_plain_rows(held, shapes[0][0]) for held in walk(x)):
        raise ClinicError(
            f"{name} holds a list or an array with an entry for each sample, which would not be "
            "shuffled or divided with the tensors. Make it a tensor, or take it out."
        )
    return shapes[0][0]


def _has_plain_rows(held: Any, rows: int) -> bool:
    if isinstance(held, np.ndarray):
        return rows > 1 and held.shape[:1] == (rows,)
    is_column = type(held) in (list, tuple) and 1 < len(held) == rows
    return is_column and all(type(entry) in ATOMS for entry in held)
