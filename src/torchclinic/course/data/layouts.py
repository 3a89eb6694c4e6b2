"""Tell the split folders of a tree of images from its class folders."""

import re
import stat
import warnings
from dataclasses import dataclass
from pathlib import Path

from torchclinic._core.files import reading
from torchclinic._text import listed
from torchclinic.report import ClinicError

FilesByClass = dict[str, list[Path]]

_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_SPLIT_WORDS = {
    "train": "train|training|trainval",
    "validation": "val|valid|validate|validation|validating|dev|eval|evaluation",
    "test": "test|testing|holdout|heldout",
    "unlabelled": "pred|predict|predictions?|unlabell?ed|inference",
    "fold": "fold|split",
}
_FILLER = "sets?|data|dataset|images?|imgs?|split|dir|folder"
_IF_A_CLASS = "If it is a class, give it a name that does not sound like a split."


@dataclass(frozen=True, eq=False)
class _Folder:
    """Only subfolders that hold images, at any depth, are `children`."""

    path: Path
    images: list[Path]
    children: dict[str, "_Folder"]

    def __str__(self) -> str:
        return str(self.path)

    def all_images(self) -> list[Path]:
        below = (path for child in self.children.values() for path in child.all_images())
        return sorted([*self.images, *below])


def files_by_split(root: Path) -> dict[str, FilesByClass]:
    """The images of each class, under "train" and whichever of "validation" and "test" exist."""
    top = _unwrapped(_scan(root, ()))
    splits = _split_folders(top)
    if not splits:
        return _splits_inside_classes(top)
    classes = _unwrapped(splits["train"]).children
    files = {}
    for split, folder in splits.items():
        inner = _unwrapped(folder, classes)
        if not inner.children:
            raise ClinicError(
                f"{folder} has no class subfolders with images. Sort them by class, as in "
                f"{folder.path.name}/cat/1.jpg"
                + ("." if split == "train" else ", or move it away to have that split held out.")
            )
        files[split] = {name: child.all_images() for name, child in inner.children.items()}
    return files


def _scan(folder: Path, above: tuple[Path, ...]) -> _Folder:
    above, images, children = (*above, folder.resolve()), [], {}
    with reading(folder):
        paths = sorted(folder.iterdir())
    for path in paths:
        if path.name.startswith(".") or path.name == "__MACOSX":
            continue
        is_image = path.suffix.lower() in _SUFFIXES
        with reading(path):
            if path.suffix and not is_image and not path.is_dir():
                continue
            mode = path.stat().st_mode  # a broken link may stand for an image or a whole class
        if is_image and stat.S_ISREG(mode):
            images.append(path)
        # A link back up the tree leads to nothing new.
        elif stat.S_ISDIR(mode) and not any(up.is_relative_to(path.resolve()) for up in above):
            child = _scan(path, above)
            if child.images or child.children:
                children[path.name] = child
    return _Folder(folder, images, children)


def _unwrapped(folder: _Folder, classes: dict[str, _Folder] | None = None) -> _Folder:
    """Unpacking an archive often leaves a lone folder round the real ones."""
    while len(folder.children) == 1:
        ((name, only),) = folder.children.items()
        if not only.children or name in (classes or ()):
            break
        folder = only
    return folder


def _read_name(folder: _Folder) -> tuple[str, set[str]]:
    """The split that a name speaks of, if any, and its other words: `seg_train` has "seg"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", folder.path.name)
    words = re.findall(r"[^\W\d_]+", spaced.lower())
    for split, pattern in _SPLIT_WORDS.items():
        own = [word for word in words if re.fullmatch(f"({pattern})({_FILLER})?", word)]
        if own:
            return split, {w for w in words if w not in own and not re.fullmatch(_FILLER, w)}
    return "", set(words)


def _named_as_splits(parent: _Folder) -> dict[_Folder, str]:
    """`seg_train` is a split beside `seg_test`, but `freight_train` is none beside `test_tube`."""
    if any("invalid" in name.lower() for name in parent.children):
        return {}
    names = {child: name for child in parent.children.values() if (name := _read_name(child))[0]}
    return {
        folder: split
        for folder, (split, words) in names.items()
        if not words
        or any(
            its_split != split and (its_words == words or _share_classes(folder, other))
            for other, (its_split, its_words) in names.items()
        )
    }


def _share_classes(one: _Folder, other: _Folder) -> bool:
    return not _unwrapped(one).children.keys().isdisjoint(_unwrapped(other).children)


def _split_folders(top: _Folder) -> dict[str, _Folder]:
    """Empty if the subfolders of `top` are classes."""
    named = _named_as_splits(top)
    others = [child for child in top.children.values() if child not in named]
    if not named or (len(named) == 1 and _is_a_class(next(iter(named)), others)):
        return {}
    if "train" not in named.values():
        raise ClinicError(
            f"{next(iter(named))} looks like a split, but no folder beside it is named for "
            f"training. Name the splits train, val and test, or give one alone. {_IF_A_CLASS}"
        )
    splits: dict[str, _Folder] = {}
    for folder, split in named.items():
        if split == "fold":
            others.append(folder)
        elif split != "unlabelled" and splits.setdefault(split, folder) is not folder:
            raise ClinicError(
                f"{splits[split]} and {folder} could both be the {split} split. Keep one of them."
            )
    if len(named) == 1 and any(_share_classes(splits["train"], other) for other in others):
        raise ClinicError(
            f"{splits['train']} has the same subfolders as its neighbours, so they may all be "
            f"splits, or classes. If they are splits, name them train, val and test. {_IF_A_CLASS}"
        )
    if others:
        warnings.warn(
            f"The classes are taken from {listed([splits['train']])}. The images in "
            f"{listed(others)} are left out: name a folder val or test to have it read.",
            stacklevel=5,
        )
    return splits


def _is_a_class(folder: _Folder, others: list[_Folder]) -> bool:
    """Whether the one folder that is named like a split holds, say, pictures of trains."""
    if not folder.children:
        return True
    if any(o.path.name in folder.children or _share_classes(folder, o) for o in others):
        return False
    if _read_name(folder)[0] != "train":
        return True
    return folder.path.name.lower() == "train" and all(other.children for other in others)


def _splits_inside_classes(top: _Folder) -> dict[str, FilesByClass]:
    """Read `<class>/train/` and `<class>/test/` as splits. Other subfolders are only pooled."""
    files: dict[str, FilesByClass] = {"train": {}}
    named = {folder: _named_as_splits(folder) for folder in top.children.values()}
    divided = [f for f, own in named.items() if "train" in own.values() and len(own) > 1]
    for folder, own in named.items():
        if not divided:
            files["train"][folder.path.name] = folder.all_images()
            continue
        if folder.images or len(own) < len(folder.children) or "fold" in own.values():
            raise ClinicError(
                f"{divided[0]} holds splits, but {folder} has images outside them. Give the path "
                "of the folder that holds the splits, or divide every class in the same way."
            )
        for part, split in own.items():
            files.setdefault(split, {}).setdefault(folder.path.name, []).extend(part.all_images())
    files.pop("unlabelled", None)
    return files
