"""NumPy arrays and pandas tables, as tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchclinic._core.containers import tensors_in
from torchclinic._text import listed
from torchclinic.report import ClinicError


def is_array(value: Any) -> bool:
    return not isinstance(value, Tensor) and hasattr(value, "__array__") and np.ndim(value) > 0


def columns_of(x: Any) -> list[str] | None:
    return list(map(str, x.columns)) if is_array(x) and hasattr(x, "columns") else None


def in_order(name: str, x: Any, columns: list[str] | None) -> Any:
    """A table's columns in the order of training, since the members know them only by place."""
    if columns is None or (found := columns_of(x)) is None or found == columns:
        return x
    if sorted(found) == sorted(columns) and len(set(found)) == len(found):
        return x[[x.columns[found.index(column)] for column in columns]]
    raise ClinicError(
        f"{name} does not have the columns that the ensemble was trained on. They differ in "
        f"{listed(sorted({*found} ^ {*columns}) or found)}. Give the same columns, or "
        "`.to_numpy()` to match them by place."
    )


def input_dtype(module: nn.Module) -> torch.dtype:
    """That of its first real parameter: a complex one is most often deep inside."""
    dtypes = [parameter.dtype for parameter in module.parameters()]
    return next((dtype for dtype in dtypes if dtype.is_floating_point), dtypes[0])


def as_tensor(name: str, array: Any, dtype: torch.dtype) -> Tensor:
    """A copy. Floats get this dtype, and whole numbers and booleans become int64."""
    kinds = [array.dtype] if hasattr(array, "dtype") else list(array.dtypes)
    is_number = [getattr(kind, "kind", "f") in "biufc" for kind in kinds]
    if not all(is_number):
        names = [c for c, good in zip(columns_of(array) or (), is_number, strict=False) if not good]
        raise ClinicError(
            f"{name} holds {listed(sorted({str(k) for k in kinds if k.kind not in 'biufc'}))}"
            f"{f' in {listed(names)}' if names else ''}, and a model takes numbers. Convert "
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
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def as_tensors(name: str, x: Any, dtype: torch.dtype) -> Any:
    """`x`, or the entries of a plain tuple, list or dictionary. What all rows share is left."""
    if is_array(x):
        return as_tensor(name, x, dtype)
    if type(x) not in (tuple, list, dict):
        return x
    rows = next((tensor.shape[:1] for tensor in tensors_in(x)), None)

    def converted(entry: Any) -> Any:
        has_rows = is_array(entry) and (rows is None or rows == (len(entry),) != (1,))
        return as_tensor(name, entry, dtype) if has_rows else entry

    if isinstance(x, dict):
        return {key: converted(entry) for key, entry in x.items()}
    return type(x)(map(converted, x))
