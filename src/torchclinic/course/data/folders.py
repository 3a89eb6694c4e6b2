"""Read the reader's own images, from a folder with a subfolder for each class."""

from pathlib import Path

import torch

from torchclinic._text import printable
from torchclinic.course.data.layouts import FilesByClass, files_by_split
from torchclinic.course.data.pixels import read_pixels
from torchclinic.course.data.splits import Images, Split, assemble, hold_out
from torchclinic.report import ClinicError

_HELD_SHARE = 0.15


def read_folder(root: Path, size: int) -> Images:
    """Read `root/<class>/` or `root/<split>/<class>/`. A missing split is held out of training."""
    files = files_by_split(root)
    classes = list(files["train"])
    missing = [split for split in ("test", "validation") if split not in files]
    _check_classes(root, files, missing)

    rows = [(s, name, path) for s in files for name, paths in files[s].items() for path in paths]
    x = torch.from_numpy(read_pixels([path for *_, path in rows], size)).permute(0, 3, 1, 2)
    y = torch.tensor([classes.index(name) for _, name, _ in rows])
    counts = [sum(map(len, by_class.values())) for by_class in files.values()]
    splits = dict(zip(files, map(Split, x.split(counts), y.split(counts)), strict=True))
    for split in missing:
        splits["train"], splits[split] = hold_out(splits["train"], _HELD_SHARE)
    ordered = [splits["train"], splits["validation"], splits["test"]]
    return assemble(printable(root.resolve().name), classes, ordered)


def _check_classes(root: Path, files: dict[str, FilesByClass], missing: list[str]) -> None:
    if len(files["train"]) < 2:
        raise ClinicError(
            f"Found training images of {len(files['train'])} classes in {root}, and a classifier "
            "needs two. Make a subfolder for each class, as in photos/cat/1.jpg, photos/dog/2.jpg."
        )
    for name, paths in files["train"].items():
        if len(paths) <= len(missing):
            raise ClinicError(
                f"The class {name!r} has too few images ({len(paths)}) to spare one for "
                f"{' and one for '.join(missing)}. Add images, or remove its folder."
            )
    for split, by_class in files.items():
        if unknown := sorted(by_class.keys() - files["train"].keys()):
            raise ClinicError(
                f"The {split} split of {root} has the classes {unknown}, which the training split "
                "lacks. Use the same folder names in every split, or move an unlabelled one away."
            )
