"""One split of a data set, served as batches or as a whole epoch."""

import numbers
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from keras_lrr.data import AUGMENTATIONS, crops, memory, mixing, rand_augment
from keras_lrr.data.errors import DataError
from keras_lrr.data.images import Images, in_threads
from keras_lrr.data.normalisation import Normalisation

Batch = tuple[np.ndarray, np.ndarray]

_VALUES_PER_CHUNK = 2**20
# Separate streams of random numbers for one image.
_CROPPING, _MIXING = 1, 2


@dataclass(frozen=True, eq=False)
class Split:
    """Examples and their labels.

    Inputs come out as float32, standardised by the training split's statistics, and labels as
    int32. With `augmentation="swin"` labels are float32 rows of probabilities, already smoothed.

    With a `seed`, the order and the augmentation are a function of `(seed, epoch)` alone: not of
    the batch size, the backend or earlier calls. Without, the order is fixed and nothing is
    augmented.
    """

    images: Images = field(repr=False)
    rows: np.ndarray = field(repr=False)
    labels: np.ndarray = field(repr=False)
    normalisation: Normalisation
    input_shape: tuple[int, ...]
    classes: int
    #: What a model that prepares its own inputs may need: the user's order of axes, or token ids.
    channels_first: bool = False
    integers: bool = False
    _cache_limit: int = field(default_factory=memory.cache_limit, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def in_memory(self) -> bool:
        """Whether the images are held in memory, and a whole epoch is small enough for `arrays`."""
        return self.images.cache is not None and self._epoch_bytes <= self._cache_limit

    @property
    def _epoch_bytes(self) -> int:
        return 4 * len(self) * int(np.prod(self.input_shape))

    def as_inputs(self, x: np.ndarray) -> np.ndarray:
        """Give standardised images the order, shape and type that the model takes."""
        x = x.transpose(0, 3, 1, 2) if self.channels_first else x
        x = np.ascontiguousarray(x).reshape(len(x), *self.input_shape)
        return np.rint(x).astype(np.int32) if self.integers else x

    def arrays(
        self, *, seed: int | None = None, epoch: int = 0, augmentation: str = "none"
    ) -> Batch:
        """Return a whole epoch as `(x, y)`: what `batches` yields, joined.

        Args:
            seed: Decides the order and the augmentation, together with `epoch`.
            epoch: The epoch's number, from 0.
            augmentation: One of `AUGMENTATIONS`.
        """
        memory.require(self._epoch_bytes, "A whole epoch", "Use batches().")
        return _Epoch(self, seed, epoch, augmentation).part(0, len(self))

    def batches(
        self,
        batch_size: int,
        *,
        seed: int | None = None,
        epoch: int = 0,
        augmentation: str = "none",
        drop_remainder: bool = False,
    ) -> Iterator[Batch]:
        """Iterate over one epoch in batches `(x, y)`.

        Args:
            batch_size: The examples in a batch.
            seed: Decides the order and the augmentation, together with `epoch`.
            epoch: The epoch's number, from 0.
            augmentation: One of `AUGMENTATIONS`.
            drop_remainder: Whether to leave out a last batch that is not full.
        """
        _require_whole("batch_size", batch_size, 1)
        plan = _Epoch(self, seed, epoch, augmentation)
        end = len(self) - (len(self) % batch_size if drop_remainder else 0)
        return (plan.part(at, min(at + batch_size, end)) for at in range(0, end, batch_size))


class _Epoch:
    """One epoch's order and random numbers, from which any part of it can be made."""

    def __init__(self, split: Split, seed: int | None, epoch: int, augmentation: str) -> None:
        _require_augmentation(augmentation, split)
        self.split = split
        self.augmentation = "none" if seed is None else augmentation
        order = np.arange(len(split))
        if seed is not None:
            _require_whole("seed", seed, 0)
            _require_whole("epoch", epoch, 0)
            self.key = (seed, epoch)
            rng = np.random.default_rng(self.key)
            rng.shuffle(order)
            self.draws = rng.random((len(split), 3))
        self.rows, self.labels = split.rows[order], split.labels[order]

    def part(self, start: int, stop: int) -> Batch:
        if self.augmentation != "swin":
            return self.split.as_inputs(self._standardised(start, stop)), self.labels[start:stop]
        # Each image is mixed with its neighbour in the epoch, who may be in another batch.
        first, last = start - start % 2, min(stop + stop % 2, len(self.rows))
        x = self._standardised(first, last)
        y = mixing.smoothed(self.labels[first:last], self.split.classes)

        def finish(at: int) -> None:
            rng = self._rng(self.rows[first + at], _MIXING)
            mixing.erase_and_mix(x[at : at + 2], y[at : at + 2], rng)

        list(in_threads(finish, range(0, len(x), 2)))
        own = slice(start - first, stop - first)
        return self.split.as_inputs(x[own]), y[own]

    def _standardised(self, start: int, stop: int) -> np.ndarray:
        images = self.split.images
        x = np.empty((stop - start, *images.shape), np.float32)
        # Chunks that fit the processor's cache, unless the work is spread over threads.
        gathered = images.cache is not None and self.augmentation in ("none", "pad-crop-flip")
        step = max(1, _VALUES_PER_CHUNK // x[0].size) if gathered else 1024
        for at in range(start, stop, step):
            pixels = self._pixels(slice(at, min(at + step, stop)))
            self.split.normalisation.apply(pixels, x[at - start : at - start + step])
        return x

    def _pixels(self, span: slice) -> np.ndarray:
        images, rows = self.split.images, self.rows[span]
        if self.augmentation == "none":
            return images.take(rows)
        if self.augmentation == "pad-crop-flip":
            return crops.pad_crop_flip(images.take(rows), self.draws[span])
        return images.transformed(rows, self._crop)

    def _crop(self, row: int, image: np.ndarray) -> np.ndarray:
        rng, swin = self._rng(row, _CROPPING), self.augmentation == "swin"
        image = crops.random_resized_crop(image, self.split.images.shape, rng, bicubic=swin)
        if swin:
            mean, value_range = self.split.normalisation.mean, self.split.images.value_range
            return rand_augment.rand_augment(image, mean, rng, value_range)
        return image

    def _rng(self, row: int, purpose: int) -> np.random.Generator:
        return np.random.default_rng((*self.key, row, purpose))


def _require_whole(name: str, value: object, least: int) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise DataError(f"{name} must be an integer, {least} or more. Received: {name}={value!r}")


def _require_augmentation(name: str, split: Split) -> None:
    if name not in AUGMENTATIONS:
        raise DataError(f"Unknown augmentation {name!r}. Choose from: {', '.join(AUGMENTATIONS)}.")
    shape = split.images.shape
    if name != "none" and (len(split.input_shape) != 3 or split.integers):
        raise DataError(f"Augmentation {name!r} needs images, not flat rows. Choose 'none'.")
    if name == "swin" and shape[2] not in (1, 3):
        raise DataError(f"Augmentation 'swin' needs 1 or 3 channels. Received: {shape[2]}")
