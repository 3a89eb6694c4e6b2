"""Read the reader's own images, from a folder with a subfolder for each class."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from torchclinic.course.data.splits import Images, Split, assemble, hold_out
from torchclinic.report import ClinicError

_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}
_HELD_SHARE = 0.15


def read_folder(root: Path, size: int) -> Images:
    """Read `root/<class>/` or `root/<split>/<class>/`. A missing split is held out of training."""
    if size < 1:
        raise ClinicError(f"Images cannot be {size} pixels wide. Use a size of 1 or more.")
    folders = _split_folders(root)
    files = {split: _files_by_class(folder) for split, folder in folders.items()}
    classes = list(files["train"])
    if len(classes) < 2:
        raise ClinicError(
            f"Found images of {len(classes)} classes in {folders['train']}, and a classifier "
            "needs two. Make a subfolder for each class, as in photos/cat/1.jpg, photos/dog/2.jpg."
        )
    missing = [split for split in ("test", "validation") if split not in files]
    for name, paths in files["train"].items():
        if len(paths) <= len(missing):
            raise ClinicError(
                f"The class {name!r} has too few images ({len(paths)}) to spare one for "
                f"{' and one for '.join(missing)}. Add images, or remove its folder."
            )
    for split, by_class in files.items():
        if not by_class:
            raise ClinicError(
                f"{folders[split]} has no class subfolders with images. Sort its images by class, "
                "or move it away to have that split held out of the training images."
            )
        if unknown := sorted(by_class.keys() - classes):
            raise ClinicError(
                f"{folders[split]} has the classes {unknown}, which {folders['train']} lacks. "
                "Use the same folder names in every split."
            )

    splits = {split: _read_split(by_class, classes, size) for split, by_class in files.items()}
    for split in missing:
        splits["train"], splits[split] = hold_out(splits["train"], _HELD_SHARE)
    ordered = [splits["train"], splits["validation"], splits["test"]]
    return assemble(root.resolve().name, classes, ordered)


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in path.parts)


def _subfolders(folder: Path) -> list[Path]:
    children = (path for path in folder.iterdir() if path.is_dir())
    return sorted(path for path in children if not _is_hidden(path.relative_to(folder)))


def _split_folders(root: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for folder in _subfolders(root):
        split = _SPLIT_NAMES.get(folder.name.lower())
        # A "train" folder with no subfolders is a class: pictures of trains.
        if split is None or (split == "train" and not _subfolders(folder)):
            continue
        if split in found:
            raise ClinicError(
                f"{found[split]} and {folder} could both be the {split} split. Keep one of them."
            )
        found[split] = folder
    if "train" in found:
        return found
    if found and (root / "train").is_dir():
        raise ClinicError(
            f"{root / 'train'} has no class subfolders. Sort its images by class, as in "
            "train/cat/1.jpg, train/dog/2.jpg."
        )
    return {"train": root}


def _files_by_class(folder: Path) -> dict[str, list[Path]]:
    by_class = {
        subfolder.name: sorted(
            path
            for path in subfolder.rglob("*")
            if path.suffix.lower() in _SUFFIXES
            and path.is_file()
            and not _is_hidden(path.relative_to(subfolder))
        )
        for subfolder in _subfolders(folder)
    }
    return {name: paths for name, paths in by_class.items() if paths}


def _read_split(by_class: dict[str, list[Path]], classes: list[str], size: int) -> Split:
    pixels = np.stack([_read_image(path, size) for paths in by_class.values() for path in paths])
    labels = [classes.index(name) for name, paths in by_class.items() for _ in paths]
    return Split(torch.from_numpy(pixels).permute(0, 3, 1, 2), torch.tensor(labels))


def _read_image(path: Path, size: int) -> np.ndarray:
    try:
        with Image.open(path) as opened:
            opened.draft(None, (size, size))  # decodes a large JPEG at a fraction of the cost
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I;16"):  # `convert` would clip these to white
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            colour = image.convert("RGBA").convert("RGB")
            return np.asarray(ImageOps.fit(colour, (size, size)))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ClinicError(
            f"Cannot read the image {path} ({error}). Replace it or remove it."
        ) from None
