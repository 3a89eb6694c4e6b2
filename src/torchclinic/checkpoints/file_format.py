"""The file that `save` writes, and how other values become data that plain torch will load."""

from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Hashable
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchclinic._core.tensors import has_values, memory_of
from torchclinic.checkpoints.meta_and_dtensors import refuse_dtensors
from torchclinic.checkpoints.torch_files import StoredArray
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


class Encoder:
    """Turns values into what `torch.load(weights_only=True)` opens on any machine.

    `decode` turns them back. Tensors that are tied stay so, across all of one encoder's calls.
    """

    def __init__(self) -> None:
        # The original is kept too, or another tensor could take its address.
        self._moved: dict[Hashable, tuple[Tensor, Tensor]] = {}

    def encode(self, value: Any, where: str, depth: int = 0) -> Any:
        if depth > _DEEPEST:
            raise ClinicError(f"{where[:80]} is nested too deeply, or contains itself. Flatten it.")
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind in (Tensor, nn.Parameter):
            return self._on_cpu(value)
        if isinstance(value, np.generic) and value.dtype.kind in "biufcSU":
            return self.encode(value.item(), where, depth + 1)
        if isinstance(value, torch.torch_version.TorchVersion):
            return str(value)
        if kind is np.ndarray and value.dtype.kind in "biufcSU":
            data = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
            return {_TAG: "array", "dtype": value.dtype.str, "shape": value.shape, "data": data}
        if isinstance(value, PurePath):
            return {_TAG: "path", "value": str(value)}
        if kind in (Namespace, SimpleNamespace):
            return {_TAG: kind.__name__, "value": self.encode(vars(value), where, depth + 2)}
        if isinstance(value, dict) and _TAG not in value:
            items = {
                self._key(key, where): self.encode(item, f"{where}[{key!r}]", depth + 1)
                for key, item in value.items()
            }
            return kind(items) if kind in (Counter, OrderedDict) else items
        if kind is set:
            return {self._key(item, where) for item in value}
        if kind in (list, tuple):
            return kind(self.encode(v, f"{where}[{i}]", depth + 1) for i, v in enumerate(value))
        refuse_dtensors({where: value}, "saved")
        raise ClinicError(
            f"{where} is a {kind.__name__}, which could only be loaded again by running code, so "
            "nothing was saved. Turn it into tensors, numbers, strings, lists or dictionaries."
        )

    def _on_cpu(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu or not has_values(tensor):
            return tensor
        if (place := memory_of(tensor)) not in self._moved:
            self._moved[place] = tensor, tensor.detach().cpu()
        return self._moved[place][1]

    def _key(self, key: Any, where: str) -> Any:
        encoded = self.encode(key, f"A key of {where}")
        try:
            hash(encoded)
        except TypeError:
            raise ClinicError(
                f"{where} has the key {key!r}. Use strings or numbers as keys."
            ) from None
        return encoded


def decode(value: Any, memo: dict[int, Any] | None = None) -> Any:
    """A value from any checkpoint, in real types."""
    memo = {} if memo is None else memo
    if id(value) not in memo:
        memo[id(value)] = _decode(value, memo)
    return memo[id(value)]


def _decode(value: Any, memo: dict[int, Any]) -> Any:
    kind = type(value)
    if isinstance(value, Tensor):
        return value.detach()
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
