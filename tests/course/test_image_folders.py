"""`course.images` on a reader's own folder: which folders are splits, and what the pixels are."""

import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from torchclinic import ClinicError, course
from torchclinic.course.data.pixels import read_pixels

pytestmark = pytest.mark.filterwarnings("error")
RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def write(*folders, count=4):
    """A name that ends in `/*` gets the classes cat and dog."""
    for folder in folders:
        for name in {folder.replace("*", animal) for animal in ("cat", "dog")}:
            Path("photos", name).mkdir(parents=True)
            for number in range(count):
                Image.new("L", (2, 2), 50 * number).save(Path("photos", name, f"{number}.png"))


def read(source="photos"):
    data = course.images(source, size=2)
    return data.classes, (len(data.train), len(data.validation), len(data.test))


@pytest.mark.parametrize(
    ("train", "test", "more"),
    [
        ("training_set", "test_set", []),
        ("Train", "TEST", ["unlabeled"]),
        ("TrainingData", "Testing Images", []),
        ("trainset", "testset", []),
        ("train2017", "holdout", []),
        ("cifar-train", "test", []),
        ("training_set/training_set", "test_set/test_set", []),
        ("seg_train/seg_train", "seg_test/seg_test", ["seg_pred/seg_pred"]),
        ("archive/data/train", "archive/data/test", ["__MACOSX/archive"]),
        ("train/images", "test/images", []),
        ("*/train", "*/test", []),
    ],
)
def test_splits_are_read_under_their_usual_names(train, test, more):
    train, test = (name if "*" in name else f"{name}/*" for name in (train, test))
    write(train, *more)
    write(test, count=5)
    assert read() == (("cat", "dog"), (6, 2, 10))


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        (["PetImages/*"], "cat dog"),
        (["seg_train/seg_train/*"], "cat dog"),
        (["*/indoors", "*/outdoors"], "cat dog"),
        (["train/steam", "train/electric", "car/van", "car/taxi"], "car train"),
        (["freight_train/2019", "freight_train/2020", "car/2019"], "car freight_train"),
        (["toy_train", "test_tube"], "test_tube toy_train"),
        (["valid/may", "invalid/may"], "invalid valid"),
        (["train/*/may", "train/*/june", "test/cat/may", "test/cat/june"], "cat dog"),
    ],
)
def test_true_classes_may_have_subfolders_and_any_name(folders, classes):
    write(*folders)
    found, sizes = read()
    assert found == tuple(classes.split()) and sum(sizes) == len(list(Path().rglob("*.png")))


@pytest.mark.parametrize(
    ("folders", "words"),
    [
        (["training_set", "test_set"], "no class subfolders"),
        (["seg_train", "seg_test"], "no class subfolders"),
        (["val/*", "test/*"], "named for training"),
        (["learn/*", "test/*"], "named for training"),
        (["*", "test/*"], "named for training"),
        (["fold_1/*", "fold_2/*"], "named for training"),
        (["train/*", "public/*", "private/*"], "splits, or classes"),
        (["data/train/*", "data/test/*", "figures"], "figures has images outside"),
    ],
)
def test_splits_that_cannot_be_read_are_not_taken_for_classes(folders, words):
    write(*folders)
    with pytest.raises(ClinicError, match=words):
        read()


def test_images_beside_the_splits_are_not_left_out_in_silence():
    write("training_set/*", "test_set/*", "extra/*")
    with pytest.warns(UserWarning, match="extra are left out") as warned:
        assert read() == (("cat", "dog"), (6, 2, 8))
    assert warned[0].filename == __file__


@pytest.mark.skipif(os.name == "nt", reason="links and escape codes in names need POSIX")
def test_links_are_followed_but_not_round_a_loop(monkeypatch):
    write("*", "../elsewhere")
    Path("photos/cat/more").symlink_to(Path("elsewhere").resolve())
    Path("photos/dog/up").symlink_to("../..")
    Path("elsewhere/back").symlink_to(Path("photos").resolve())
    monkeypatch.setenv("HOME", os.getcwd())
    assert sum(read("~/photos")[1]) == 12

    Path("photos/\x1b[2J").symlink_to("\x1b[2J")
    for source in ("photos", "photos/\x1b[2J"):
        with pytest.raises(ClinicError, match=r"Cannot read photos/\\x1b\[2J \(Too many levels"):
            read(source)


@pytest.mark.parametrize(("method", "name"), [("iterdir", "dog"), ("open", "3.png")])
def test_what_may_not_be_read_is_named(monkeypatch, method, name):
    write("*", "bird")
    real = getattr(Path, method)

    def guarded(path, *args):  # root may read anything, whatever the mode
        if path.name == name:
            raise PermissionError(13, "Permission denied")
        return real(path, *args)

    monkeypatch.setattr(Path, method, guarded)
    with pytest.raises(ClinicError, match=f"{name} .*you may read it"):
        read()


def greys(*paths):
    return read_pixels(list(map(Path, paths)), 8)[..., 0] / 255


@pytest.mark.parametrize("ink", [0, 255])
@pytest.mark.parametrize(("mode", "suffix"), [("RGBA", "png"), ("LA", "png"), ("RGBA", "gif")])
def test_a_shape_on_a_transparent_ground_stays_visible(mode, suffix, ink):
    shape = RAMP > 0.5
    pixels = np.dstack([np.full((8, 8, 3), ink), 255 * shape]).astype(np.uint8)
    Image.fromarray(pixels).convert(mode).save(f"a.{suffix}")
    assert np.array_equal(greys(f"a.{suffix}")[0], shape if ink else ~shape)


def test_a_palette_may_make_one_of_its_colours_transparent():
    image = Image.fromarray((RAMP > 0.5).astype(np.uint8))
    image.putpalette([0, 0, 0, 51, 51, 51])
    image.save("a.png", transparency=0)
    assert np.allclose(greys("a.png")[0], np.where(RAMP > 0.5, 0.2, 1))


@pytest.mark.parametrize(
    ("dtype", "black", "white", "suffix"),
    [
        ("<u2", 0, 65535, "png"),
        (">u2", 0, 65535, "tif"),
        ("<u2", 0, 65535, "pgm"),
        ("<u2", 0, 4095, "png"),
        ("<u2", 0, 4095, "pgm"),
        ("<u2", 0, 255, "tif"),
        ("<i4", 0, 65535, "tif"),
        ("<i4", 0, 2**30 - 1, "tif"),
        ("<i4", -1000, 3000, "tif"),
        ("<f4", 0, 1, "tif"),
        ("<f4", 0, 255, "tif"),
        ("<f4", -1, 1, "tif"),
        ("<f4", 0, 1e-6, "tif"),
    ],
)
def test_deep_images_share_one_scale_with_eight_bit_ones(dtype, black, white, suffix):
    for name, shade in {"bright": RAMP, "dark": RAMP / 8}.items():
        Image.fromarray((black + shade * (white - black)).astype(dtype)).save(f"{name}.{suffix}")
    Image.fromarray((RAMP * 255).astype(np.uint8)).save("plain.png")
    found = greys(f"bright.{suffix}", f"dark.{suffix}", "plain.png")
    assert np.allclose(found, [RAMP, RAMP / 8, RAMP], atol=0.005)


def test_the_scale_is_the_same_in_every_split():
    for folder, value in {"train/a": 100, "train/b": 4000, "val/a": 100, "test/b": 4000}.items():
        Path("photos", folder).mkdir(parents=True)
        Image.fromarray(np.full((2, 2), value, np.uint16)).save(f"photos/{folder}/1.png")
    data = course.images("photos", size=2)
    assert torch.equal(torch.cat([data.validation.x, data.test.x]), data.train.x)
    assert data.train.x[0].max() < -0.9


def test_unsigned_32_bit_values_do_not_wrap_round():
    Image.fromarray((RAMP * (2**32 - 1)).astype(np.uint32).view(np.int32)).save("a.tif")
    signed, unsigned = (struct.pack("<HHIH", 339, 3, 1, kind) for kind in (2, 1))
    Path("a.tif").write_bytes(Path("a.tif").read_bytes().replace(signed, unsigned))
    assert np.allclose(greys("a.tif"), RAMP, atol=0.005)


def write_deep_colour(path, white):
    """Pillow cannot write these."""
    rows = (RAMP * white).repeat(3, axis=1).astype(">u2")
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)),
        b"IEND",
    ]
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    png, ppm = b"\x89PNG\r\n\x1a\n" + b"".join(framed), b"P6 8 8 65535\n" + rows.tobytes()
    Path(path).write_bytes(png if path.endswith("png") else ppm)


@pytest.mark.parametrize("path", ["a.png", "a.ppm"])
def test_deep_colour_is_read_unless_its_low_bits_are_all_that_it_has(path):
    write_deep_colour(path, 65535)
    assert np.allclose(greys(path), RAMP, atol=0.005)
    write_deep_colour(path, 4095)
    with pytest.raises(ClinicError, match=f"{path}.*12 bits"):
        greys(path)


@pytest.mark.parametrize(("factor", "words"), [(np.nan, "NaN"), (255, "one scale")])
def test_floats_that_have_no_one_meaning_are_refused_by_name(factor, words):
    Image.fromarray(RAMP.astype(np.float32)).save("a.tif")
    Image.fromarray((RAMP * factor).astype(np.float32)).save("b.tif")
    with pytest.raises(ClinicError, match=rf"b\.tif.*{words}"):
        greys("a.tif", "b.tif")
