"""Standardising each channel by the training images' statistics."""

from dataclasses import dataclass

import numpy as np

from keras_lrr.data.images import Images

_VALUES_PER_CHUNK = 2**22
# Larger sets are sampled. The limit does not depend on the machine, so neither does the result.
_MOST_VALUES = 2**28


@dataclass(frozen=True)
class Normalisation:
    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def of(cls, images: Images, rows: np.ndarray) -> "Normalisation":
        _, width, channels = images.shape
        size = int(np.prod(images.shape))
        rows = rows[:: -(-len(rows) * size // _MOST_VALUES)]
        # Sums about the first pixel stay accurate when the mean is far larger than the spread.
        origin = images.take(rows[:1])[0, 0, 0].astype(np.float64)
        sums = np.zeros((2, width * channels))
        step = max(1, _VALUES_PER_CHUNK // size)
        for start in range(0, len(rows), step):
            chunk = images.take(rows[start : start + step]).reshape(-1, width * channels)
            chunk = chunk - np.tile(origin, width)
            sums += chunk.sum(axis=0), np.einsum("ij,ij->j", chunk, chunk)
        first, second = sums.reshape(2, width, channels).sum(axis=1) * channels / size / len(rows)
        std = np.sqrt(np.maximum(second - first**2, 0))
        return cls(origin + first, np.where(std > 0, std, 1))

    def apply(self, images: np.ndarray, out: np.ndarray) -> None:
        """Write the standardised images to the contiguous float32 array `out`."""
        # Broadcasting along a whole image is several times faster than along three channels.
        pixels = images.shape[1] * images.shape[2]
        flat = out.reshape(len(images), -1)
        flat[...] = images.reshape(flat.shape)
        flat -= np.tile(self.mean.astype(np.float32), pixels)
        flat *= np.tile((1 / self.std).astype(np.float32), pixels)
