"""Read safetensors from an open file: a length, a JSON header, then each tensor's bytes.

The library's own readers open a file by its name and map it, or else hold it in memory twice.
"""

import json
import math
import os
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from torchclinic._text import listed
from torchclinic.checkpoints import limits
from torchclinic.report import ClinicError

_DTYPES = {
    **{f"{kind[0].upper()}{n}": f"{kind}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)},
    **{"F16": "float16", "F32": "float32", "F64": "float64", "BF16": "bfloat16"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2": "float8_e5m2"},
    **{"F8_E5M2FNUZ": "float8_e5m2fnuz", "F8_E8M0": "float8_e8m0fnu", "F4": "float4_e2m1fn_x2"},
    **{"BOOL": "bool", "C64": "complex64"},
}


def read_safetensors(file: BinaryIO, path: Path, *, values: bool) -> dict[str, Tensor]:
    """By key, in alphabetical order. Without `values`, the tensors are on the meta device."""
    length = int.from_bytes(file.read(8), "little")
    limits.check_description(path, length)
    try:
        header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        limits.check_keys(path, len(header))
        tensors, position = {}, 0
        room = os.fstat(file.fileno()).st_size - 8 - length
        for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            shape, dtype = _form(entry, path)
            size = math.prod(shape) * dtype.itemsize
            if entry["data_offsets"] != [position, position + size] or position + size > room:
                raise ValueError(f"{key} is not where its header says")
            position += size
            if values and size:
                data = np.empty(size, np.uint8)
                if file.readinto(data) != size:  # type: ignore[attr-defined]
                    raise ValueError(f"{key} is cut short")
                tensors[key] = torch.from_numpy(data).view(dtype).reshape(shape)
            else:
                tensors[key] = torch.empty(shape, dtype=dtype, device="cpu" if values else "meta")
        if position != room:
            raise ValueError("its size is not what its header says")
    except MemoryError:
        raise limits.out_of_memory(path) from None
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ClinicError(
            f"{path} is truncated or damaged ({listed([error])}). Download or copy it again."
        ) from None
    return dict(sorted(tensors.items()))


def _form(entry: dict[str, Any], path: Path) -> tuple[list[int], torch.dtype]:
    shape, code = list(entry["shape"]), entry["dtype"]
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError("a shape is not a list of sizes")
    if code not in _DTYPES:
        raise ClinicError(
            f"{path} has tensors of the type {listed([code])}, which torch lacks. Use the library "
            "that wrote it, or download it again if it may be damaged."
        )
    if code == "F4":  # torch packs two into each entry
        shape[-1] //= 2
    return shape, getattr(torch, _DTYPES[code])
