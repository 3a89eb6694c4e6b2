"""Turn a result into data that any JSON reader accepts."""

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from torchclinic._core.containers import parts
from torchclinic._core.tensors import has_values


def plain_data(value: Any, _around: tuple[int, ...] = ()) -> Any:
    """Tensors become lists, objects dictionaries, and NaN and infinity "nan", "inf" and "-inf"."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    elif isinstance(value, Tensor) and has_values(value):
        value = (value.dequantize() if value.is_quantized else value.to_dense()).tolist()
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if id(value) in _around:
        return "..."
    around = (*_around, id(value))
    if isinstance(value, list | tuple | set | frozenset):
        return [plain_data(item, around) for item in value]
    held = [] if isinstance(value, os.PathLike) else parts(value)
    if held or isinstance(value, Mapping):
        return {str(key): plain_data(item, around) for key, item in held}
    return str(value)
