"""Tell what a file is from its first bytes, and read it or say why not."""

import json
import os
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from torchclinic._text import counted, format_bytes, listed
from torchclinic.checkpoints.unpickling import unpickle
from torchclinic.report import ClinicError

PathLike = str | os.PathLike[str]

# The largest public models have about 150,000 tensors, and describe them in under 20 MB.
MAX_KEYS = 500_000
MAX_DESCRIPTION_BYTES = 64 * 2**20
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_NUMBERED = re.compile(r"(.*)-\d+-of-(\d+)(\.\w+)")
_AGAIN = "Download or copy it again."


@dataclass(frozen=True)
class Stored:
    """What a checkpoint holds. `format` is "zip", "legacy", "safetensors" or "shards"."""

    contents: Any
    format: str


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ClinicError(f"Expected the path of a checkpoint, not a {type(path).__name__}.")
    return Path(path).expanduser()


def read(path: PathLike) -> Stored:
    path = as_path(path)
    try:
        return _read_folder(path) if path.is_dir() else _read_file(path)
    except OSError as error:
        raise ClinicError(f"Cannot read {path} ({error.strerror}). Check the path.") from None


def too_many_keys(path: object) -> ClinicError:
    return ClinicError(
        f"{path} has more than {MAX_KEYS:,} keys, far more than any real model. It is probably "
        "not a checkpoint. If it is, save the weights in a file of their own."
    )


def _read_file(path: Path, *, is_shard: bool = False) -> Stored:
    if path.exists() and not path.is_file():
        raise ClinicError(f"{path} is not a regular file. Give the path of a checkpoint.")
    with path.open("rb") as file:
        head = file.read(512)
    text = head.decode("utf-16" if head[:2] == b"\xff\xfe" else "utf-8-sig", "replace").lstrip()
    if not head:
        raise ClinicError(f"{path} is empty: its save or download never finished. {_AGAIN}")
    if head.startswith(b"PK\x03\x04"):
        _check_zip(path)
        return Stored(unpickle(path, zipped=True), "zip")
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        return Stored(_read_safetensors(path), "safetensors")
    if head.startswith(b"\x80"):
        return Stored(unpickle(path, zipped=False), "legacy")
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
    if text.startswith("{") and not is_shard:
        return _read_index(path)
    raise ClinicError(
        f"{path} is not a checkpoint: it starts with {head[:12]!r}. If it is compressed, unpack it."
    )


def _check_zip(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        raise ClinicError(f"{path} is truncated: the end of its zip is missing. {_AGAIN}") from None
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
    if len(members) > MAX_KEYS:
        raise too_many_keys(path)
    _check_description(path, members["data.pkl"].file_size)


def _check_description(path: Path, size: int) -> None:
    if size > MAX_DESCRIPTION_BYTES:
        raise ClinicError(
            f"{path} has {format_bytes(size)} of keys and metadata, and the limit is "
            f"{format_bytes(MAX_DESCRIPTION_BYTES)}. Save the weights in a file of their own."
        )


def _read_safetensors(path: Path) -> dict[str, Any]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="pt") as file:
            keys = file.keys()
            if len(keys) > MAX_KEYS:
                raise too_many_keys(path)
            return {key: file.get_tensor(key) for key in keys}
    except (SafetensorError, RuntimeError) as error:
        raise ClinicError(f"{path} is truncated or damaged ({listed([error])}). {_AGAIN}") from None


def _read_folder(folder: Path) -> Stored:
    """Its index, else its numbered shards, else its only checkpoint."""
    files = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    indexes = [path for path in files if path.name.endswith(".index.json")]
    weights = [path for path in files if path.suffix in _WEIGHT_SUFFIXES]
    choices = indexes or weights
    # Model hubs ship the same weights in two formats, under these names.
    for usual in ("model.safetensors", "pytorch_model.bin"):
        if found := [path for path in choices if path.name in (usual, f"{usual}.index.json")]:
            return _read_file(found[0])
    numbered = {m and m.groups() for m in (_NUMBERED.fullmatch(path.name) for path in choices)}
    if len(numbered) == 1 and (series := numbered.pop()):
        if len(choices) != int(series[1]):
            raise ClinicError(
                f"A shard is missing from {folder}: it has {len(choices)} of {int(series[1])}. "
                "Download the rest."
            )
        return _join(choices, folder)
    if len(choices) == 1:
        return _read_file(choices[0])
    raise ClinicError(
        f"{folder} is a folder with {counted(len(choices), 'checkpoint')}"
        f"{f' ({listed(path.name for path in choices)})' if choices else ''}. Name one file."
    )


def _read_index(index: Path) -> Stored:
    _check_description(index, index.stat().st_size)
    try:
        weight_map = json.loads(index.read_bytes()).get("weight_map")
    except (ValueError, RecursionError) as error:
        raise ClinicError(f"{index} is truncated or not JSON ({error}). {_AGAIN}") from None
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise ClinicError(
            f'{index} is JSON, but not a shard index: it has no "weight_map" from keys to files. '
            "Give the weights themselves, or the file whose name ends in .index.json."
        )
    if len(names) > MAX_KEYS:
        raise too_many_keys(index)
    stored = _join(list(dict.fromkeys(_shard(index, name) for name in dict.fromkeys(names))), index)
    if absent := [key for key in weight_map if key not in stored.contents]:
        raise ClinicError(
            f"{index} lists keys that its shards lack: {listed(absent)}. The files are probably "
            "from different saves. Download them all again."
        )
    return stored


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


def _join(shards: list[Path], origin: Path) -> Stored:
    joined: dict[str, Any] = {}
    for shard in shards:
        part = _read_file(shard, is_shard=True).contents
        if not isinstance(part, dict):
            raise ClinicError(f"The shard {shard} holds no state dict. {_AGAIN}")
        if twice := [key for key in part if key in joined]:
            raise ClinicError(
                f"Two shards of {origin} hold {listed(twice)}. They are probably from different "
                "saves. Download them all again."
            )
        joined.update(part)
        if len(joined) > MAX_KEYS:
            raise too_many_keys(origin)
    return Stored(joined, "shards")
