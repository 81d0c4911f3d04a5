"""What the training loop asks of a model and its data."""

import math
from typing import Any

import keras

from keras_lrr.experiments.config import guide, optimizers, papers
from keras_lrr.experiments.config.recipe import Recipe
from keras_lrr.experiments.errors import ExperimentError
from keras_lrr.experiments.storage.records import Epoch, Record
from keras_lrr.experiments.training.devices import Devices


def count_weights(model: keras.Model) -> int:
    return sum(math.prod(weight.shape) for weight in model.trainable_weights)


class Task:
    """A model and its data, on some devices."""

    def __init__(self, devices: Devices) -> None:
        self.devices = devices

    def plan(self, study: str, cell: str, recipe: Recipe) -> Record:
        """Return the record of a run that has not begun, with nothing in its recipe left open."""
        raise NotImplementedError

    def build(self, recipe: Recipe) -> keras.Model:
        """Return a model with the weights that the recipe's seed starts from."""
        raise NotImplementedError

    def optimizer(self, record: Record) -> Any:
        """Return a new optimizer."""
        return optimizers.build_optimizer(record.recipe, record.steps_per_epoch)

    def compile(self, model: keras.Model, optimizer: Any, record: Record) -> None:
        raise NotImplementedError

    def fit_arguments(self, record: Record) -> dict[str, Any]:
        """Return the data and the callbacks for the epochs that the run has left."""
        raise NotImplementedError

    def figures(self, logs: dict[str, Any], record: Record) -> tuple[Epoch, bool]:
        """Return what the history keeps of an epoch's logs, and whether the run has diverged."""
        raise NotImplementedError

    def conclude(self, model: keras.Model, record: Record) -> None:
        """Add any final scores to a run that has not diverged."""

    def _checked(self, record: Record, weights: int) -> Record:
        """Let the tuning guide fill in the recipe, and check it before anything trains."""
        given, steps = record.recipe, record.steps_per_epoch
        if given.epochs * steps >= 2**31:
            raise ExperimentError(
                f"A run has fewer than 2**31 steps, so with {steps} in an epoch, epochs must be at "
                f"most {(2**31 - 1) // steps}. Received: {given.epochs}"
            )
        if record.study not in papers.STUDIES:
            record.recipe = guide.complete(given, steps, weights, self.devices.accelerated)
            record.guided = guide.chosen(given, record.recipe)
        return record
