"""Tell which files make up a checkpoint that is a folder, or an index of shards."""

import json
import os
import re
from pathlib import Path, PureWindowsPath

from torchclinic._core.files import decode_text
from torchclinic._text import counted, listed
from torchclinic.checkpoints import limits
from torchclinic.report import ClinicError

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_NUMBERED = re.compile(r"(.*)-\d+-of-(\d+)(\.\w+)")


def in_folder(folder: Path) -> Path | list[Path]:
    """Its index, else its numbered shards, else its only checkpoint."""
    files = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    indexes = [path for path in files if path.name.endswith(".index.json")]
    choices = indexes or [path for path in files if path.suffix in _WEIGHT_SUFFIXES]
    # Model hubs ship the same weights in two formats, under these names.
    for usual in ("model.safetensors", "pytorch_model.bin"):
        if found := [path for path in choices if path.name in (usual, f"{usual}.index.json")]:
            return found[0]
    numbered = {m and m.groups() for m in (_NUMBERED.fullmatch(path.name) for path in choices)}
    if len(numbered) == 1 and (series := numbered.pop()):
        if len(choices) != int(series[1]):
            raise ClinicError(
                f"A shard is missing from {folder}: it has {len(choices)} of {int(series[1])}. "
                "Download the rest."
            )
        return choices
    if len(choices) == 1:
        return choices[0]
    raise ClinicError(
        f"{folder} is a folder with {counted(len(choices), 'checkpoint')}"
        f"{f' ({listed(path.name for path in choices)})' if choices else ''}. Name one file."
    )


def in_index(data: bytes, index: Path) -> tuple[list[Path], list[str]]:
    """The shards that an index names, and the keys that it says they have."""
    try:
        weight_map = json.loads(decode_text(data)).get("weight_map")
    except (ValueError, RecursionError) as error:
        raise ClinicError(
            f"{index} is truncated or not JSON ({error}). Download or copy it again."
        ) from None
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise ClinicError(
            f'{index} is JSON, but not a shard index: it has no "weight_map" from keys to files. '
            "Give the weights themselves, or the file whose name ends in .index.json."
        )
    limits.check_keys(index, len(names))
    paths = dict.fromkeys(_shard(index, name) for name in dict.fromkeys(names))
    return list(paths), list(weight_map)


def _shard(index: Path, name: str) -> Path:
    spelt, path = PureWindowsPath(name), index.parent / name  # it understands both kinds of slash
    inside = name.isprintable() and not spelt.anchor and ".." not in spelt.parts
    if inside:
        # In Hugging Face's cache, the index and its shards are all links into one other folder.
        real = Path(os.path.realpath(path))
        inside = (
            real.is_relative_to(index.parent.resolve()) or real.parent == index.resolve().parent
        )
    if not inside:
        raise ClinicError(
            f"{index} names a file outside its folder, {listed([name])}, so nothing was read. "
            "Shards must lie beside their index."
        )
    if not path.exists():
        raise ClinicError(
            f"The shard {listed([name])} is missing from {index.parent}. Download it."
        )
    return path
