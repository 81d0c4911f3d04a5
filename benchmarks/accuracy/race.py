"""Contenders that train side by side in time, with only one of them running at any moment.

Each is a call of `compare` in a process of its own, so that it pays for all its own compiling.
After every epoch it stops, and the turn goes to whichever has had the fewest seconds. A change in
the machine's speed therefore affects all of them alike.
"""

import functools
import math
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import keras

from benchmarks import processes
from benchmarks.accuracy import contenders
from benchmarks.accuracy.contenders import ADAMW, OURS, PEERS, TUNED
from benchmarks.accuracy.workloads import Splits, Workload
from keras_lrr.experiments import compare
from keras_lrr.experiments.storage.records import Record

#: Every run is cut into this many epochs.
EPOCHS = 50
# A baseline's figure is its last one. The few before it serve only the plot.
_SCORED = {
    OURS: (2, 3, 4, 5, 6, 8, 10, 12, 14, 16, 19, 22, 26, 30, 36, 43),
    **dict.fromkeys((ADAMW, TUNED), (3, 6, 12, 25, 37)),
}


def run(
    task: Workload, splits: Splits, labels: Sequence[str], tuned: dict[str, float], seed: int
) -> list[Record]:
    """Train each contender for the workload's steps. A peer also ends when AdamW's time is up."""
    contend = functools.partial(_contend, task, splits, seed)
    pipes = {
        label: processes.start(functools.partial(contend, label, contenders.maker(label, tuned)))
        for label in labels
    }
    seconds, records = dict.fromkeys(labels, 0.0), {}
    while running := [label for label in labels if label not in records]:
        label = min(running, key=seconds.__getitem__)
        time_is_up = label in PEERS and ADAMW in records and seconds[label] >= seconds[ADAMW]
        pipes[label].send(not time_is_up)
        if isinstance(reply := processes.reply(pipes[label]), Record):
            records[label] = reply
        else:
            seconds[label] += reply
    return [records[label] for label in labels]


def _contend(
    task: Workload,
    splits: Splits,
    seed: int,
    label: str,
    make: Callable[[int], Any],
    pipe: Connection,
) -> Record:
    pipe.recv()
    [record] = compare(
        task.model,
        splits.batches(task.batch_size, task.steps + 1, seed),
        validation_data=splits.validation,
        optimizers={label: make},
        epochs=EPOCHS,
        steps_per_epoch=task.steps // EPOCHS,
        seeds=[seed],
        monitor="validation",
        mode="max" if task.metric == "accuracy" else "min",
        verbose=False,
        loss=task.loss(),
        shuffle=False,
        validation_freq=[],
        callbacks=[_Turn(task, splits, label, pipe)],
    ).records
    return record


class _Turn(keras.callbacks.Callback):
    """Hands the turn back after each epoch, and scores some epochs on a copy of the network."""

    def __init__(self, task: Workload, splits: Splits, label: str, pipe: Connection) -> None:
        super().__init__()
        self._task, self._splits, self._label, self._pipe = task, splits, label, pipe
        self._copy: keras.Model | None = None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._pipe.send(time.perf_counter() - self._start)
        self.model.stop_training = not self._pipe.recv()
        is_last = self.model.stop_training or epoch + 1 == EPOCHS or not math.isfinite(logs["loss"])
        if is_last or epoch + 1 in _SCORED.get(self._label, ()):
            logs["validation"] = self._quality(self._splits.validation)
            if is_last or self._label == OURS:
                logs["test"] = self._quality(self._splits.test)

    def _quality(self, split: Any) -> float:
        accuracy = self._task.metric == "accuracy"
        if self._copy is None:
            self._copy = self._task.network()
            self._copy.compile(loss=self._task.loss(), metrics=["accuracy"] * accuracy)
        self._copy.set_weights(self.model.get_weights())
        logs = self._copy.evaluate(*split, batch_size=250, verbose=0, return_dict=True)
        return float(f"{100 * logs['accuracy'] if accuracy else logs['loss']:.5g}")
