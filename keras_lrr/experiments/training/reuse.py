"""One compiled model for all the trials of an optimizer.

A trial's rate and decay would be constants of the compiled step. Here they are variables: the decay
is one number, and the schedule is a table with the rate of every step.
"""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_lrr.experiments.storage.records import Record
from keras_lrr.experiments.training import checkpoint
from keras_lrr.experiments.training.task import Task
from keras_lrr.optimizers._backend import hooks


class _RateTable(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, rates: keras.Variable) -> None:
        self.rates = rates

    def __call__(self, step: Any) -> Any:
        return ops.take(self.rates, ops.minimum(step, self.rates.shape[0] - 1))

    def get_config(self) -> dict[str, Any]:
        return {}


def _setting(*shape: int) -> keras.Variable:
    return keras.Variable(np.zeros(shape, "float32"), trainable=False, name=checkpoint.SETTING)


class ReusedModel:
    """Serves trials of up to `epochs` epochs that differ from `record` in rate, decay and seed."""

    def __init__(self, task: Task, record: Record, epochs: int) -> None:
        self._task, self._model = task, task.build(record.recipe)
        self._optimizer = optimizer = task.optimizer(record)
        # An optimizer takes a variable that is set as its attribute into its own.
        if not isinstance(hooks.rate_of(optimizer), keras.Variable):
            optimizer.rate_table = _setting(epochs * record.steps_per_epoch)
            # Keras's own setter, since WuCAdam's refuses.
            keras.Optimizer.learning_rate.fset(optimizer, _RateTable(optimizer.rate_table))
        if record.recipe.weight_decay:
            optimizer.weight_decay = _setting()
        task.compile(self._model, optimizer, record)
        self._model.optimizer.build(self._model.trainable_variables)
        start = _values(checkpoint.variables(self._model))
        weights = len(self._model.variables)
        self._weights, self._state = {record.recipe.seed: start[:weights]}, start[weights:]

    def prepared(self, record: Record) -> keras.Model:
        """Return the model as it is before the first step of this trial."""
        recipe, optimizer = record.recipe, self._optimizer
        if recipe.seed not in self._weights:
            self._weights[recipe.seed] = _values(self._task.build(recipe).variables)
        values = self._weights[recipe.seed] + self._state
        for variable, value in zip(checkpoint.variables(self._model), values, strict=True):
            variable.assign(value.copy())
        rate = hooks.rate_of(self._task.optimizer(record))
        if isinstance(rate, keras.Variable):
            optimizer.learning_rate = rate.numpy()
        else:
            steps = np.arange(optimizer.rate_table.shape[0], dtype="int32")
            optimizer.rate_table.assign(_at_every_step(rate, steps))
        if isinstance(optimizer.weight_decay, keras.Variable):
            optimizer.weight_decay.assign(recipe.weight_decay)
        keras.utils.set_random_seed(recipe.seed)
        return self._model


def _at_every_step(schedule: Any, steps: np.ndarray) -> Any:
    if type(schedule).__module__.startswith("keras_lrr"):
        return schedule(steps)
    # Keras's schedules branch on the step, so they take one at a time.
    return np.array([float(schedule(step)) for step in steps])


def _values(variables: list[keras.Variable]) -> list[np.ndarray]:
    return [np.array(variable.numpy()) for variable in variables]
