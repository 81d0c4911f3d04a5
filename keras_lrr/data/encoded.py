"""Image files, on their own or inside larger files: checked once, then cached or streamed."""

import hashlib
import io
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from keras_lrr.data import memory
from keras_lrr.data.errors import DataError, some
from keras_lrr.data.images import IMAGENET_SIDE, Images, Shape, in_threads

# Not every format that Pillow knows: for some it would run an outside program on the file.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000", "TGA")
_LARGEST_NATIVE_SIDE = 256
_UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)


class Stored(NamedTuple):
    """Where the bytes of one image file are."""

    path: str
    offset: int = 0
    size: int = -1

    def __str__(self) -> str:
        return f"{self.path} at byte {self.offset}" if self.offset else self.path

    def read(self) -> bytes:
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


class _Survey(NamedTuple):
    digest: bytes
    size: tuple[int, int]
    grey: bool
    deep: bool
    pixels: np.ndarray | None


def collect(
    train: Sequence[Stored], test: Sequence[Stored], image_size: int | None
) -> tuple[Images, Images, str]:
    """Decode every image once, and return both splits at one shape with a hash of their bytes."""
    stored = [*train, *test]
    # The smallest random crop spans about a quarter of a side, so finer detail is never seen.
    detail = 4 * max(image_size or 0, _LARGEST_NATIVE_SIDE)
    allowance = memory.cache_limit() // len(stored)
    outcomes = list(in_threads(partial(_survey, detail=detail, allowance=allowance), stored))
    if failures := [outcome for outcome in outcomes if isinstance(outcome, str)]:
        raise DataError(
            f"{len(failures)} of {len(stored)} images cannot be read: {some(failures, 3)}. "
            f"Remove them, or save them again as one of {', '.join(_FORMATS)}."
        )
    surveys = [outcome for outcome in outcomes if isinstance(outcome, _Survey)]
    shape = _shape(surveys, len(train), image_size)
    resized = any(survey.size != shape[:2] for survey in surveys)
    dtype = np.dtype(np.float32 if any(survey.deep for survey in surveys) else np.uint8)
    kept = [survey.pixels for survey in surveys]

    def read(first: int, row: int) -> np.ndarray:
        pixels = kept[first + row]
        if pixels is None:
            pixels = _reread(stored[first + row], detail)
        pixels = pixels[..., : shape[2]].astype(dtype, copy=False)
        return pixels if pixels.shape[2] == shape[2] else pixels.repeat(3, axis=2)

    return (
        Images(len(train), partial(read, 0), shape, dtype, resized).cached(),
        Images(len(test), partial(read, len(train)), shape, dtype, resized).cached(),
        hashlib.sha256(b"".join(survey.digest for survey in surveys)).hexdigest(),
    )


def _survey(stored: Stored, *, detail: int, allowance: int) -> _Survey | str:
    """Describe an image, keeping its pixels if they are few, or say why it cannot be read."""
    try:
        data = stored.read()
        pixels = _decode(data, detail)
    except UnidentifiedImageError:
        return f"{stored} (not an image in a known format)"
    except _UNREADABLE as error:
        return f"{stored} ({error})"
    return _Survey(
        digest=hashlib.sha256(data).digest(),
        size=(pixels.shape[0], pixels.shape[1]),
        grey=all(np.array_equal(pixels[..., 0], pixels[..., c]) for c in range(1, pixels.shape[2])),
        deep=pixels.dtype != np.uint8,
        pixels=pixels if pixels.nbytes <= allowance else None,
    )


def _reread(stored: Stored, detail: int) -> np.ndarray:
    try:
        return _decode(stored.read(), detail)
    except _UNREADABLE as error:
        raise DataError(f"{stored} has changed since the data was loaded: {error}") from None


def _decode(data: bytes, detail: int) -> np.ndarray:
    """Return upright pixels on a 0–255 scale, with one channel or three."""
    image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
    image.draft(None, (detail, detail))
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion would clip 16-bit and floating-point pixels at 255.
        deep = np.asarray(image, np.float32)[..., None]
        if not np.isfinite(deep).all():
            raise ValueError("it holds NaN or infinity")
        return deep * 255 if image.mode == "F" else deep / 257
    if image.has_transparency_data:
        # Grey keeps both black and white drawings on a clear background visible.
        background = Image.new("RGBA", image.size, (128, 128, 128))
        image = Image.alpha_composite(background, image.convert("RGBA"))
    if image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    return np.atleast_3d(np.asarray(image))


def _shape(surveys: list[_Survey], training: int, image_size: int | None) -> Shape:
    channels = 1 if all(survey.grey for survey in surveys) else 3
    sizes = [survey.size for survey in surveys[:training]]
    if image_size is None:
        one_size = all(survey.size == sizes[0] for survey in surveys)
        if one_size and max(sizes[0]) <= _LARGEST_NATIVE_SIDE:
            return (*sizes[0], channels)
        image_size = min(IMAGENET_SIDE, int(np.median(np.min(sizes, axis=1))))
    return image_size, image_size, channels
