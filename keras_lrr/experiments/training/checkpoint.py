"""The state of an unfinished run, saved after each epoch without holding training up.

Keras's own files leave out the state of dropout's random numbers, and are not written atomically.
"""

import copy
import json
import time
import zipfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_lrr.experiments.errors import ExperimentError
from keras_lrr.experiments.storage import files
from keras_lrr.experiments.storage.records import Record
from keras_lrr.optimizers._backend import hooks

FILE = "checkpoint.npz"
#: The name of a variable that holds a trial's settings, which are no part of the state.
SETTING = "trial_setting"
# Saving may take this share of the training time, and these seconds besides.
_SHARE, _ALLOWANCE = 0.01, 0.5


def variables(model: keras.Model) -> list[keras.Variable]:
    """Return all that training changes: weights, statistics, seed states and optimizer state."""
    return [*model.variables, *(v for v in model.optimizer.variables if v.name != SETTING)]


def read(folder: Path, model: keras.Model) -> tuple[dict[str, Any], list[np.ndarray]]:
    """Return the saved `history` and `extras`, and the values of `variables(model)`."""
    path, wanted = folder / FILE, variables(model)
    try:
        with np.load(path) as saved:
            texts = {name: saved[name].item() for name in ("history", "extras") if name in saved}
            values = [saved[f"arr_{index}"] for index in range(len(saved.files) - len(texts))]
        # A checkpoint without extras has optimizer state of format 1, which has fewer variables.
        wanted = wanted if "extras" in texts else wanted[: max(len(values), len(model.variables))]
        if [value.shape for value in values] != [tuple(variable.shape) for variable in wanted]:
            raise ValueError("it does not fit the model")
        found = {name: json.loads(text) for name, text in ({"extras": "{}"} | texts).items()}
    except (EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise ExperimentError(
            f"Cannot resume from {path}: {error}. Delete it to start that run again."
        ) from None
    # NumPy reads bfloat16 back as raw bytes.
    pairs = zip(values, wanted, strict=True)
    return found, [x.view(variable.dtype) if x.dtype.kind == "V" else x for x, variable in pairs]


def restore(model: keras.Model, values: list[np.ndarray]) -> None:
    wanted = variables(model)
    for variable, value in zip(wanted, values, strict=False):
        variable.assign(value)
    if missing := set(map(id, wanted[len(values) :])):
        # Given the state of format 1, the optimizer works out the rest.
        [optimizer] = hooks.inner_optimizers(model.optimizer)
        optimizer.set_weights([v.numpy() for v in optimizer.variables if id(v) not in missing])


class Saver:
    """Writes a run's checkpoint and record in a thread.

    If the disk is slower than an epoch, a newer state replaces the one that is still waiting.
    Of several processes only one `writes`, but all must give their devices the same work.
    """

    def __init__(self, folder: Path, writes: bool) -> None:
        self._folder, self._enabled = folder, writes
        self._pool = ThreadPoolExecutor(1)
        self._writes: list[Future[None]] = []
        self._start, self._spent = time.perf_counter(), 0.0

    def is_affordable(self) -> bool:
        """Return False while epochs are so short that saving each would slow the run."""
        return self._spent <= _ALLOWANCE + _SHARE * (time.perf_counter() - self._start)

    def save(self, model: keras.Model, record: Record, extras: dict[str, Any]) -> None:
        """Start saving the present state. An earlier write's failure is raised here."""
        start, first = time.thread_time(), not self._spent
        self._writes = [write for write in self._writes if not write.cancel()]
        while self._writes and self._writes[0].done():
            self._writes.pop(0).result()
        # Copies on the device are quick, and the next step may overwrite the originals.
        values = [keras.ops.copy(keras.ops.convert_to_tensor(v)) for v in variables(model)]
        if self._enabled:
            self._writes.append(
                self._pool.submit(self._write, values, copy.deepcopy(record), extras)
            )
        # The first copies are compiled, which does not recur.
        self._spent += 1e-9 if first else time.thread_time() - start

    def _write(self, values: list[Any], record: Record, extras: dict[str, Any]) -> None:
        start = time.thread_time()
        # The record goes first, so that no checkpoint is ever without its settings.
        with files.unless_open(self._folder / "history.csv"):
            record.write(self._folder)
        with files.replacing(self._folder / FILE) as draft:
            arrays = map(keras.ops.convert_to_numpy, values)
            np.savez(draft, *arrays, history=json.dumps(record.history), extras=json.dumps(extras))
        self._spent += time.thread_time() - start

    def close(self) -> None:
        """Wait for what is being written."""
        self._pool.shutdown()
        for write in self._writes:
            write.result()
