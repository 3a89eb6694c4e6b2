"""The file that holds an ensemble: tensors and plain data, so `weights_only=True` opens it."""

from contextlib import suppress
from typing import Any

import torch

from torchclinic._core.containers import map_tensors
from torchclinic._core.files import PathLike, as_path, reading, write_torch
from torchclinic.ensemble.history import History
from torchclinic.report import ClinicError

FORMAT, VERSION = "torchclinic.ensemble", 1
_PARTS = {"weights": dict, "best": dict, "moments": dict, "history": dict, "seed": int}


def write(path: PathLike, parts: dict[str, Any]) -> None:
    """Tensors are saved from the CPU, so that the file opens on a machine without their device."""
    history = dict(vars(parts["history"]))
    # Apart from the history, so that a reader which knows no metrics still opens the file.
    metrics = {key: history.pop(key) for key in ("validation_metric", "best_metric")}
    parts = {**parts, "history": history, "metrics": metrics}
    on_cpu = map_tensors(lambda tensor: tensor.detach().cpu(), parts)
    write_torch({"format": FORMAT, "version": VERSION, **on_cpu}, as_path(path))


def read(path: PathLike) -> dict[str, Any]:
    """The parts that were written, with a `History` under "history"."""
    with reading(path), as_path(path).open("rb") as file:
        try:
            found = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:
            found = None
    is_ours = isinstance(found, dict) and found.get("format") == FORMAT
    if is_ours and found.get("version") != VERSION:
        raise ClinicError(f"{path} was saved by a later Torch Clinic. Upgrade to open it.")
    if is_ours and all(isinstance(found.get(key), kind) for key, kind in _PARTS.items()):
        with suppress(TypeError, ValueError):
            return {**found, "history": History(**found["history"], **found.get("metrics", {}))}
    raise ClinicError(
        f"{path} is not a whole file from `Ensemble.save`. `torchclinic checkpoint inspect` "
        "says what it holds."
    )
