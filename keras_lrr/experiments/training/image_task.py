"""The command's task: a named network or a model file, on an image classification set."""

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_lrr import data
from keras_lrr.data import memory, preprocessing
from keras_lrr.experiments.config import optimizers
from keras_lrr.experiments.config.recipe import Recipe
from keras_lrr.experiments.config.registry import METHODS
from keras_lrr.experiments.errors import ExperimentError
from keras_lrr.experiments.storage.records import Epoch, Record
from keras_lrr.experiments.training import feed, network
from keras_lrr.experiments.training.devices import Devices
from keras_lrr.experiments.training.task import Task


def image_tasks(devices: Devices, tell: Callable[[str], Any]) -> Callable[[Recipe], Task]:
    """Return a function from a recipe to its task, which reads each source and model once."""

    @functools.cache
    def dataset(source: str, validation: float, image_size: int | None) -> data.Dataset:
        loaded = data.load(source, validation=validation, image_size=image_size)
        list(map(tell, loaded.notes))
        return loaded

    @functools.cache
    def task(model: str, *source: Any) -> Task:
        return ImageTask(network.find(model, dataset(*source)), devices)

    return lambda recipe: task(recipe.model, recipe.data, recipe.validation, recipe.image_size)


class ImageTask(Task):
    def __init__(self, model: network.Network, devices: Devices) -> None:
        super().__init__(devices)
        self._network, self._dataset = model, model.dataset

    def plan(self, study: str, cell: str, recipe: Recipe) -> Record:
        model, dataset = self._network, self._dataset
        replicas, images = len(self.devices.names), len(dataset.train)
        batch_size = min(recipe.batch_size, max(1, images - images % replicas))
        if batch_size % replicas:
            raise ExperimentError(
                f"A batch of {batch_size} cannot be shared among {replicas} devices. "
                "Change --batch-size or --devices."
            )
        if model.precision and recipe.precision not in (None, model.precision):
            raise ExperimentError(
                f"{model.name} was saved in {model.precision}, which --precision cannot change."
            )
        # The weights have gradients, state and a checkpoint's copy, and batches wait their turn.
        # About half of the layers' outputs are kept for the gradient, on a GPU in its own memory.
        weights, outputs = model.size
        example = 4 * math.prod(dataset.input_shape) + outputs // 2 * (not self.devices.accelerated)
        needed = 4 * (6 * weights + batch_size * example)
        memory.require(needed, f"Training {model.name}", "Lower --image-size or --batch-size.")
        usual = "mixed_bfloat16" if self.devices.has_bfloat16 else "float32"
        held_out = len(dataset.validation or ())
        record = Record(
            study=study,
            cell=cell,
            recipe=recipe.override(
                data=dataset.name,
                model=model.name,
                validation=held_out,
                batch_size=batch_size,
                precision=recipe.precision or model.precision or usual,
            ),
            dataset={
                "fingerprint": dataset.fingerprint,
                "input_shape": list(dataset.input_shape),
                "classes": dataset.classes,
                "train": images,
                "validation": held_out,
                "test": len(dataset.test),
            },
            model_fingerprint=model.fingerprint,
            backend=keras.backend.backend(),
            label=METHODS[recipe.optimizer].label,
            class_names=list(dataset.class_names),
            preprocessing=preprocessing.describe(dataset),
            outputs="logits" if model.logits else "probabilities",
        )
        self.optimizer(record := self._checked(record, weights))
        dataset.train.batches(batch_size, seed=recipe.seed, augmentation=recipe.augmentation)
        return record

    def build(self, recipe: Recipe) -> keras.Model:
        keras.utils.set_random_seed(recipe.seed)
        return self._network.build()

    def compile(self, model: keras.Model, optimizer: Any, record: Record) -> None:
        optimizers.apply_decay(record.recipe, optimizer, model)
        grouped = feed.steps_per_execution(self._dataset.train, record.recipe.batch_size)
        steps = grouped if self.devices.accelerated else 1
        model.compile(optimizer, **self._network.objective(), steps_per_execution=steps)

    def fit_arguments(self, record: Record) -> dict[str, Any]:
        recipe, dataset, steps = record.recipe, self._dataset, record.steps_per_epoch
        last_steps = np.arange(1, recipe.epochs + 1, dtype="int32") * steps - 1
        schedule = optimizers.build_schedule(recipe, steps)
        self._rates = keras.ops.convert_to_numpy(schedule(last_steps))
        share, done = self.devices.share(recipe.batch_size), len(record.history)

        def reseed(batch: int, logs: Any = None) -> None:
            # Not when the epoch begins: after that, torch's loader draws a number.
            if batch == 0:
                self.devices.reseed(recipe.seed, len(record.history))

        return {
            "x": feed.for_training(dataset.train, recipe, done, share, self._network.binary),
            "validation_data": self._evaluation(dataset.validation or dataset.test, recipe),
            "steps_per_epoch": steps,
            "shuffle": False,
            "callbacks": [keras.callbacks.LambdaCallback(on_train_batch_begin=reseed)],
        }

    def _evaluation(self, split: data.Split, recipe: Recipe) -> feed.Feed:
        replicas = len(self.devices.names)
        size = min(recipe.batch_size, math.ceil(len(split) / replicas) * replicas)
        return feed.for_evaluation(split, size, self.devices.share(size), self._network.binary)

    def figures(self, logs: dict[str, Any], record: Record) -> tuple[Epoch, bool]:
        (loss, accuracy), held_out = _scores(logs), _scores(logs, "val_")
        figures = {"loss": loss, "accuracy": accuracy}
        figures |= {"held_out_loss": held_out[0], "held_out_accuracy": held_out[1]}
        figures["learning_rate"] = float(f"{self._rates[len(record.history)]:.4g}")
        return figures, loss is None

    def conclude(self, model: keras.Model, record: Record) -> None:
        last = record.history[-1]
        loss, accuracy = last["held_out_loss"], last["held_out_accuracy"]
        # What chooses settings never sees the test set.
        if self._dataset.validation and loss is not None and not record.is_trial:
            test = self._evaluation(self._dataset.test, record.recipe)
            loss, accuracy = _scores(model.evaluate(test, verbose=0, return_dict=True))
        if loss is None:
            record.status = "diverged"
        elif not record.is_trial:
            record.test_loss, record.test_accuracy = loss, accuracy


def _scores(logs: dict[str, Any], prefix: str = "") -> tuple[float | None, float | None]:
    """Return the loss and the accuracy in percent, or neither if the loss is not finite."""
    loss = float(logs[f"{prefix}entropy"])
    if not math.isfinite(loss):
        return None, None
    return float(f"{loss:.5g}"), round(100 * float(logs[f"{prefix}accuracy"]), 3)
