"""The file that `save` writes, and how other values become data that plain torch will load."""

import random
from argparse import Namespace
from collections import Counter, OrderedDict
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchclinic.checkpoints.unpickling import StoredArray
from torchclinic.report import ClinicError

MARKER, VERSION = "torchclinic_format", 1
_PARTS = {"model", "optimizer", "scheduler", "classes", "random", "extra"}
_TAG = "torchclinic_type"
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_DEEPEST = 48  # leaves room under the reader's limit for the levels around the value


def is_ours(root: Any, path: object) -> bool:
    if not isinstance(root, dict) or MARKER not in root:
        return False
    if type(root[MARKER]) is not int or root[MARKER] != VERSION:
        raise ClinicError(
            f"{path} is in a newer format than this Torch Clinic knows (it reads version "
            f"{VERSION}). Upgrade the package."
        )
    if lacking := sorted(_PARTS - root.keys()):
        raise ClinicError(
            f"{path} has been edited: it lacks {', '.join(lacking)}. Remove {MARKER!r} too, "
            "to have it read as an ordinary checkpoint."
        )
    return True


def encode(value: Any, where: str, depth: int = 0) -> Any:
    """`value` as what `torch.load(weights_only=True)` accepts. `decode` turns it back."""
    if depth > _DEEPEST:
        raise ClinicError(f"{where[:80]} is nested too deeply, or contains itself. Flatten it.")
    kind = type(value)
    if kind in _PLAIN or kind in (Tensor, nn.Parameter):
        return value
    if isinstance(value, np.generic) and value.dtype.kind in "biufcSU":
        return encode(value.item(), where, depth + 1)
    if isinstance(value, torch.torch_version.TorchVersion):
        return str(value)
    if kind is np.ndarray and value.dtype.kind in "biufcSU":
        data = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        return {_TAG: "array", "dtype": value.dtype.str, "shape": value.shape, "data": data}
    if isinstance(value, PurePath):
        return {_TAG: "path", "value": str(value)}
    if kind in (Namespace, SimpleNamespace):
        return {_TAG: kind.__name__, "value": encode(vars(value), where, depth + 2)}
    if isinstance(value, dict) and _TAG not in value:
        items = {
            _encode_key(key, where): encode(item, f"{where}[{key!r}]", depth + 1)
            for key, item in value.items()
        }
        return kind(items) if kind in (Counter, OrderedDict) else items
    if kind is set:
        return {_encode_key(item, where) for item in value}
    if kind in (list, tuple):
        return kind(encode(item, f"{where}[{i}]", depth + 1) for i, item in enumerate(value))
    raise ClinicError(
        f"{where} is a {kind.__name__}, which could only be loaded again by running code, so "
        "nothing was saved. Turn it into tensors, numbers, strings, lists or dictionaries."
    )


def _encode_key(key: Any, where: str) -> Any:
    encoded = encode(key, f"A key of {where}")
    try:
        hash(encoded)
    except TypeError:
        raise ClinicError(f"{where} has the key {key!r}. Use strings or numbers as keys.") from None
    return encoded


def decode(value: Any, memo: dict[int, Any] | None = None) -> Any:
    """A copy of a value from any checkpoint, in real types, that no longer depends on the file."""
    memo = {} if memo is None else memo
    if id(value) not in memo:
        memo[id(value)] = _decode(value, memo)
    return memo[id(value)]


def _decode(value: Any, memo: dict[int, Any]) -> Any:
    kind = type(value)
    if isinstance(value, Tensor):
        return value.detach().clone()
    if kind is StoredArray:
        return value.array
    if kind in (list, tuple):
        return kind(decode(item, memo) for item in value)
    if kind in (Namespace, SimpleNamespace):
        return kind(**decode(vars(value), memo))
    if not isinstance(value, dict):
        return value
    items = {key: decode(item, memo) for key, item in value.items()}
    match items.get(_TAG):
        case "path":
            return Path(items["value"])
        case "Namespace":
            return Namespace(**items["value"])
        case "SimpleNamespace":
            return SimpleNamespace(**items["value"])
        case "array":  # frombuffer refuses object dtypes
            return np.frombuffer(items["data"].numpy(), items["dtype"]).reshape(items["shape"])
    return kind(items)


def random_state() -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
    }


def set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
