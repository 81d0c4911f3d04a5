"""RandAugment (Cubuk et al. 2020) as Swin is trained with it: two operations at magnitude 9 of 10.

`keras.layers.RandAugment` has other operations on another scale, so the magnitudes of timm and
mmpretrain are applied here with Pillow.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

Fill = tuple[int, ...]
# Arguments: the image, a level from -1 to 1, and the colour of uncovered pixels.
Operation = Callable[[Image.Image, float, Fill], Image.Image]

_BICUBIC = Image.Resampling.BICUBIC


def _affine(entry: int, image: Image.Image, level: float, fill: Fill) -> Image.Image:
    """Shear or shift, by setting one entry of the matrix (a, b, c, d, e, f)."""
    matrix = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0]
    matrix[entry] = level * {1: 0.3, 2: 0.45 * image.width, 3: 0.3, 5: 0.45 * image.height}[entry]
    return image.transform(image.size, Image.Transform.AFFINE, matrix, _BICUBIC, fillcolor=fill)


def _enhance(enhancer: Callable, image: Image.Image, level: float, _: Fill) -> Image.Image:
    return enhancer(image).enhance(1 + 0.9 * level)


def _solarize_add(image: Image.Image, level: float, _: Fill) -> Image.Image:
    add = int(110 * abs(level))
    return image.point(lambda value: value + add if value < 128 else value)


OPERATIONS: dict[str, Operation] = {
    "autocontrast": lambda image, *_: ImageOps.autocontrast(image),
    "equalize": lambda image, *_: ImageOps.equalize(image),
    "invert": lambda image, *_: ImageOps.invert(image),
    "rotate": lambda image, level, fill: image.rotate(30 * level, _BICUBIC, fillcolor=fill),
    # At least one bit: with none the image would be black.
    "posterize": lambda image, level, _: ImageOps.posterize(image, max(1, 4 - int(4 * abs(level)))),
    "solarize": lambda image, level, _: ImageOps.solarize(image, 256 - int(256 * abs(level))),
    "solarize_add": _solarize_add,
    "color": partial(_enhance, ImageEnhance.Color),
    "contrast": partial(_enhance, ImageEnhance.Contrast),
    "brightness": partial(_enhance, ImageEnhance.Brightness),
    "sharpness": partial(_enhance, ImageEnhance.Sharpness),
    "shear_x": partial(_affine, 1),
    "shear_y": partial(_affine, 3),
    "translate_x": partial(_affine, 2),
    "translate_y": partial(_affine, 5),
}


def draw(rng: np.random.Generator) -> list[tuple[str, float]]:
    """Choose two operations with their levels, and keep each half of the time."""
    names = list(OPERATIONS)
    chosen = []
    for _ in range(2):
        level = min(1.0, max(0.0, rng.normal(0.9, 0.05))) * (1 if rng.random() < 0.5 else -1)
        if rng.random() < 0.5:
            chosen.append((names[rng.integers(len(names))], level))
    return chosen


def rand_augment(
    pixels: np.ndarray,
    mean: np.ndarray,
    rng: np.random.Generator,
    value_range: tuple[float, float] = (0, 255),
) -> np.ndarray:
    """Augment an image of one channel or three, filling uncovered pixels with `mean`."""
    chosen = draw(rng)
    if not chosen:
        return pixels
    # Pillow's operations take only 8 bits, so deeper images use all 256 levels for their range.
    black, level_size = value_range[0], (value_range[1] - value_range[0]) / 255 or 1
    if deep := value_range != (0, 255):
        pixels, mean = (pixels - black) / level_size, (mean - black) / level_size
    image = Image.fromarray(_bytes(pixels if pixels.shape[2] == 3 else pixels[..., 0]))
    fill = tuple(_bytes(mean).tolist())
    for name, level in chosen:
        image = OPERATIONS[name](image, level, fill)
    result = np.atleast_3d(np.asarray(image))
    return result * np.float32(level_size) + black if deep else result


def _bytes(values: np.ndarray) -> np.ndarray:
    return values if values.dtype == np.uint8 else np.rint(values).clip(0, 255).astype(np.uint8)
