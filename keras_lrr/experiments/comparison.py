"""`compare` from Python, for any model, loss and metric."""

import math
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_lrr import _checks
from keras_lrr._table import markdown, spread
from keras_lrr.experiments import guide, methods
from keras_lrr.experiments.network import count_weights
from keras_lrr.experiments.progress import Progress
from keras_lrr.experiments.recipe import Recipe
from keras_lrr.optimizers._backend import backend

Maker = Callable[[int], keras.optimizers.Optimizer]

_HELD_OUT = 0.2


class Table(list[dict[str, Any]]):
    """A row for each run, as `pandas.DataFrame` takes them. It prints as a summary over seeds.

    A row has `optimizer`, `seed`, `seconds`, `diverged`, and each figure of the last epoch under
    Keras's name for it, such as `loss` and `val_accuracy`.
    """

    def __str__(self) -> str:
        # A metric with a figure for each class stays in the rows alone.
        figures = [name for row in self for name in row if np.ndim(row[name]) == 0]
        names = dict.fromkeys(name for name in figures if name.startswith("val_"))
        lines = []
        for optimizer in dict.fromkeys(row["optimizer"] for row in self):
            runs = [row for row in self if row["optimizer"] == optimizer]
            done = [run for run in runs if not run["diverged"]]
            lines.append(
                {"Optimizer": optimizer}
                | {name: spread([run.get(name) for run in done], "#.4g") for name in names}
                | {
                    "Seconds": spread([run["seconds"] for run in done], ".1f"),
                    "Runs": str(len(done)),
                    "Notes": f"{len(runs) - len(done)} diverged" if done != runs else "",
                }
            )
        return markdown(lines, optional=("Notes",)) if lines else ""

    __repr__ = _repr_markdown_ = __str__


def compare(
    build_model: Callable[[], keras.Model],
    data: Any,
    *,
    validation_data: Any = None,
    optimizers: Sequence[str] | Mapping[str, str | Maker] = methods.COMPARED,
    epochs: int = 10,
    batch_size: int = 128,
    steps_per_epoch: int | None = None,
    seeds: int = 1,
    verbose: bool = True,
    **compile_arguments: Any,
) -> Table:
    """Train one model with several optimizers, from the same weights and in the same order.

    Args:
        build_model: Returns a new model on each call.
        data: `(x, y)` or `(x, y, sample_weight)` as arrays, or lists or dictionaries of them. Or
            batches: a `tf.data.Dataset`, a `PyDataset` or a torch `DataLoader`.
        validation_data: In the same forms. By default, a fixed random fifth of the arrays.
        optimizers: Names as on the command line, which get the tuning guide's settings. Or a
            dictionary from labels to such names, or to functions from the run's total steps
            to a new optimizer.
        epochs: The schedules stretch to fit.
        batch_size: For arrays.
        steps_per_epoch: For batches that have no length.
        seeds: Each optimizer runs with the seeds 0 to `seeds` − 1. They seed Python's, NumPy's
            and the backend's global generators.
        verbose: Whether to print progress.
        **compile_arguments: For `model.compile`, such as `loss` and `metrics`. By default, those
            that `build_model` compiled it with.
    """
    if isinstance(build_model, keras.Layer) or not callable(build_model):
        raise ValueError("`build_model` must be a function that returns a new model on each call.")
    if "optimizer" in compile_arguments:
        raise ValueError("Pass `optimizers`, a list of names or a dictionary, not `optimizer`.")
    epochs, seeds = _checks.whole("epochs", epochs), _checks.whole("seeds", seeds)
    feed, steps = _feed(
        data, validation_data, _checks.whole("batch_size", batch_size), steps_per_epoch
    )
    choices = _choices(optimizers, epochs)
    table, built = Table(), weakref.WeakValueDictionary[int, Any]()
    for seed in range(seeds):
        for label, choice in choices.items():
            keras.utils.set_random_seed(seed)
            model = _new_model(build_model, feed, built)
            progress = Progress(f"[{len(table) + 1}/{seeds * len(choices)}] {label}, seed {seed}")
            start = time.perf_counter()
            if isinstance(choice, Recipe):
                recipe = guide.settle(choice, steps, count_weights(model), not backend.on_cpu())
                optimizer = methods.build_optimizer(recipe, steps)
            else:
                optimizer = choice(epochs * steps)
            _compile(model, optimizer, compile_arguments)
            watch = _Watch(progress if verbose else None)
            model.fit(**feed, epochs=epochs, validation_freq=epochs, verbose=0, callbacks=[watch])
            seconds = time.perf_counter() - start
            row = {"optimizer": label, "seed": seed, "seconds": seconds, "diverged": watch.diverged}
            table.append(row | watch.logs)
            if verbose:
                progress.say("diverged" if watch.diverged else f"done in {seconds:.1f} s")
    return table


def _choices(optimizers: Any, epochs: int) -> dict[str, Recipe | Maker]:
    """Each label's recipe or function, checked before anything trains."""
    given = [optimizers] if isinstance(optimizers, str) else optimizers
    pairs = given.items() if isinstance(given, Mapping) else [(None, name) for name in given]
    choices: dict[str, Recipe | Maker] = {}
    for label, choice in pairs:
        if isinstance(choice, str):
            recipe = methods.default_recipe(choice, epochs=epochs)
            label = label or methods.METHODS[choice].label
            choices[label] = recipe
        elif label and callable(choice) and not isinstance(choice, type):
            choices[label] = choice
        else:
            raise ValueError(
                "Each run needs a new optimizer, so `optimizers` takes names, or a dictionary of "
                f"functions: {{'mine': lambda steps: ShampooW(...)}}. Received: {choice!r}"
            )
    if not choices:
        raise ValueError("`optimizers` is empty.")
    return choices


def _feed(
    data: Any, validation: Any, batch_size: int, steps: int | None
) -> tuple[dict[str, Any], int]:
    """Return the arguments of `fit` that name the data, and the steps of an epoch."""
    if isinstance(data, tuple | list):
        if len(data) not in (2, 3) or steps is not None:
            raise ValueError(
                "Arrays go in as (x, y) or (x, y, sample_weight), without `steps_per_epoch`."
            )
        data = keras.tree.map_structure(_as_array, tuple(data))
        if len(sizes := {len(x) for x in keras.tree.flatten(data)}) > 1:
            raise ValueError(f"The arrays of `data` differ in length: {sorted(sizes)}")
        if (rows := sizes.pop()) < 2:
            raise ValueError(f"`data` needs two rows or more. Received: {rows}")
        if validation is None:
            # Not Keras's `validation_split`, which takes the last rows even of sorted data.
            order, held = np.random.default_rng(0).permutation(rows), math.ceil(_HELD_OUT * rows)
            validation, data, rows = (
                _take(data, order[:held]),
                _take(data, order[held:]),
                rows - held,
            )
        feed = dict(zip(("x", "y", "sample_weight"), data, strict=False))
        feed |= {"batch_size": batch_size, "validation_data": validation}
        return feed, math.ceil(rows / batch_size)
    if hasattr(data, "shape") or isinstance(data, str | Mapping) or hasattr(data, "__next__"):
        raise ValueError(
            "`data` must be (x, y), or batches that each run can read from their start. "
            f"Received: {type(data).__name__}"
        )
    if validation is None:
        raise ValueError("Batches cannot be split: pass `validation_data` too.")
    try:
        length = len(data) if steps is None else _checks.whole("steps_per_epoch", steps)
    except TypeError:
        raise ValueError("The schedules need the run's length: pass `steps_per_epoch`.") from None
    return {"x": data, "validation_data": validation, "steps_per_epoch": steps}, length


def _as_array(x: Any) -> np.ndarray:
    if x is None or np.isscalar(x):
        raise ValueError(f"`data` must hold arrays: wrap a list in np.array. Received: {x!r}")
    return keras.ops.convert_to_numpy(x) if keras.ops.is_tensor(x) else np.asarray(x)


def _take(arrays: Iterable[Any], rows: np.ndarray) -> Any:
    return keras.tree.map_structure(lambda x: x[rows], arrays)


def _new_model(
    build: Callable[[], Any], feed: dict[str, Any], built: weakref.WeakValueDictionary[int, Any]
) -> keras.Model:
    """Return a model with its weights made, none of which an earlier run has had."""
    if not isinstance(model := build(), keras.Model):
        raise ValueError(f"`build_model` must return a Keras model. Received: {model!r}")
    if not model.built:
        x = _take(feed["x"], np.arange(1)) if "y" in feed else next(iter(feed["x"]))[0]
        model(keras.tree.map_structure(_as_array, x))
    parts = {id(part): part for part in [model, *model.trainable_weights]}
    if any(key in built for key in parts):
        raise ValueError(
            "`build_model` returned trainable weights that an earlier run has trained. "
            "Make or load every trainable layer inside it."
        )
    built.update(parts)
    return model


def _compile(model: keras.Model, optimizer: Any, arguments: dict[str, Any]) -> None:
    if arguments or not model.compiled:
        model.compile(optimizer, **arguments)
    elif isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer):
        model.optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    else:
        model.optimizer = optimizer


class _Watch(keras.callbacks.Callback):
    """Keeps the last epoch's figures, and stops a run whose loss is not finite."""

    def __init__(self, progress: Progress | None) -> None:
        super().__init__()
        self._progress, self.diverged = progress, False
        self.logs: dict[str, Any] = {}

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.logs = dict(logs)
        losses = [logs.get(name, 0.0) for name in ("loss", "val_loss")]
        self.model.stop_training = self.diverged = not np.isfinite(losses).all()
        if self._progress:
            self._progress.update(
                f"epoch {epoch + 1}/{self.params['epochs']}, loss {losses[0]:.4g}"
            )
