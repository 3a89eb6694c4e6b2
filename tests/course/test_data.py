import socket
from pathlib import Path
from types import SimpleNamespace
from urllib.error import URLError

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets

from torchclinic import ClinicError, course
from torchclinic.course import data as data_package


def fingerprints(split):
    return {row.numpy().tobytes() for row in split.x}


def assert_disjoint(data):
    parts = [fingerprints(split) for split in (data.train, data.validation, data.test)]
    assert len(set().union(*parts)) == sum(map(len, parts))


def test_the_subset_is_balanced_disjoint_standardised_and_small():
    data = course.images()
    for split, each in ((data.train, 1000), (data.validation, 200), (data.test, 400)):
        assert split.y.bincount().tolist() == [each] * 10
    assert data.train.take(50).y.bincount().tolist() == [5] * 10
    assert_disjoint(data)
    assert abs(data.train.x.mean()) < 1e-3 and abs(data.train.x.std() - 1) < 1e-3
    files = Path(data_package.__file__).with_name("files").iterdir()
    assert sum(file.stat().st_size for file in files) < 8e6
    assert not list(Path().iterdir())


def test_titanic():
    table = course.titanic()
    assert (len(table), table["Survived"].sum(), table["Age"].isna().sum()) == (891, 342, 177)


def test_batches_cover_every_row_once():
    split = course.Split(torch.arange(10.0), torch.arange(10))
    batches = list(split.batches(4, shuffle=True))
    assert [len(y) for _, y in batches] == [4, 4, 2]
    x, y = map(torch.cat, zip(*batches, strict=True))
    assert x.tolist() == y.tolist() != sorted(y.tolist()) == list(range(10))


def write_images(layout):
    generator = np.random.default_rng(0)
    for folder, count in layout.items():
        Path("photos", folder).mkdir(parents=True)
        for number in range(count):
            pixels = generator.integers(0, 255, (20 + number, 30, 3), dtype=np.uint8)
            image = Image.fromarray(pixels).convert(["RGB", "L", "RGBA", "P"][number % 4])
            image.save(Path("photos", folder, f"{number}.PNG"))


@pytest.mark.parametrize(
    ("layout", "classes", "sizes"),
    [
        ({"cat": 10, "dog": 10}, ("cat", "dog"), (14, 2, 4)),
        ({"car": 3, "train": 3}, ("car", "train"), (2, 2, 2)),
        ({"train/a": 7, "train/b": 7, "test/b": 2}, ("a", "b"), (12, 2, 2)),
        ({"Train/a": 2, "Train/b": 2, "val/a": 1, "test/b": 3}, ("a", "b"), (4, 1, 3)),
    ],
)
def test_folder_layouts(layout, classes, sizes):
    write_images({**layout, ".ipynb_checkpoints": 1})
    first = Path("photos", next(iter(layout)))
    (first / "._0.PNG").write_text("a macOS resource fork")
    (first / "notes.txt").write_text("not an image")
    data = course.images("photos", size=16)
    assert data.classes == classes and data.train.x.shape[1:] == (3, 16, 16)
    assert (len(data.train), len(data.validation), len(data.test)) == sizes
    assert data.test.y.max() == 1
    assert_disjoint(data)


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        ({"": 4}, "subfolder for each class"),
        ({"cat": 9, "dog": 2}, "'dog' has too few"),
        ({"train/a": 4, "train/b": 4, "test/c": 1}, r"\['c'\]"),
        ({"train/a": 4, "train/b": 4, "test": 1}, "no class subfolders"),
        ({"train": 4, "test": 4}, "no class subfolders"),
        ({"train/a": 4, "train/b": 4, "val/a": 1, "valid/a": 1}, "both be the validation"),
    ],
)
def test_unusable_folders(layout, words):
    write_images(layout)
    with pytest.raises(ClinicError, match=words):
        course.images("photos")


def test_a_damaged_image_is_named():
    write_images({"cat": 4, "dog": 4})
    Path("photos/dog/broken.jpg").write_text("<html>")
    with pytest.raises(ClinicError, match=r"broken\.jpg"):
        course.images("photos")


@pytest.mark.parametrize("source", ["cifar-10", "", None])
def test_an_unknown_source_lists_the_known_ones(source):
    with pytest.raises(ClinicError, match="'cifar10'"):
        course.images(source)


@pytest.mark.parametrize(
    ("name", "dataset", "shape"),
    [("cifar10", "CIFAR10", (32, 32, 3)), ("fashion-mnist", "FashionMNIST", (28, 28))],
)
def test_torchvision_sources_get_a_validation_split(monkeypatch, name, dataset, shape):
    def stand_in(root, train, download):
        rows = 40 if train else 10
        pixels = torch.randint(0, 255, (rows, *shape), dtype=torch.uint8).numpy()
        return SimpleNamespace(data=pixels, targets=[0, 1] * (rows // 2), classes=["a", "b"])

    monkeypatch.setattr(datasets, dataset, stand_in)
    data = course.images(name)
    assert (len(data.train), len(data.validation), len(data.test)) == (36, 4, 10)
    assert data.train.x.shape[1:] == ((3, 32, 32) if name == "cifar10" else (1, 28, 28))
    assert_disjoint(data)


def test_a_failed_download_is_one_sentence_with_the_way_out(monkeypatch):
    def offline(*args, **kwargs):
        raise URLError("no route")

    monkeypatch.setattr(datasets, "CIFAR10", offline)
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    with pytest.raises(ClinicError, match=r'^[^.\n]*DATA = "fashion-mnist-small"[^.\n]*\.$'):
        course.images("cifar10")
    with pytest.raises(ClinicError, match="PRETRAINED = False"):
        course.pretrained_resnet18()
    assert socket.getdefaulttimeout() is None


def test_damaged_weights_are_not_kept(monkeypatch):
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda _, to: Path(to).write_text("<p>"))
    with pytest.raises(ClinicError, match="damaged"):
        course.pretrained_resnet18()
    assert not list(Path("outputs/downloads").iterdir())
