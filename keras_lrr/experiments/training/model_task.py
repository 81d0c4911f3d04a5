"""The task of `compare` and `tune` in Python: any model, loss and data."""

import inspect
import re
import weakref
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_lrr.experiments.config import optimizers
from keras_lrr.experiments.config.recipe import CUSTOM, Recipe
from keras_lrr.experiments.storage.records import Epoch, Record
from keras_lrr.experiments.training import devices, fingerprint, user_data
from keras_lrr.experiments.training.task import Task, count_weights

_FIT = inspect.signature(keras.Model.fit).parameters.keys() - {"x", "y", "initial_epoch"}
_COMPILE = inspect.signature(keras.Model.compile).parameters.keys() - {"optimizer"}
_RATE_SETTERS = keras.callbacks.ReduceLROnPlateau, keras.callbacks.LearningRateScheduler
_MORE_IS_BETTER = re.compile(r"acc|auc|precision|recall|sensitivity|specificity|score|io_?u|simil")
# A figure's name starts with that of its output, which may be anything, such as "score".
_LESS_IS_BETTER = re.compile(r"(loss|error|entropy|divergence|hinge|mae|mape|mse|msle)(_\d+)?$")


class ModelTask(Task):
    """`arguments` are those of `fit` and of `compile`. `stored` says whether a folder is in use.

    Attributes:
        labels: Each optimizer's label, by the first part of its cells' names.
        makers: The user's functions that make optimizers, by label.
        sets_rate: Whether one of the callbacks takes the place of a schedule.
    """

    def __init__(
        self,
        build_model: Callable[[], keras.Model],
        data: Any,
        batch_size: int,
        monitor: str,
        mode: str,
        stored: bool,
        arguments: dict[str, Any],
    ) -> None:
        if isinstance(build_model, keras.Layer) or not callable(build_model):
            raise ValueError("`build_model` must be a function that returns a new model each call.")
        for name in sorted(arguments.keys() - _FIT - _COMPILE):
            raise ValueError(f"`{name}` is not an argument of `fit` or `compile` that can be set.")
        if mode not in ("auto", "min", "max"):
            raise ValueError(f"`mode` must be 'auto', 'min' or 'max'. Received: mode={mode!r}")
        super().__init__(devices.find(1))
        self._compile = {name: arguments[name] for name in arguments.keys() & _COMPILE}
        fit = {name: arguments[name] for name in arguments.keys() & _FIT}
        self._callbacks = [
            (each, dict(vars(each)))
            for each in keras.tree.flatten(fit.pop("callbacks", None) or [])
        ]
        self.sets_rate = any(isinstance(each, _RATE_SETTERS) for each, _ in self._callbacks)
        self._fit, self._steps = user_data.for_fit(data, batch_size, fit)
        self._build_model, self._monitor, self._stored = build_model, monitor, stored
        more = _MORE_IS_BETTER.search(monitor.lower()) and not _LESS_IS_BETTER.search(monitor)
        self._maximise = bool(more) if mode == "auto" else mode == "max"
        self._built = weakref.WeakValueDictionary[int, Any]()
        self._first: tuple[int, keras.Model, list[Any]] | None = None
        self._weights, self._has_loss = 0, True
        self.labels: dict[str, str] = {}
        self.makers: dict[str, optimizers.Maker] = {}

    def plan(self, study: str, cell: str, recipe: Recipe) -> Record:
        if not self._weights:
            # The first run takes this model, so that a large one is not loaded once more.
            model = self.build(recipe)
            self._first = recipe.seed, model, self.devices.random_state()
            self._weights = count_weights(model)
            compiled = self._compile or (model.compiled and model.get_compile_config()) or {}
            parts = [self._fit, self._monitor], [model, compiled | {"optimizer": None}]
            self._prints = [fingerprint.of(part) if self._stored else "" for part in parts]
        record = Record(
            study=study,
            cell=cell,
            recipe=recipe,
            dataset={"fingerprint": self._prints[0], "steps": self._steps},
            model_fingerprint=self._prints[1],
            backend=keras.backend.backend(),
            label=self.labels[cell.partition("+")[0]],
            monitor=self._monitor,
            maximise=self._maximise,
        )
        if recipe.optimizer == CUSTOM and self._stored:
            record.recipe = recipe.override(
                options={"config": fingerprint.of(self.optimizer(record))}
            )
        return self._checked(record, self._weights)

    def build(self, recipe: Recipe) -> keras.Model:
        keras.utils.set_random_seed(recipe.seed)
        first, self._first = self._first, None
        if first and first[0] == recipe.seed:
            self.devices.set_random_state(first[2])
            return first[1]
        if not isinstance(model := self._build_model(), keras.Model):
            raise ValueError(f"`build_model` must return a Keras model. Received: {model!r}")
        if not model.built:
            model(user_data.first_inputs(self._fit))
        parts = {id(part): part for part in [model, *model.trainable_weights]}
        if any(key in self._built for key in parts):
            raise ValueError(
                "`build_model` returned trainable weights that an earlier run has trained. "
                "Make or load every trainable layer inside it."
            )
        self._built.update(parts)
        return model

    def optimizer(self, record: Record) -> Any:
        recipe = record.recipe
        if recipe.optimizer != CUSTOM:
            return optimizers.build_optimizer(recipe, self._steps, settable=self.sets_rate)
        optimizer = self.makers[record.label](recipe.epochs * self._steps)
        if not isinstance(optimizer, keras.Optimizer) or optimizer.built:
            raise ValueError(f"The function for {record.label!r} must return a new optimizer.")
        if recipe.learning_rate is None:
            return optimizer
        return optimizers.with_settings(optimizer, recipe.learning_rate, recipe.weight_decay)

    def compile(self, model: keras.Model, optimizer: Any, record: Record) -> None:
        if self._compile or not model.compiled:
            model.compile(optimizer, **self._compile)
        elif isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer):
            model.optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        else:
            model.optimizer = optimizer
        self._has_loss = model.loss is not None

    def fit_arguments(self, record: Record) -> dict[str, Any]:
        # EarlyStopping, for one, would otherwise hold a run to the best figure of the last.
        for callback, attributes in self._callbacks:
            vars(callback).update(attributes)
        arguments = self._fit | {"callbacks": [callback for callback, _ in self._callbacks]}
        if isinstance(every := arguments.get("validation_freq"), int):
            last = record.recipe.epochs
            arguments["validation_freq"] = [*range(every, last, every), last]
        return user_data.resumed(arguments, len(record.history))

    def figures(self, logs: dict[str, Any], record: Record) -> tuple[Epoch, bool]:
        if any(name.startswith("val_") for name in logs) and np.ndim(logs.get(self._monitor, [])):
            raise ValueError(
                f"`monitor` must name a single figure among {', '.join(logs)}. "
                f"Received: monitor={self._monitor!r}"
            )
        # A model may make its own loss. If it does not, Keras on JAX trains on a loss of zero.
        if not self._has_loss and logs.get("loss") == 0:
            raise ValueError("The model has no loss. Pass `loss`, or compile the model with one.")
        figures = {
            name: keras.ops.convert_to_numpy(x).tolist() if np.ndim(x) else float(x)
            for name, x in logs.items()
        }
        return figures, not np.isfinite(
            [figures.get(name, 0) for name in ("loss", "val_loss")]
        ).all()
