"""Open torch's pickle formats with `weights_only=True`, plus a short list of harmless metadata."""

import argparse
import datetime
import math
import pickle
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.torch_version import TorchVersion

from torchclinic._text import listed
from torchclinic.report import ClinicError

_allowlist_lock = threading.Lock()


# NumPy's own constructors are not allowed: given an object dtype, they would treat bytes from the
# file as pointers. These stand-ins only record what the file says.
class _DType:
    def __init__(self, code: object = None, *_: object) -> None:
        self.code, self.byte_order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]

    def parse(self, data: object) -> Any:
        spelling = f"{self.byte_order}{self.code}"
        if not re.fullmatch(r"[<>=|][biufcSU]\d{1,6}", spelling) or not isinstance(data, bytes):
            raise pickle.UnpicklingError("Unsupported global: GLOBAL numpy.object_")
        return np.frombuffer(data, spelling) if data else np.empty(0, spelling)


class StoredArray:
    """A NumPy array from a file. `array` is the real one."""

    def __init__(self, *_: object) -> None:
        self.array = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, shape, dtype, fortran, data = state
        flat = _DType.parse(dtype, data)
        if math.prod(shape) != flat.size:
            raise ValueError("an array's shape does not match its data")
        self.array = flat.reshape(shape, order="F" if fortran else "C").copy(order="K")


def _scalar(dtype: _DType, data: bytes) -> Any:
    return _DType.parse(dtype, data)[0] if data else ""


def _posix_path(*parts: str) -> PurePosixPath | Path:
    return Path(*parts) if isinstance(Path(), PurePosixPath) else PurePosixPath(*parts)


def _plain_dict(*_factory: object) -> dict[Any, Any]:
    return {}


def _inert(*_: object) -> None:
    """For names that files mention only as arguments, such as a defaultdict's `list`."""


_ALLOWED: dict[str, Any] = {
    "argparse.Namespace": argparse.Namespace,
    "types.SimpleNamespace": SimpleNamespace,
    "collections.defaultdict": _plain_dict,
    "datetime.date": datetime.date,
    "datetime.datetime": datetime.datetime,
    "datetime.timedelta": datetime.timedelta,
    "datetime.timezone": datetime.timezone,
    "torch.torch_version.TorchVersion": TorchVersion,
    "numpy.dtype": _DType,
    "numpy.ndarray": _inert,
    **{f"builtins.{name}": _inert for name in ("dict", "float", "int", "list")},
    "builtins.bytes": lambda: b"",  # how pickle's protocol 2 spells an empty one
    **{f"numpy.{core}.multiarray._reconstruct": StoredArray for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray.scalar": _scalar for core in ("core", "_core")},
    **{
        f"{module}.{pure}{kind}": build
        for module in ("pathlib", "pathlib._local")
        for pure in ("", "Pure")
        for kind, build in (("PosixPath", _posix_path), ("WindowsPath", PureWindowsPath))
    },
    **{
        f"{module}.AttributeDict": dict
        for module in (
            "lightning.fabric.utilities.data",
            "lightning_fabric.utilities.data",
            "lightning.pytorch.utilities.parsing",
            "pytorch_lightning.utilities.parsing",
        )
    },
}


@contextmanager
def _only_our_allowlist() -> Iterator[None]:
    """Whatever else this process has allowed is set aside, and put back afterwards."""
    with _allowlist_lock:
        theirs = torch.serialization.get_safe_globals()
        torch.serialization.clear_safe_globals()
        try:
            torch.serialization.add_safe_globals([(item, name) for name, item in _ALLOWED.items()])
            yield
        finally:
            torch.serialization.clear_safe_globals()
            torch.serialization.add_safe_globals(theirs)


def unpickle(path: Path, *, zipped: bool) -> Any:
    """The file's contents, on the CPU. A zip's tensors are mapped, and read only when used."""
    # Given a name that ends in .safetensors, torch would believe the name.
    mapped = zipped and path.suffix != ".safetensors"
    try:
        with _only_our_allowlist(), warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")
            source = str(path) if mapped else file
            return torch.load(source, map_location="cpu", weights_only=True, mmap=mapped)
    except Exception as error:  # a damaged pickle can fail in nearly any way
        raise ClinicError(_explain(path, error)) from None


def _explain(path: Path, error: Exception) -> str:
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    if found := re.search(r"GLOBAL (\S+)", text):
        return (
            f"{path} holds an object of {listed([found[1]])}, and loading that could run code, so "
            "it was not loaded. If you trust the file, open it where it was made, and save only "
            "the weights: `torch.save(model.state_dict(), path)`."
        )
    if re.search(r"Unsupported operand (149|14[0-8]|15[0-2])\b", text):
        return (
            f"{path} was written with pickle protocol 4 or later, which torch cannot read safely. "
            "Save it again with `torch.save` and its default protocol."
        )
    detail = text.partition("WeightsUnpickler error:")[2].strip() or text
    reason = listed([detail.split("\n")[0] or type(error).__name__])
    return f"{path} is truncated or damaged ({reason}). Download or copy it again."
