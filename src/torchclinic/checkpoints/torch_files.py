"""Read `torch.save`'s formats with `weights_only=True`, plus a short list of harmless metadata."""

import argparse
import datetime
import math
import pickle
import re
import threading
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np
import torch
from torch.torch_version import TorchVersion

from torchclinic._core.compat.state_dicts import NUMPY_ARRAYS, NUMPY_SCALARS
from torchclinic._text import listed
from torchclinic.checkpoints import limits
from torchclinic.checkpoints.meta_and_dtensors import GATHER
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
    **dict.fromkeys(NUMPY_ARRAYS, StoredArray),
    **dict.fromkeys(NUMPY_SCALARS, _scalar),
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


def read_zip(file: BinaryIO, path: Path, *, values: bool) -> Any:
    """The file's contents, on the CPU. Without `values`, its tensors are left unfilled."""
    description = _check_zip(file, path)
    if values or _needs_values(file, description):
        return _unpickle(file, path)
    with torch.serialization.skip_data():
        return _unpickle(file, path)


def read_legacy(file: BinaryIO, path: Path) -> Any:
    return _unpickle(file, path)


def _needs_values(file: BinaryIO, description: zipfile.ZipInfo) -> bool:
    """Sparse, quantized and nested tensors cannot be built from unfilled parts."""
    try:
        with zipfile.ZipFile(file) as archive:
            return bool(re.search(rb"(sparse_|q|nested_)tensor\n", archive.read(description)))
    except Exception:  # torch's own reader has the last word on what is damaged
        return True


def _check_zip(file: BinaryIO, path: Path) -> zipfile.ZipInfo:
    """Returns the member that describes the contents."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        raise ClinicError(
            f"{path} is truncated: the end of its zip is missing. Download or copy it again, or "
            "wait for its save to finish."
        ) from None
    if "constants.pkl" in members:
        raise ClinicError(
            f"{path} is a TorchScript program, and loading it would run its code. If you trust it, "
            "save `torch.jit.load(path).state_dict()` and load that."
        )
    if "data.pkl" not in members:
        raise ClinicError(f"{path} is a zip archive, but not one from `torch.save`. Unpack it.")
    if any(info.compress_type for name, info in members.items() if name.startswith("data/")):
        raise ClinicError(
            f"{path} has been packed again with compression, which `torch.save` never uses. Pack "
            "it with `zip -0`, or get the original file."
        )
    limits.check_keys(path, len(members))
    limits.check_description(path, members["data.pkl"].file_size)
    return members["data.pkl"]


def _unpickle(file: BinaryIO, path: Path) -> Any:
    file.seek(0)
    try:
        with _only_our_allowlist(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    except Exception as error:  # a damaged pickle can fail in nearly any way
        if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
            raise limits.out_of_memory(path) from None
        raise ClinicError(_explain(path, error)) from None


def _explain(path: Path, error: Exception) -> str:
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    if re.search(r"\bDTensor|ShardedTensor|torch\.distributed\.(tensor|_shard)\b", text):
        return (
            f"{path} holds DTensors or other sharded tensors, each only one process's share of a "
            f"weight, so it was not loaded. {GATHER}"
        )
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
