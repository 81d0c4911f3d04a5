"""A numbered collection of images, and their resizing to the model's input."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from PIL import Image

from keras_lrr.data import memory

Shape = tuple[int, int, int]
Box = tuple[float, float, float, float]

IMAGENET_SIDE = 224
_IMAGENET_CROP = 224 / 256


@dataclass(frozen=True)
class Images:
    """Images that are read one at a time at their own size, or many at a time at `shape`."""

    count: int
    read: Callable[[int], np.ndarray]
    shape: Shape
    dtype: np.dtype
    resized: bool
    """Whether any image of the data set has another size than `shape`."""
    cache: np.ndarray | None = None
    """All the images at `shape`, if they are held in memory."""
    value_range: tuple[float, float] = (0, 255)
    """The values of black and white."""

    @classmethod
    def of(cls, array: np.ndarray, side: int | None = None) -> "Images":
        """Wrap an array of shape (count, height, width, channels), resized to `side` if given."""
        count, height, width, channels = array.shape
        shape = (side or height, side or width, channels)
        if shape == array.shape[1:]:
            return cls(count, array.__getitem__, shape, array.dtype, False, array)
        return cls(count, array.__getitem__, shape, array.dtype, True).cached()

    def cached(self) -> "Images":
        """Return these images held in memory, or as they are if that would take too much."""
        size = self.count * int(np.prod(self.shape)) * self.dtype.itemsize
        if size > memory.cache_limit():
            return self
        return replace(self, cache=self.take(np.arange(self.count)))

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Return the given images as evaluation sees them."""
        if self.cache is not None:
            return self.cache.take(rows, axis=0)
        return self.transformed(
            rows, lambda _, image: centre(image, self.shape) if self.resized else image
        )

    def transformed(
        self, rows: np.ndarray, transform: Callable[[int, np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Stack `transform(row, image)`, which brings a full-size image to `shape`."""
        images = in_threads(lambda row: transform(row, self.read(row)), rows.tolist())
        return np.fromiter(images, np.dtype((self.dtype, self.shape)), len(rows))


def crop_fraction(shape: Shape) -> float:
    """Return how much of an image's shorter side evaluation keeps."""
    return _IMAGENET_CROP if shape[0] >= IMAGENET_SIDE else 1


def centre(image: np.ndarray, shape: Shape) -> np.ndarray:
    """Resize the image's central square to `shape`."""
    height, width = image.shape[:2]
    side = min(height, width) * crop_fraction(shape)
    left, top = (width - side) / 2, (height - side) / 2
    return resize(image, (left, top, left + side, top + side), shape)


def resize(image: np.ndarray, box: Box, shape: Shape, *, bicubic: bool = True) -> np.ndarray:
    """Resample the region (left, top, right, bottom) to `shape`, with antialiasing."""
    method = Image.Resampling.BICUBIC if bicubic else Image.Resampling.BILINEAR

    def resample(pixels: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(pixels).resize((shape[1], shape[0]), method, box))

    if image.dtype == np.uint8 and shape[2] == 3:
        return resample(image)
    return np.stack([resample(image[..., channel]) for channel in range(shape[2])], axis=-1)


def in_threads[T, R](function: Callable[[T], R], items: Iterable[T], group: int = 8) -> Iterator[R]:
    """Map in order on every core, reading only a little ahead. Pillow releases the GIL."""
    workers = os.process_cpu_count()
    remaining = iter(items)
    with ThreadPoolExecutor(workers) as pool:
        while ahead := list(islice(remaining, 1024)):
            groups = [ahead[start : start + group] for start in range(0, len(ahead), group)]
            for results in pool.map(lambda part: list(map(function, part)), groups):
                yield from results
