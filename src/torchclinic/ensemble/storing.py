"""The file that holds an ensemble: tensors and plain data, so `weights_only=True` opens it."""

import os
from pathlib import Path
from typing import Any

import torch

from torchclinic._files import replacing
from torchclinic.report import ClinicError

FORMAT, VERSION = "torchclinic.ensemble", 1
_PARTS = {"weights": dict, "best": dict, "moments": dict, "history": dict, "seed": int}


def write(path: str | os.PathLike[str], parts: dict[str, Any]) -> None:
    with replacing(Path(path)) as file:
        try:
            torch.save({"format": FORMAT, "version": VERSION, **parts}, file)
        except RuntimeError as error:  # torch's word for a full disk
            raise OSError(str(error).partition("\n")[0]) from error


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with Path(path).open("rb") as file:
            found = torch.load(file, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise ClinicError(f"Cannot read {path} ({error.strerror}). Check the path.") from None
    except Exception:
        found = None
    is_ours = isinstance(found, dict) and found.get("format") == FORMAT
    if is_ours and found.get("version") != VERSION:
        raise ClinicError(f"{path} was saved by a later Torch Clinic. Upgrade to open it.")
    if not is_ours or not all(isinstance(found.get(key), kind) for key, kind in _PARTS.items()):
        raise ClinicError(
            f"{path} is not a whole file from `Ensemble.save`. `torchclinic checkpoint inspect` "
            "says what it holds."
        )
    return found
