"""The Swin recipe after standardisation: label smoothing, erasing, MixUp and CutMix.

Keras's MixUp and CutMix layers do the same arithmetic, and the tests compare with them. They are
not used because their draws depend on the batch and the backend, and on torch they reseed the
global generator that dropout is reading in the training thread.
"""

import math

import numpy as np

Region = tuple[slice, slice]


def smoothed(labels: np.ndarray, classes: int) -> np.ndarray:
    """Return one-hot rows with a tenth of the probability spread over all classes."""
    rows = np.full((len(labels), classes), 0.1 / classes, np.float32)
    rows[np.arange(len(labels)), labels] += 0.9
    return rows


def erase_and_mix(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> None:
    """Treat a pair of images with their rows of labels. An image on its own is not mixed."""
    for image in x:
        if rng.random() < 0.25:
            erase(image, rng)
    if len(x) < 2:
        return
    if rng.random() < 0.5:
        mix_up(x, y, rng.beta(0.8, 0.8))
    else:
        cut_mix(x, y, _cut(x.shape[1], x.shape[2], rng))


def erase(image: np.ndarray, rng: np.random.Generator) -> None:
    """Fill 2% to a third of the image with standard normal noise (Zhong et al. 2020)."""
    height, width = image.shape[:2]
    for _ in range(10):
        area = height * width * rng.uniform(0.02, 1 / 3)
        ratio = (10 / 3) ** rng.uniform(-1, 1)
        h, w = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if h < height and w < width:
            top, left = rng.integers(height - h + 1), rng.integers(width - w + 1)
            region = image[top : top + h, left : left + w]
            region[...] = rng.standard_normal(region.shape, np.float32)
            return


def mix_up(x: np.ndarray, y: np.ndarray, weight: float) -> None:
    """Blend a pair, each keeping `weight` of itself (Zhang et al. 2018)."""
    _blend(x, weight)
    _blend(y, weight)


def cut_mix(x: np.ndarray, y: np.ndarray, region: Region) -> None:
    """Swap a region between a pair, and their labels in proportion (Yun et al. 2019)."""
    patches = x[:, *region]
    patches[...] = patches[::-1].copy()
    _blend(y, 1 - patches.size / x.size)


def _blend(pair: np.ndarray, weight: float) -> None:
    exchanged = pair[1] - pair[0]
    exchanged *= 1 - weight
    pair[0] += exchanged
    pair[1] -= exchanged


def _cut(height: int, width: int, rng: np.random.Generator) -> Region:
    """Draw a box of uniform area about a uniform centre, cut off at the image's edges."""
    scale = math.sqrt(1 - rng.beta(1.0, 1.0))

    def span(side: int) -> slice:
        centre, half = int(rng.integers(side)), int(side * scale) // 2
        return slice(max(0, centre - half), centre + half)

    return span(height), span(width)
