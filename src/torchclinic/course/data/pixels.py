"""Decode image files of any depth to colour pixels from 0 to 255."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from torchclinic._core.files import reading
from torchclinic.report import ClinicError

Depth = Literal["8-bit", "16-bit colour", "16-bit", "32-bit", "float"]

_TIFF_PHOTOMETRIC, _TIFF_SAMPLE_FORMAT = 262, 339
_LIGHT = 200


@dataclass
class _Decoded:
    """`low` and `high` are the extremes of the whole image, in the file's own units."""

    path: Path
    depth: Depth
    pixels: np.ndarray
    low: float
    high: float


def read_pixels(paths: Sequence[Path], size: int) -> np.ndarray:
    """An array of [images, size, size, 3].

    A deep file does not say which value is white: 12-bit cameras write 16-bit files. Files of one
    depth share one scale, so that a dark image stays darker than a bright one.
    """
    images = [_read(path, size) for path in paths]
    for depth in sorted({image.depth for image in images} - {"8-bit"}):
        alike = [image for image in images if image.depth == depth]
        black, white = _black_and_white(alike)
        for image in alike:
            scaled = (image.pixels.astype(np.float64) - black) * (255 / (white - black))
            image.pixels = np.clip(scaled, 0, 255).astype(np.float32)
    return np.stack([np.broadcast_to(image.pixels, (size, size, 3)) for image in images])


def _black_and_white(alike: list[_Decoded]) -> tuple[float, float]:
    brightest = max(alike, key=lambda image: image.high)
    low, high = min(image.low for image in alike), brightest.high
    if brightest.depth == "16-bit colour":
        if high <= 16:
            raise ClinicError(
                f"{brightest.path} and the other 16-bit colour images use 12 bits "
                "or fewer, and Pillow reads only the top 8 of the 16. Save them with 8 bits."
            )
        return 0, 255
    if brightest.depth == "float" and high > 100:
        for image in alike:
            if 0.5 < image.high <= 1:
                raise ClinicError(
                    f"The values of {image.path} end at {image.high:g}, and those "
                    f"of {brightest.path} at {high:g}. Save all on one scale."
                )
    if low < 0:
        return low, max(high, 0)
    if brightest.depth == "float":
        return 0, next((white for white in (1, 255) if white / 16 < high <= white), high or 1)
    return 0, next(2**bits - 1 for bits in range(8, 33, 2) if high < 2**bits)


def _read(path: Path, size: int) -> _Decoded:
    with reading(path):
        file = path.open("rb")
    try:
        with file, Image.open(file) as opened:
            depth = _depth(opened)
            opened.draft(None, (size, size))  # decodes a large JPEG at a fraction of the cost
            if depth in ("8-bit", "16-bit colour"):
                colour = ImageOps.exif_transpose(opened).convert("RGBA")
                high = np.asarray(colour)[..., :3].max() if depth != "8-bit" else 255
                pixels = np.asarray(ImageOps.fit(_opaque(colour), (size, size)))
                return _Decoded(path, depth, pixels, 0, float(high))
            values = _deep_values(opened)
            grey = ImageOps.fit(Image.fromarray(values.astype(np.float32)), (size, size))
            extremes = float(values.min()), float(values.max())
            return _Decoded(path, depth, np.asarray(grey)[..., None], *extremes)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        unknown = isinstance(error, UnidentifiedImageError)
        reason = "it is damaged, or of a kind that Pillow does not read" if unknown else error
        raise ClinicError(
            f"Cannot read the image {path} ({reason}). Replace it or remove it."
        ) from None


def _depth(opened: Image.Image) -> Depth:
    if opened.mode == "F":
        return "float"
    if opened.mode.startswith("I"):
        return "32-bit" if opened.mode == "I" and opened.format == "TIFF" else "16-bit"
    # Pillow has no mode for deep colour, so only the decoder's arguments tell of it.
    arguments = [tile[3] for tile in getattr(opened, "tile", ())]
    is_deep = opened.format != "BMP" and any(
        ";16" in str(each) or each == ("RGB", 65535) for each in arguments
    )
    return "16-bit colour" if is_deep else "8-bit"


def _deep_values(opened: Image.Image) -> np.ndarray:
    tags = dict(getattr(opened, "tag_v2", {}))
    if tags.get(_TIFF_PHOTOMETRIC) == 0:
        raise ValueError("it has more than 8 bits, and stores white as zero")
    values = np.asarray(ImageOps.exif_transpose(opened))
    if tags and opened.mode == "I" and tags.get(_TIFF_SAMPLE_FORMAT, (1,))[0] == 1:
        values = values.view(np.uint32)  # Pillow reads unsigned integers as signed ones
    if not np.isfinite(values).all():
        raise ValueError("some of its values are NaN or infinite")
    if (values == opened.info.get("transparency", np.nan)).any():
        raise ValueError("it has 16 bits, and one of its values stands for transparent")
    return values


def _opaque(image: Image.Image) -> Image.Image:
    """On white, as a viewer shows it. A shape that is itself white would vanish, so gets black."""
    pixels = np.asarray(image)
    if pixels[..., 3].min() == 255:
        return image.convert("RGB")
    is_light = pixels[pixels[..., 3] > 0][:, :3].min(initial=255) > _LIGHT
    ground = Image.new(
        "RGBA", image.size, "black" if is_light and pixels[..., 3].any() else "white"
    )
    return Image.alpha_composite(ground, image).convert("RGB")
