"""`compare` and `tune` from Python, for any model, loss and data."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_lrr import _checks
from keras_lrr.experiments import search
from keras_lrr.experiments.config import registry
from keras_lrr.experiments.config.optimizers import Maker, peak_rate
from keras_lrr.experiments.config.recipe import CUSTOM, Recipe
from keras_lrr.experiments.errors import ExperimentError
from keras_lrr.experiments.reporting import outcome, tables
from keras_lrr.experiments.reporting.results import Table
from keras_lrr.experiments.runner import Runner
from keras_lrr.experiments.storage.records import Record
from keras_lrr.experiments.training import fingerprint
from keras_lrr.experiments.training.model_task import ModelTask

Optimizers = str | Sequence[str] | Mapping[str, str | Maker]


def compare(
    build_model: Callable[[], keras.Model],
    data: Any,
    *,
    validation_data: Any = None,
    optimizers: Optimizers = registry.COMPARED,
    epochs: int = 10,
    batch_size: int = 128,
    steps_per_epoch: int | None = None,
    seeds: int | Sequence[int] = 1,
    monitor: str = "val_loss",
    mode: str = "auto",
    out: str | os.PathLike[str] | None = None,
    verbose: bool = True,
    **arguments: Any,
) -> Table:
    """Train one model with several optimizers, from the same weights and in the same order.

    Args:
        build_model: Returns a new model on each call. A trainable layer that two calls share is
            refused.
        data: `(x, y)` or `(x, y, sample_weight)` as arrays, or lists or dictionaries of them. Or
            batches: a `tf.data.Dataset`, a `PyDataset` or a torch `DataLoader`.
        validation_data: In the same forms. By default, a fixed random fifth of the arrays.
        optimizers: Names, such as "AdamW" or "auto-shampoo", which get the tuning guide's
            settings. Or a dictionary from labels to such names, or to functions from the run's
            total steps to a new optimizer. The baseline is AdamW if it is among them, and else
            the first.
        epochs: The length of each run. The schedules stretch to fit.
        batch_size: The batch size for arrays.
        steps_per_epoch: The length of an epoch, for batches that have none.
        seeds: A list of seeds, or a count for the seeds from 0. Each goes to
            `keras.utils.set_random_seed`.
        monitor: The figure in Keras's logs that measures quality, such as "val_accuracy".
        mode: "max" if more of it is better and "min" if less. "auto" goes by its name.
        out: A folder for the records, the table and the plot. A call that was stopped goes on
            from there when it is repeated.
        verbose: Whether to print progress.
        **arguments: Other arguments of `fit`, such as `callbacks` and `class_weight`, and of
            `compile`, such as `loss` and `metrics`. With none of the latter, a model that comes
            compiled keeps all but its optimizer. Each run finds a callback's attributes as they
            were at the start.

    Returns:
        A row for each run.
    """
    if "optimizer" in arguments:
        raise ValueError("Pass `optimizers`, a list of names or a dictionary, not `optimizer`.")
    arguments |= {"validation_data": validation_data, "steps_per_epoch": steps_per_epoch}
    batch_size = _checks.whole("batch_size", batch_size)
    task = ModelTask(build_model, data, batch_size, monitor, mode, out is not None, arguments)
    recipes = _recipes(task, optimizers, epochs, batch_size)
    plan = [(cell, r.override(seed=seed)) for seed in _seeds(seeds) for cell, r in recipes.items()]
    with _runner("python-compare", task, out, verbose) as runner:
        table = Table(runner.run(plan))
        runner.report()
    return table


def tune(
    build_model: Callable[[], keras.Model],
    data: Any,
    *,
    validation_data: Any = None,
    optimizers: Optimizers = "shampoow",
    trials: int = 12,
    full_runs: bool = False,
    epochs: int = 10,
    batch_size: int = 128,
    steps_per_epoch: int | None = None,
    seeds: int | Sequence[int] = 1,
    monitor: str = "val_loss",
    mode: str = "auto",
    out: str | os.PathLike[str] | None = None,
    verbose: bool = True,
    **arguments: Any,
) -> keras.Optimizer:
    """Search the rate and the weight decay, and return the best optimizer, ready for `compile`.

    Its schedule is made for this number of epochs, this batch size and this much training data.

    Args:
        build_model: As in `compare`. It is called once for each optimizer and seed.
        data: As in `compare`.
        validation_data: As in `compare`. It chooses the settings, so never pass the test set.
        optimizers: As in `compare`; `optimizer` means the same. The search starts from a name's
            settings in the tuning guide, or from those of a function's optimizer.
        trials: How many settings to try for each optimizer.
        full_runs: Whether every trial takes all the epochs. That is slower, and suits a model that
            overfits only late in its run.
        epochs: The length of a full run. By default, a trial first takes a quarter of it.
        batch_size: As in `compare`.
        steps_per_epoch: As in `compare`.
        seeds: As in `compare`. A trial's score is the mean over them.
        monitor: As in `compare`.
        mode: As in `compare`.
        out: A folder for the records, the table and a plot of the trials. A repeated call goes on
            from there, and with more `trials` it searches on.
        verbose: Whether to print progress and the table of trials.
        **arguments: As in `compare`.

    Returns:
        A new optimizer.
    """
    optimizers, trials = arguments.pop("optimizer", optimizers), _checks.whole("trials", trials)
    arguments |= {"validation_data": validation_data, "steps_per_epoch": steps_per_epoch}
    batch_size = _checks.whole("batch_size", batch_size)
    full_runs = _checks.flag("full_runs", full_runs)
    task = ModelTask(build_model, data, batch_size, monitor, mode, out is not None, arguments)
    runs: list[Record] = []
    winners: list[list[Record]] = []
    with _runner("python-tune", task, out, verbose) as runner:
        for cell, recipe in _recipes(task, optimizers, epochs, batch_size).items():
            if recipe.optimizer == CUSTOM:
                start = task.optimizer(runner.planned(cell, recipe.override(seed=_seeds(seeds)[0])))
                decay = start.weight_decay if isinstance(start.weight_decay, float | int) else 0.0
                recipe = recipe.override(learning_rate=peak_rate(start), weight_decay=decay)
            made, best = search.search(runner, recipe, trials, full_runs, _seeds(seeds), f"{cell}+")
            runs, winners = runs + made, [*winners, best]
        runner.report()
    if verbose:
        print(tables.trials(runs))
    if not (best := max(winners, key=outcome.score)):
        raise ExperimentError("Every trial diverged. Check the data and the loss.")
    return task.optimizer(best[0])


def _runner(study: str, task: ModelTask, out: Any, verbose: bool) -> Runner:
    folder = None if out is None else Path(out).expanduser()
    return Runner(study, lambda recipe: task, task.devices, folder, verbose)


def _seeds(seeds: Any) -> list[int]:
    if np.ndim(seeds) and len(seeds):
        return list(dict.fromkeys(_checks.whole("seeds", seed, minimum=0) for seed in seeds))
    return list(range(_checks.whole("seeds", seeds)))


def _recipes(task: ModelTask, optimizers: Any, epochs: int, batch_size: int) -> dict[str, Recipe]:
    """Return each optimizer's recipe by its cell, and tell the task the labels and functions."""
    given = [optimizers] if isinstance(optimizers, str) or callable(optimizers) else optimizers
    if task.sets_rate and given is registry.COMPARED:
        given = [name for name in given if name != "wuc-adam"]
    pairs = given.items() if isinstance(given, Mapping) else [(None, name) for name in given]
    common = {"data": "your data", "model": "your model", "batch_size": batch_size}
    schedule = {"schedule": "constant"} if task.sets_rate else {}
    common["epochs"], recipes = _checks.whole("epochs", epochs), {}
    for label, choice in pairs:
        if isinstance(choice, str):
            recipe = registry.default_recipe(choice := registry.named(choice), **common | schedule)
            if task.sets_rate and choice == "wuc-adam":
                raise ValueError("WuC-Adam owns its schedule, so a callback cannot set its rate.")
            label = str(registry.METHODS[choice].label if label is None else label)
        elif label is not None and callable(choice) and not isinstance(choice, type):
            recipe = Recipe(optimizer=CUSTOM, schedule="constant", learning_rate=None, **common)  # type: ignore[arg-type]
            task.makers[label := str(label)] = choice
        else:
            raise ValueError(
                "Each run needs a new optimizer, so `optimizers` takes names, or a dictionary of "
                f"functions: {{'mine': lambda steps: ShampooW(...)}}. Received: {choice!r}"
            )
        # The cell names a folder, so it must suit any file system.
        cell = "-".join([*re.findall("[a-z0-9]+", label.lower()[:40]), fingerprint.of(label)[:4]])
        task.labels[cell], recipes[cell] = label, recipe
    if not recipes:
        raise ValueError("`optimizers` is empty.")
    return recipes
