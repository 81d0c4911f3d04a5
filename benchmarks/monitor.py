"""What `OptimizerMonitor` adds to an epoch: `python -m benchmarks.monitor`, on `KERAS_BACKEND`."""

import statistics
import time
from typing import Any

import keras
import numpy as np

import keras_lrr
from benchmarks.step.workloads import WORKLOADS

#: A model, the steps of its epoch, and how many pairs of epochs to time.
CASES = [("mlp", 10, 40), ("mlp", 200, 20)]
_HOOKS = ("on_epoch_begin", "on_train_batch_begin", "on_epoch_end")


class Alternating(keras_lrr.OptimizerMonitor):
    """Monitors every other epoch, and notes when each epoch ends."""

    def __init__(self) -> None:
        super().__init__()
        self.ends: list[float] = []
        for name in _HOOKS:
            setattr(self, name, self._timed(getattr(self, name), name == _HOOKS[-1]))

    def _timed(self, hook: Any, ends_epoch: bool) -> Any:
        def timed(*arguments: Any, **keywords: Any) -> None:
            if len(self.ends) % 2:
                hook(*arguments, **keywords)
            if ends_epoch:
                self.ends.append(time.perf_counter())

        return timed


def main() -> None:
    for name, steps, pairs in CASES:
        workload, monitor = WORKLOADS[name], Alternating()
        model = workload.build()
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        # The optimizer with the shortest step shows the overhead most.
        model.compile(keras_lrr.AdaGradW(), loss)
        x, y = workload.data(model, steps * workload.cpu_batch)
        model.fit(x, y, workload.cpu_batch, 2 * pairs + 2, verbose=0, callbacks=[monitor])
        plain, watched = np.diff(monitor.ends)[1:].reshape(-1, 2).T
        extra = statistics.median(watched - plain)
        print(
            f"{keras.backend.backend()}, {name}, {steps} steps an epoch: {1e3 * extra:+.1f} ms, "
            f"{extra / statistics.median(plain):+.1%}"
        )


if __name__ == "__main__":
    main()
