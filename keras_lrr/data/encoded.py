"""Image files, on their own or inside larger files: checked once, then cached or streamed."""

import hashlib
import io
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from keras_lrr.data import memory
from keras_lrr.data.errors import DataError, some
from keras_lrr.data.images import IMAGENET_SIDE, Images, Shape, in_threads

# Not every format that Pillow knows: for some it would run an outside program on the file.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000", "TGA")
_LARGEST_NATIVE_SIDE = 256
_MOST_NAMED = 100
# What turns an image upright, for each EXIF orientation from 2 to 8.
_UPRIGHT = dict(enumerate(map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), start=2))
# Grey keeps both black and white drawings on a clear background visible.
_BACKGROUND = 128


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
    #: The least and the greatest value, if the image has more than 8 bits.
    deep: tuple[float, float] | None
    pixels: np.ndarray | None


def detail_for(side: int) -> int:
    """Return the size down to which a large JPEG may be decoded."""
    # The smallest random crop spans about a quarter of a side, so finer detail is never seen.
    return 4 * max(side, _LARGEST_NATIVE_SIDE)


@cache
def _formats() -> list[str]:
    """Return those of our formats that this Pillow can open."""
    return [name for name in _FORMATS if name in Image.registered_extensions().values()]


def collect(
    train: Sequence[Stored], test: Sequence[Stored], image_size: int | None
) -> tuple[Images, Images, str]:
    """Decode every image once, and return both splits at one shape with a hash of their bytes."""
    stored = [*train, *test]
    detail = detail_for(image_size or 0)
    allowance = memory.cache_limit() // len(stored)
    outcomes = list(in_threads(partial(_survey, detail=detail, allowance=allowance), stored))
    if failures := [outcome for outcome in outcomes if isinstance(outcome, str)]:
        raise DataError(
            f"{len(failures)} of {len(stored)} images cannot be read: "
            f"{some(failures, _MOST_NAMED)}. Remove them, or save them again as one of "
            f"{', '.join(_formats())}."
        )
    surveys = [outcome for outcome in outcomes if isinstance(outcome, _Survey)]
    shape = _shape(surveys, len(train), image_size)
    resized = any(survey.size != shape[:2] for survey in surveys)
    dtype = np.dtype(np.float32 if any(survey.deep for survey in surveys) else np.uint8)
    ranges = np.array([survey.deep or (0, 255) for survey in surveys[: len(train)]])
    value_range = float(ranges.min()), float(ranges.max())
    kept = [survey.pixels for survey in surveys]

    def pixels_of(first: int, row: int) -> np.ndarray:
        pixels = kept[first + row]
        if pixels is None:
            pixels = read(stored[first + row], detail)
        pixels = pixels[..., : shape[2]].astype(dtype, copy=False)
        return pixels if pixels.shape[2] == shape[2] else pixels.repeat(3, axis=2)

    form = shape, dtype, resized, None, value_range
    return (
        Images(len(train), partial(pixels_of, 0), *form).cached(),
        Images(len(test), partial(pixels_of, len(train)), *form).cached(),
        hashlib.sha256(b"".join(survey.digest for survey in surveys)).hexdigest(),
    )


def _survey(stored: Stored, *, detail: int, allowance: int) -> _Survey | str:
    """Describe an image, keeping its pixels if they are few, or say why it cannot be read."""
    try:
        data = stored.read()
        pixels = _decode(data, detail)
    except UnidentifiedImageError:
        return f"{stored} (not an image in a known format)"
    except Exception as error:  # On a damaged file, Pillow's readers raise errors of every type.
        return f"{stored} ({error})"
    return _Survey(
        digest=hashlib.sha256(data).digest(),
        size=(pixels.shape[0], pixels.shape[1]),
        grey=all(np.array_equal(pixels[..., 0], pixels[..., c]) for c in range(1, pixels.shape[2])),
        deep=None if pixels.dtype == np.uint8 else (pixels.min(), pixels.max()),
        pixels=pixels if pixels.nbytes <= allowance else None,
    )


def read(stored: Stored, detail: int) -> np.ndarray:
    try:
        return _decode(stored.read(), detail)
    except Exception as error:
        raise DataError(f"Cannot read {stored}: {error}") from None


def _decode(data: bytes, detail: int) -> np.ndarray:
    """Return upright pixels on a 0–255 scale, with one channel or three."""
    image: Image.Image = Image.open(io.BytesIO(data), formats=_formats())
    image.draft(None, (detail, detail))
    # Pillow narrows a 16-bit colour PNG to 8 bits, but not its transparent colour.
    if isinstance(clear := image.info.get("transparency"), tuple) and data[24] == 16:
        image.info["transparency"] = tuple(value >> 8 for value in clear)
    image.load()
    # `ImageOps.exif_transpose` also writes the tags back, and fails on one of an odd type.
    if (turn := _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
        image = image.transpose(turn)
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion would clip 16-bit and floating-point pixels at 255.
        deep = np.asarray(image, np.float32)[..., None]
        if not np.isfinite(deep).all():
            raise ValueError("it holds NaN or infinity")
        pixels = deep * 255 if image.mode == "F" else deep / 257
        pixels[deep == image.info.get("transparency", np.nan)] = _BACKGROUND
        return pixels
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, (_BACKGROUND,) * 3)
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
