"""Carrying out runs: the one path behind `compare`, `train`, `tune` and `reproduce`."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import keras

from keras_lrr import data
from keras_lrr.experiments import guide, methods, network, report, training
from keras_lrr.experiments.devices import Devices
from keras_lrr.experiments.errors import ExperimentError
from keras_lrr.experiments.folder import Folder
from keras_lrr.experiments.network import Network
from keras_lrr.experiments.progress import Progress
from keras_lrr.experiments.recipe import Recipe
from keras_lrr.experiments.records import Record, differences


class Runner(contextlib.ExitStack):
    """Trains runs into one folder, which it holds from its first run until it is closed."""

    def __init__(self, study: str, out: Path, devices: Devices) -> None:
        super().__init__()
        self._study, self._folder, self.devices = study, Folder(out), devices
        self._load = functools.cache(data.load)
        self._networks: dict[tuple[Any, ...], Network] = {}
        self._holding = False

    def run(self, plan: Sequence[tuple[str, Recipe]], title: str | None = None) -> list[Record]:
        """Train each `(cell, recipe)` that the folder does not hold yet.

        The data, the models, the optimizers' arguments and the folder are all checked first.
        """
        runs = [self.planned(cell, recipe) for cell, recipe in plan]
        admitted = self.devices.ask_leader(lambda: list(map(asdict, self._claim(runs))))
        runs = _agreed(list(map(Record.from_dict, admitted)), runs)
        for number, (record, (_, recipe)) in enumerate(zip(runs, plan, strict=True), 1):
            progress = Progress(f"[{title or f'{number}/{len(runs)}'}] {record.name}")
            if record.status != "unfinished":
                progress.say(f"kept from before, {_outcome(record)}")
                continue
            progress.update("starting", patience=0)
            place = self._folder.place(record)
            training.train(record, self._network(recipe), self.devices, place, progress)
            progress.say(_outcome(record))
            if self.devices.leads:
                report.write_results(self._folder)
        return runs

    def report(self) -> None:
        """Write the tables and plots of the whole folder."""
        if self.devices.leads:
            report.write(self._folder)

    def planned(self, cell: str, recipe: Recipe) -> Record:
        """Settle what the recipe leaves to the data and the hardware, and check the rest."""
        model, devices = self._network(recipe), self.devices
        dataset = model.dataset
        replicas, images = len(devices.names), len(dataset.train)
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
        held_out = len(dataset.validation or ())
        usual = "mixed_bfloat16" if devices.accelerated else "float32"
        recipe = recipe.override(
            data=dataset.name,
            model=model.name,
            validation=held_out,
            batch_size=batch_size,
            precision=recipe.precision or model.precision or usual,
        )
        record = Record(
            study=self._study,
            cell=cell,
            recipe=recipe,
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
        )
        if self._study in guide.STUDIES:
            steps = record.steps_per_epoch
            record.recipe = guide.settle(recipe, steps, model.weights, devices.accelerated)
            record.guided = guide.chosen(recipe, record.recipe)
        methods.build_optimizer(record.recipe, record.steps_per_epoch)
        dataset.train.batches(batch_size, seed=recipe.seed, augmentation=recipe.augmentation)
        return record

    def _network(self, recipe: Recipe) -> Network:
        key = recipe.model, recipe.data, recipe.validation, recipe.image_size
        if key not in self._networks:
            dataset = self._load(key[1], validation=key[2], image_size=key[3])
            self._networks[key] = network.find(recipe.model, dataset)
        return self._networks[key]

    def _claim(self, runs: list[Record]) -> list[Record]:
        if not self._holding:
            self.enter_context(self._folder.locked())
            self._holding = True
        return self._folder.admit(runs)


def _agreed(theirs: list[Record], runs: list[Record]) -> list[Record]:
    """Return the leading process's runs, which the others must have planned alike."""
    if [record.name for record in theirs] != [record.name for record in runs]:
        raise ExperimentError("Process 0 has other runs. Give every process the same command.")
    for leading, own in zip(theirs, runs, strict=True):
        if conflict := differences(leading.settings, own.following(leading).settings):
            raise ExperimentError(f"Process 0 has {conflict}. Give every process the same.")
    return theirs


def _outcome(record: Record) -> str:
    if record.status == "diverged":
        return f"diverged in epoch {len(record.history)}"
    if record.test_accuracy is None:
        return f"validation accuracy {record.validation_accuracy:.2f}% in {record.seconds:.1f} s"
    return f"test accuracy {record.test_accuracy:.2f}% in {record.seconds:.1f} s"
