"""Random crops and flips."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_lrr.data.images import Shape, resize


def pad_crop_flip(images: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Shift each image by up to an eighth of its side over black, and mirror half of them.

    `draws` has three uniform numbers per image.
    """
    count, height, width, channels = images.shape
    pad = max(1, round(min(height, width) / 8))
    top, left = (draws[:, :2] * (2 * pad + 1)).astype(np.intp).T
    flip = draws[:, 2] < 0.5

    # With width and channels as one axis, NumPy copies whole rows rather than single pixels.
    row, margin = width * channels, pad * channels
    rows = images.reshape(count, height, row)
    padded = np.zeros((count, height + 2 * pad, row + 2 * margin), images.dtype)
    inner = padded[:, pad:-pad, margin:-margin]
    inner[...] = rows
    mirror = np.arange(row).reshape(width, channels)[::-1].ravel()
    inner[flip] = rows[flip].take(mirror, axis=2)
    windows = sliding_window_view(padded, (height, row), axis=(1, 2))
    return windows[np.arange(count), top, left * channels].reshape(images.shape)


def random_resized_crop(
    image: np.ndarray, shape: Shape, rng: np.random.Generator, *, bicubic: bool = False
) -> np.ndarray:
    """Resize a random region to `shape`, and mirror it half of the time."""
    top, left, height, width = random_region(image.shape[0], image.shape[1], rng)
    region = image[top : top + height, left : left + width]
    result = resize(region, (0, 0, width, height), shape, bicubic=bicubic)
    return result[:, ::-1] if rng.random() < 0.5 else result


def random_region(height: int, width: int, rng: np.random.Generator) -> tuple[int, int, int, int]:
    """Draw (top, left, height, width): 8–100% of the area, with sides from 3:4 to 4:3."""
    for _ in range(10):
        area = height * width * rng.uniform(0.08, 1)
        ratio = (4 / 3) ** rng.uniform(-1, 1)
        h, w = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < h <= height and 0 < w <= width:
            return int(rng.integers(height - h + 1)), int(rng.integers(width - w + 1)), h, w
    h, w = min(height, round(width * 4 / 3)), min(width, round(height * 4 / 3))
    return (height - h) // 2, (width - w) // 2, h, w
