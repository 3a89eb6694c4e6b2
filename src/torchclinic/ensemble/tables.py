"""NumPy arrays and pandas tables, as tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchclinic._core.containers import tensors_in
from torchclinic._text import listed
from torchclinic.report import ClinicError

# The column names of each table in x, by its key. A table that is all of x has the key "".
Columns = dict[str, list[str]]


def is_array(value: Any) -> bool:
    return not isinstance(value, Tensor) and hasattr(value, "__array__") and np.ndim(value) > 0


def _names(table: Any) -> list[str] | None:
    return list(map(str, table.columns)) if is_array(table) and hasattr(table, "columns") else None


def _entries(x: Any) -> dict[Any, Any]:
    return x if type(x) is dict else dict(enumerate(x)) if type(x) in (tuple, list) else {"": x}


def _with_entries(x: Any, change: Callable[[Any, Any], Any]) -> Any:
    changed = {key: change(key, entry) for key, entry in _entries(x).items()}
    if type(x) in (tuple, list):
        return type(x)(changed.values())
    return changed if type(x) is dict else changed[""]


def has_arrays_only(x: Any) -> bool:
    others = [entry for entry in _entries(x).values() if not is_array(entry)]
    return len(others) < len(_entries(x)) and not list(tensors_in(others))


def columns_of(x: Any) -> Columns:
    return {str(key): names for key, entry in _entries(x).items() if (names := _names(entry))}


def in_order(name: str, x: Any, columns: Columns) -> Any:
    """Tables' columns in the order of training, since the members know them only by place."""

    def ordered(key: Any, table: Any) -> Any:
        if not (wanted := columns.get(str(key))) or not is_array(table):
            return table
        labels = list(getattr(table, "columns", getattr(table, "index", ())))  # a Series is a row
        if (found := list(map(str, labels))) == wanted:
            return table
        if sorted(found) == sorted(wanted) and len(set(found)) == len(found):
            return table[[labels[found.index(column)] for column in wanted]]
        if _names(table) is None:
            return table
        raise ClinicError(
            f"{name} does not have the columns that the ensemble was trained on. They differ in "
            f"{listed(sorted({*found} ^ {*wanted}) or found)}. Give the same columns, or "
            "`.to_numpy()` to match them by place."
        )

    return _with_entries(x, ordered) if columns else x


def input_dtype(module: nn.Module) -> torch.dtype:
    """That of its first real parameter: a complex one is most often deep inside."""
    dtypes = [parameter.dtype for parameter in module.parameters()]
    return next((dtype for dtype in dtypes if dtype.is_floating_point), dtypes[0])


def as_tensor(name: str, array: Any, dtype: torch.dtype) -> Tensor:
    """A copy. Floats get this dtype, and whole numbers and booleans become int64."""
    if isinstance(array, np.ndarray) and array.dtype == object:  # as a mixed table's `to_numpy()`
        is_plain = all(
            isinstance(entry, int | float | np.number | np.bool_) for entry in array.flat
        )
        array = array.astype(float) if is_plain else array
    kinds = [array.dtype] if hasattr(array, "dtype") else list(array.dtypes)
    if others := [i for i, kind in enumerate(kinds) if getattr(kind, "kind", "f") not in "biufc"]:
        held = {"text" if kinds[i].kind in "US" else str(kinds[i]) for i in others}
        where = f" in {listed([names[i] for i in others])}" if (names := _names(array)) else ""
        raise ClinicError(
            f"{name} holds {listed(sorted(held))}{where}, and a model takes numbers. Convert "
            "numbers with `.astype(float)`, and encode categories, as `pd.get_dummies` or "
            "`.cat.codes` does."
        )
    letters = {getattr(kind, "kind", "f") for kind in kinds}
    if np.ma.is_masked(array):
        array, letters = array.astype(float).filled(np.nan), {"f"}
    elif hasattr(array, "isna") and array.isna().to_numpy().any():
        array, letters = array.astype(float), {"f"}
    wide = complex if "c" in letters else float if "f" in letters else np.int64
    tensor = torch.from_numpy(np.array(array, wide, order="C"))
    if tensor.is_complex():
        return tensor.to(torch.promote_types(dtype, torch.complex64))
    if (
        tensor.is_floating_point()
        and (tensor.isfinite() & (tensor.abs() > torch.finfo(dtype).max)).any()
    ):
        raise ClinicError(f"{name} holds numbers that are too large for {dtype}. Scale them first.")
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def gaps_in(x: Any) -> list[str]:
    """The columns of its tables that have missing values."""
    tables = [table for table in _entries(x).values() if _names(table) and hasattr(table, "isna")]
    return [str(name) for table in tables for name, gap in table.isna().any().items() if gap]


def as_tensors(name: str, x: Any, dtype: torch.dtype) -> Any:
    """`x`, or the entries of a plain tuple, list or dictionary. What all rows share is left."""
    rows = None if is_array(x) else next((t.shape[:1] for t in tensors_in(x)), None)

    def converted(_: Any, entry: Any) -> Any:
        has_rows = is_array(entry) and (rows is None or rows == (len(entry),) != (1,))
        return as_tensor(name, entry, dtype) if has_rows else entry

    return _with_entries(x, converted) if any(map(is_array, _entries(x).values())) else x
