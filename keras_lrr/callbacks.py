"""A callback that adds what the optimizer is doing to Keras's logs."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_lrr.optimizers._backend import hooks

_COUNTERS = ("bounded_updates", "failed_roots")
_ADVICE = "Say which optimizer to watch: `OptimizerMonitor(optimizer=...)`."


def _flat(weight: keras.Variable) -> np.ndarray:
    """A view where the backend gives one, and never of half precision."""
    values = ops.convert_to_numpy(weight).reshape(-1)
    return values if values.itemsize >= 4 else values.astype("float32")


def _norm(arrays: Iterable[np.ndarray]) -> float:
    # Not `np.linalg.norm`, whose BLAS threads would go on spinning beside the training step.
    return math.sqrt(sum(float(np.einsum("i,i->", x, x)) for x in arrays))


class OptimizerMonitor(keras.callbacks.Callback):
    """Adds the optimizer's vital signs to each epoch's logs. It works with any optimizer.

    List it before `CSVLogger` and `TensorBoard`, since callbacks see the logs in turn.

    - `learning_rate`: the rate at the end of the epoch.
    - `update_ratio`: ‖Δw‖/‖w‖ over the optimizer's weights, for one update in the middle of the
      epoch. With `steps_per_execution`, it is one execution's change divided by its updates.
    - `bounded_updates`, `failed_roots`: what the epoch added to Shampoo's two counters.

    Examples:
        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
        >>> model.compile("sgd", "mse")
        >>> x, y = np.ones((8, 3)), np.ones((8, 2))
        >>> sorted(model.fit(x, y, callbacks=[OptimizerMonitor()], verbose=0).history)
        ['learning_rate', 'loss', 'update_ratio']

    Args:
        optimizer: The optimizer to watch, in a model whose `train_step` has its own, as a GAN's
            does. By default, the one that the model was compiled with.
        prefix: Put before each name in the logs, so that two monitors can be told apart.
    """

    def __init__(self, optimizer: keras.Optimizer | None = None, prefix: str = "") -> None:
        super().__init__()
        if not isinstance(optimizer, keras.Optimizer | None):
            raise ValueError(f"`optimizer` must be an optimizer. Received: optimizer={optimizer!r}")
        self._given, self._prefix = optimizer, prefix
        self._before: tuple[int, list[np.ndarray]] | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        if self._given is None:
            compiled = {self.model.optimizer, *hooks.inner_optimizers(self.model.optimizer)}
            for name, value in vars(self.model).items():
                if isinstance(value, keras.Optimizer) and value not in compiled:
                    raise ValueError(f"The model has an optimizer of its own, `{name}`. {_ADVICE}")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._counts, self._first_update = self._counters(), self._updates()
        self._before = None
        self._ratio: float | None = None
        # Rounded down to a batch that has a hook, and that a whole accumulation can follow.
        span = self.model.steps_per_execution
        middle = max(0, (self.params.get("steps") or 0) - self._accumulation()) // 2
        self._middle = middle - middle % span

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # Not on_train_batch_end, whose logs would make each step wait for the device.
        if self._ratio is not None or batch < self._middle:
            return
        if self._before:
            self._measure()
        # TensorFlow builds a model that has no input shape during its first step.
        elif weights := self._weights():
            self._before = self._updates(), [_flat(weight).copy() for weight in weights]

    def on_test_begin(self, logs: Any = None) -> None:
        self._measure()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._measure()
        self._before = None
        # Loss scaling and accumulation can leave an epoch without an update.
        may_wait = self._watched() is not self._optimizer() or self._accumulation() > 1
        if self._given is None and self._updates() == self._first_update and not may_wait:
            raise ValueError(f"The model does not train with `model.optimizer`. {_ADVICE}")
        figures = {
            "learning_rate": float(ops.convert_to_numpy(self._optimizer().learning_rate)),
            "update_ratio": math.nan if self._ratio is None else self._ratio,
            **{name: count - self._counts[name] for name, count in self._counters().items()},
        }
        logs.update({self._prefix + name: figure for name, figure in figures.items()})

    def _measure(self) -> None:
        if not self._before or not (updates := self._updates() - self._before[0]):
            return
        before, self._before = self._before[1], None
        size = _norm(before)
        for old, weight in zip(before, self._weights(), strict=True):
            old -= _flat(weight)
        self._ratio = _norm(before) / size / updates if size else math.inf

    def _watched(self) -> Any:
        # On JAX, reading `self.model` brings the variables up to date.
        model = self.model
        return self._given or model.optimizer

    def _weights(self) -> list[keras.Variable]:
        watched = self._watched()
        return hooks.trained_variables(watched) if self._given else self.model.trainable_weights

    def _optimizer(self) -> Any:
        return next(hooks.inner_optimizers(self._watched()))

    def _accumulation(self) -> int:
        return self._optimizer().gradient_accumulation_steps or 1

    def _updates(self) -> int:
        return int(ops.convert_to_numpy(self._optimizer().iterations))

    def _counters(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for optimizer in hooks.inner_optimizers(self._watched()):
            for name in _COUNTERS:
                if hasattr(optimizer, name):
                    counts[name] += int(ops.convert_to_numpy(getattr(optimizer, name)))
        return counts
