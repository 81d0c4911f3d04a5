"""The state of an unfinished run, saved after each epoch without holding training up.

Keras's own files leave out the state of dropout's random numbers, and are not written atomically.
"""

import copy
import json
import zipfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_lrr.experiments import files
from keras_lrr.experiments.errors import ExperimentError
from keras_lrr.experiments.records import Epoch, Record

FILE = "checkpoint.npz"


def variables(model: keras.Model) -> list[keras.Variable]:
    """Return all that training changes: weights, statistics, seed states and optimizer state."""
    return [*model.variables, *model.optimizer.variables]


def load(folder: Path, model: keras.Model) -> tuple[list[Epoch], list[np.ndarray]]:
    """Return the saved history and the values of `variables(model)`, or two empty lists."""
    path = folder / FILE
    if not path.exists():
        return [], []
    try:
        with np.load(path) as saved:
            history = json.loads(saved["history"].item())
            values = [saved[f"arr_{index}"] for index in range(len(saved.files) - 1)]
        if [value.shape for value in values] != [tuple(v.shape) for v in variables(model)]:
            raise ValueError("it does not fit the model")
    except (EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise ExperimentError(
            f"Cannot resume from {path}: {error}. Delete it to start that run again."
        ) from None
    return history, values


class Saver:
    """Writes a run's checkpoint and record in a thread.

    If the disk is slower than an epoch, a newer state replaces the one that is still waiting.
    Of several processes only one `writes`, but all must give their devices the same work.
    """

    def __init__(self, folder: Path, writes: bool) -> None:
        self._folder, self._enabled = folder, writes
        self._pool = ThreadPoolExecutor(1)
        self._writes: list[Future[None]] = []

    def save(self, model: keras.Model, record: Record) -> None:
        """Start saving the present state. An earlier write's failure is raised here."""
        self._writes = [write for write in self._writes if not write.cancel()]
        while self._writes and self._writes[0].done():
            self._writes.pop(0).result()
        # Copies on the device are quick, and the next step may overwrite the originals.
        values = [keras.ops.copy(keras.ops.convert_to_tensor(v)) for v in variables(model)]
        if self._enabled:
            self._writes.append(self._pool.submit(self._write, values, copy.deepcopy(record)))

    def _write(self, values: list[Any], record: Record) -> None:
        # The record goes first, so that no checkpoint is ever without its settings.
        record.write(self._folder)
        with files.replacing(self._folder / FILE) as draft:
            arrays = map(keras.ops.convert_to_numpy, values)
            np.savez(draft, *arrays, history=json.dumps(record.history))

    def close(self) -> None:
        """Wait for what is being written."""
        self._pool.shutdown()
        for write in self._writes:
            write.result()
