"""Carrying out a list of runs: the one path behind `compare`, `train` and `reproduce`."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import keras

from keras_lrr import data
from keras_lrr.experiments import methods, report, training
from keras_lrr.experiments.devices import Devices
from keras_lrr.experiments.errors import ExperimentError
from keras_lrr.experiments.folder import Folder
from keras_lrr.experiments.progress import Progress
from keras_lrr.experiments.recipe import Recipe
from keras_lrr.experiments.records import Record, differences


def run(
    study: str, plan: Sequence[tuple[str, Recipe]], out: Path, devices: Devices
) -> list[Record]:
    """Train each `(cell, recipe)` that `out` does not hold yet, and write the report.

    The data, the optimizers' arguments and the folder are all checked before the first run.
    """
    load = functools.cache(data.load)
    datasets = [
        load(recipe.data, validation=recipe.validation, image_size=recipe.image_size)
        for _, recipe in plan
    ]
    runs = [
        _planned(study, cell, recipe, dataset, devices)
        for (cell, recipe), dataset in zip(plan, datasets, strict=True)
    ]
    folder = Folder(out)
    with contextlib.ExitStack() as held:

        def claim() -> list[dict[str, Any]]:
            held.enter_context(folder.locked())
            return list(map(asdict, folder.admit(runs)))

        runs = _agreed(list(map(Record.from_dict, devices.ask_leader(claim))), runs)
        for number, (record, dataset) in enumerate(zip(runs, datasets, strict=True), 1):
            progress = Progress(f"[{number}/{len(runs)}] {record.name}")
            if record.status != "unfinished":
                progress.say(f"kept from before, {_outcome(record)}")
                continue
            progress.update("starting", patience=0)
            training.train(record, dataset, devices, folder.place(record), progress)
            progress.say(_outcome(record))
            if devices.leads:
                report.write_results(folder)
        if devices.leads:
            report.write(folder)
    return runs


def _planned(
    study: str, cell: str, recipe: Recipe, dataset: data.Dataset, devices: Devices
) -> Record:
    """Settle what the recipe leaves to the data and the hardware, and check the rest."""
    replicas, images = len(devices.names), len(dataset.train)
    batch_size = min(recipe.batch_size, max(1, images - images % replicas))
    if batch_size % replicas:
        raise ExperimentError(
            f"A batch of {batch_size} cannot be shared among {replicas} devices. "
            "Change --batch-size or --devices."
        )
    held_out = len(dataset.validation or ())
    record = Record(
        study=study,
        cell=cell,
        recipe=recipe.override(
            data=dataset.name,
            validation=held_out,
            batch_size=batch_size,
            precision=recipe.precision or ("mixed_bfloat16" if devices.accelerated else "float32"),
        ),
        dataset={
            "fingerprint": dataset.fingerprint,
            "input_shape": list(dataset.input_shape),
            "classes": dataset.classes,
            "train": images,
            "validation": held_out,
            "test": len(dataset.test),
        },
        backend=keras.backend.backend(),
    )
    methods.build_optimizer(record.recipe, record.steps_per_epoch)
    dataset.train.batches(batch_size, seed=recipe.seed, augmentation=recipe.augmentation)
    return record


def _agreed(theirs: list[Record], runs: list[Record]) -> list[Record]:
    """Return the leading process's runs, which the others must have planned alike."""
    if [record.name for record in theirs] != [record.name for record in runs]:
        raise ExperimentError("Process 0 has other runs. Give every process the same command.")
    for leading, own in zip(theirs, runs, strict=True):
        if conflict := differences(leading.settings, own.settings):
            raise ExperimentError(f"Process 0 has {conflict}. Give every process the same.")
    return theirs


def _outcome(record: Record) -> str:
    if record.status == "diverged":
        return f"diverged in epoch {len(record.history)}"
    return f"test accuracy {record.test_accuracy:.2f}% in {record.seconds:.1f} s"
