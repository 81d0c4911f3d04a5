"""Batches for `fit` and `evaluate`: all of one shape, and prepared ahead in a thread."""

import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np

from keras_lrr.data import Split
from keras_lrr.experiments.config.recipe import Recipe

Batch = tuple[np.ndarray, ...]

_BYTES_AHEAD = 2**27
_BYTES_KEPT = 2**29
_BYTES_PER_EXECUTION = 2**26


class Feed(keras.utils.PyDataset):
    """A stream of batches that Keras can index.

    Keras reads the first batches more than once, to learn their shapes, which would shift a
    plain generator. Here a read out of order starts the stream again, so an index always gives
    the same batch.
    """

    def __init__(
        self, stream: Callable[[], Iterator[Batch]], length: int, batch_bytes: int
    ) -> None:
        super().__init__()
        self._stream, self._length = stream, length
        self._depth = min(96, max(2, _BYTES_AHEAD // batch_bytes))
        self._kept: list[Batch] | None = [] if length * batch_bytes <= _BYTES_KEPT else None
        self._reader: Generator[Batch, None, None] | None = None
        self._position = 0
        # TensorFlow reads from threads of its own.
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Batch:
        with self._lock:
            if self._kept is not None and index < len(self._kept):
                return self._kept[index]
            if self._reader is None or index < self._position:
                self._reader, self._position = _ahead(self._stream(), self._depth), 0
            while self._position <= index:
                batch = next(self._reader)
                if self._kept is not None:
                    self._kept.append(batch)
                self._position += 1
            return batch


def _ahead(batches: Iterator[Batch], depth: int) -> Generator[Batch, None, None]:
    pool = ThreadPoolExecutor(1)
    try:
        pending = deque(pool.submit(next, batches, ()) for _ in range(depth))
        while batch := pending.popleft().result():
            pending.append(pool.submit(next, batches, ()))
            yield batch
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def for_training(
    split: Split, recipe: Recipe, first_epoch: int, share: slice, binary: bool = False
) -> Feed:
    """Feed every epoch from `first_epoch` on, so that one epoch's end overlaps the next's start.

    `share` is this process's part of each batch. With `binary`, a label is one column of two.
    """
    epochs = range(first_epoch, recipe.epochs)

    def stream() -> Iterator[Batch]:
        for x, y in itertools.chain.from_iterable(map(one_epoch, epochs)):
            yield x[share], _as_rows(y[share], split.classes, binary)

    def one_epoch(epoch: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return split.batches(
            recipe.batch_size,
            seed=recipe.seed,
            epoch=epoch,
            augmentation=recipe.augmentation,
            drop_remainder=True,
        )

    length = len(epochs) * (len(split) // recipe.batch_size)
    return Feed(stream, length, _bytes(split, recipe.batch_size))


def for_evaluation(split: Split, batch_size: int, share: slice, binary: bool = False) -> Feed:
    """Feed every image once. Rows of weight 0 fill the last batch."""

    def stream() -> Iterator[Batch]:
        for x, y in split.batches(batch_size):
            rows = np.arange(batch_size)[share]
            real = rows < len(x)
            labels = _as_rows(y[rows * real], split.classes, binary)
            yield x[rows * real], labels, real.astype(np.float32)

    return Feed(stream, math.ceil(len(split) / batch_size), _bytes(split, batch_size))


def steps_per_execution(split: Split, batch_size: int) -> int:
    """Return how many steps to hand an accelerator at once.

    The number divides the epoch, because a shorter last group would be compiled separately.
    """
    most = min(40, max(1, _BYTES_PER_EXECUTION // _bytes(split, batch_size)))
    return max(n for n in range(1, most + 1) if len(split) // batch_size % n == 0)


def _bytes(split: Split, batch_size: int) -> int:
    return 4 * batch_size * (math.prod(split.input_shape) + split.classes)


def _as_rows(y: np.ndarray, classes: int, binary: bool) -> np.ndarray:
    rows = y if y.ndim == 2 else (y[:, None] == np.arange(classes)).astype(np.float32)
    return rows[:, 1:].copy() if binary else rows
