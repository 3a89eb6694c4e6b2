"""Stage 1 of `load`: open each file once, tell its format by its first bytes, and read it.

The result is in memory, and owes nothing more to the file.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from torchclinic._core.files import PathLike, as_path, decode_text, reading
from torchclinic._text import listed
from torchclinic.checkpoints import limits, shards
from torchclinic.checkpoints.changing_files import one_save, opened
from torchclinic.checkpoints.safetensors_files import read_safetensors
from torchclinic.checkpoints.torch_files import read_legacy, read_zip
from torchclinic.report import ClinicError

_AGAIN = "Download or copy it again."
_MIXED = "They are probably from different saves. Download them all again."


@dataclass(frozen=True)
class Stored:
    """What a checkpoint holds. `format` is "zip", "legacy", "safetensors" or "shards"."""

    path: Path
    format: str
    root: Any


def read(path: PathLike, *, values: bool = True) -> Stored:
    """Without `values`, only the tensors' shapes, dtypes and ties can be relied on."""
    path = as_path(path)
    with reading(path):
        chosen = shards.in_folder(path) if path.is_dir() else path
    if isinstance(chosen, list):
        with one_save(path, chosen):
            return Stored(path, "shards", _join(chosen, (), path, values))
    with opened(chosen) as file:
        if (kind := _format(file, chosen)) != "index":
            return Stored(path, kind, _parse(file, chosen, kind, values))
        limits.check_description(chosen, os.fstat(file.fileno()).st_size)
        paths, keys = shards.in_index(file.read(), chosen)
        with one_save(chosen, [chosen, *paths]):
            return Stored(path, "shards", _join(paths, keys, chosen, values))


def _format(file: BinaryIO, path: Path) -> str:
    head = file.read(512)
    file.seek(0)
    if not head:
        raise ClinicError(f"{path} is empty: its save or download has not finished. {_AGAIN}")
    if head.startswith(b"PK\x03\x04"):
        return "zip"
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        return "safetensors"
    if head.startswith(b"\x80"):
        return "legacy"
    text = decode_text(head).lstrip()
    if text.startswith("{"):
        return "index"
    if text.startswith("version https://git-lfs"):
        raise ClinicError(
            f"{path} is a Git LFS pointer, not the checkpoint that it stands for. Run "
            "`git lfs pull` in its repository."
        )
    if text.startswith("<"):
        raise ClinicError(
            f"{path} is an HTML page, not a checkpoint. The download probably met a login, an "
            "error or a preview page. Fetch it from the direct link to the file."
        )
    raise ClinicError(
        f"{path} is not a checkpoint: it starts with {head[:12]!r}. If it is compressed, unpack it."
    )


def _parse(file: BinaryIO, path: Path, kind: str, values: bool) -> Any:
    if kind == "legacy":
        return read_legacy(file, path)
    return (read_zip if kind == "zip" else read_safetensors)(file, path, values=values)


def _join(paths: list[Path], keys: Sequence[str], origin: Path, values: bool) -> dict[str, Any]:
    joined: dict[str, Any] = {}
    for shard in paths:
        with opened(shard) as file:
            kind = _format(file, shard)
            part = None if kind == "index" else _parse(file, shard, kind, values)
        if not isinstance(part, dict):
            raise ClinicError(f"The shard {shard} holds no state dict. {_AGAIN}")
        if twice := [key for key in part if key in joined]:
            raise ClinicError(f"Two shards of {origin} hold {listed(twice)}. {_MIXED}")
        joined.update(part)
        limits.check_keys(origin, len(joined))
    if absent := [key for key in keys if key not in joined]:
        raise ClinicError(f"{origin} lists keys that its shards lack: {listed(absent)}. {_MIXED}")
    return joined
