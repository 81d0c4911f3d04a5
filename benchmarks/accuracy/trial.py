"""One training run: a single call of `fit`, which stops its clock at checkpoints."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import keras

from benchmarks.accuracy.workloads import Pair, Splits, Workload

_ROWS_AT_ONCE = 250


def _loss(task: Workload) -> Any:
    if task.metric == "mse":
        return keras.losses.MeanSquaredError()
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


class Scorer:
    """Measures quality on a copy of the network, which leaves the one in training alone."""

    def __init__(self, task: Workload) -> None:
        self._metric, self.model = task.metric, task.network()
        metrics = ["accuracy"] * (task.metric == "accuracy")
        self.model.compile(loss=_loss(task), metrics=metrics)

    def quality(self, split: Pair) -> float:
        logs = self.model.evaluate(*split, batch_size=_ROWS_AT_ONCE, verbose=0, return_dict=True)
        if self._metric == "accuracy":
            return round(100 * logs["accuracy"], 2) if math.isfinite(logs["loss"]) else 0.0
        return float(f"{logs['loss']:.5g}") if math.isfinite(logs["loss"]) else math.inf


class _Checkpoints(keras.callbacks.Callback):
    """Calls `pause(step, seconds)` after each of `steps`, until it returns False."""

    def __init__(self, steps: Sequence[int], pause: Callable[[int, float], bool]) -> None:
        super().__init__()
        self._due, self._pause = list(steps), pause
        self._step, self._seconds, self._since = 0, 0.0, time.perf_counter()

    # The hook after a batch would make every step wait for its logs.
    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._due and self._step == self._due[0]:
            # Reading a weight waits for the steps that the backend has only queued.
            self.model.trainable_weights[-1].numpy()
            self._seconds += time.perf_counter() - self._since
            del self._due[0]
            if not (self._pause(self._step, self._seconds) and self._due):
                self._due, self.model.stop_training = [], True
            self._since = time.perf_counter()
        self._step += 1


def run(
    task: Workload,
    splits: Splits,
    make: Callable[[], Any],
    seed: int,
    checkpoints: Sequence[int],
    pause: Callable[[keras.Model, int, float], bool],
) -> None:
    """Train from the seed's weights. The clock starts before `make()` makes the optimizer."""
    keras.config.set_dtype_policy("mixed_bfloat16" if task.gpu else "float32")
    keras.utils.set_random_seed(seed)
    model = task.network()
    # The last checkpoint falls at the start of one more batch.
    batches = splits.batches(task.batch_size, checkpoints[-1] + 1, seed)
    clock = _Checkpoints(checkpoints, lambda step, seconds: pause(model, step, seconds))
    model.compile(make(), _loss(task))
    model.fit(batches, shuffle=False, verbose=0, callbacks=[clock])
