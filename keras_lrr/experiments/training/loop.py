"""The training loop: one run with `fit`, from its checkpoint if it has one."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_lrr.experiments.storage import files
from keras_lrr.experiments.storage.records import Record
from keras_lrr.experiments.training import checkpoint, machine
from keras_lrr.experiments.training.reuse import ReusedModel
from keras_lrr.experiments.training.task import Task

# What Keras's callbacks, such as EarlyStopping, remember from one epoch to the next.
_CALLBACK_STATE = ("best", "best_epoch", "wait", "cooldown_counter")


class Trainer:
    """Trains runs. Given `trial_epochs`, the most that any has, it compiles once an optimizer."""

    def __init__(self, trial_epochs: int | None = None) -> None:
        self._trial_epochs = trial_epochs
        self._reused: dict[str, ReusedModel] = {}

    def train(
        self, record: Record, task: Task, folder: Path | None, show: Callable[..., None]
    ) -> None:
        """Train until the run has finished or diverged, keeping `record` and `folder` current."""
        devices = task.devices
        if not (record.from_python or self._reused):
            # Frees the last run's graphs, which would otherwise pile up over a table of runs.
            keras.utils.clear_session()
        with _policy(record.recipe.precision), devices.scope():
            model, start = self._compiled(record, task)
            extras = _resume(model, record, task, folder) if folder else {}
            if record.history:
                show(f"resuming after epoch {len(record.history)}", stays=True)
            if folder and (here := machine.describe(devices)) not in record.machines:
                record.machines.append(here)
            if len(record.history) < record.recipe.epochs and not extras.get("stopped"):
                _Recorder(record, task, start, extras, show).fit(model, folder)
            if record.status == "unfinished":
                record.status = "finished"
                task.conclude(model, record)
        if not (folder and devices.leads):
            return
        # Outside the devices' scope, where saving would wait for the other processes.
        if record.study == "train" and record.status == "finished":
            with files.replacing(folder / "model.keras") as draft:
                model.save(draft)
        with files.unless_open(folder / "history.csv"):
            record.write(folder)
            (folder / checkpoint.FILE).unlink(missing_ok=True)

    def _compiled(self, record: Record, task: Task) -> tuple[keras.Model, float]:
        """Return the model, and the time at which the work that its optimizer needs began."""
        if self._trial_epochs:
            if record.label not in self._reused:
                self._reused = {record.label: ReusedModel(task, record, self._trial_epochs)}
            return self._reused[record.label].prepared(record), time.perf_counter()
        model, start = task.build(record.recipe), time.perf_counter()
        task.compile(model, task.optimizer(record), record)
        model.optimizer.build(model.trainable_variables)
        return model, start


def warm_up() -> None:
    """Start the backend, so that the first of several timed runs does not pay for that."""
    if keras.distribution.distribution():
        return  # Its batch would have to suit the user's devices.
    inputs = keras.Input((1,))
    model = keras.Model(inputs, keras.layers.Dense(1, kernel_initializer="zeros")(inputs))
    model.compile("sgd", "mse")
    model.fit(np.ones((8, 1)), np.ones((8, 1)), verbose=0)


@contextlib.contextmanager
def _policy(name: str | None) -> Iterator[None]:
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name or before)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def _resume(model: keras.Model, record: Record, task: Task, folder: Path) -> dict[str, Any]:
    values: list[np.ndarray] = []

    def read() -> dict[str, Any]:
        saved: dict[str, Any] = {"history": [], "extras": {}}
        if record.history and (folder / checkpoint.FILE).exists():
            saved, values[:] = checkpoint.read(folder, model)
        return saved | {"count": len(values)}

    saved = task.devices.ask_leader(read)
    record.history = saved["history"]
    if record.history:
        wanted = checkpoint.variables(model)[: saved["count"]]
        values = values or [np.zeros(variable.shape, variable.dtype) for variable in wanted]
        checkpoint.restore(model, task.devices.broadcast(values))
    return saved["extras"]


class _Recorder(keras.callbacks.Callback):
    """Adds each epoch to the record, saves a checkpoint, and stops a run that has diverged."""

    def __init__(
        self,
        record: Record,
        task: Task,
        start: float,
        extras: dict[str, Any],
        show: Callable[..., None],
    ) -> None:
        super().__init__()
        self._record, self._task, self._extras, self._show = record, task, extras, show
        self._devices, self._start = task.devices, start
        # The clock of training alone runs from `_began` to `_ended`.
        self._began: float | None = start
        self._ended: float | None = None

    def fit(self, model: keras.Model, folder: Path | None) -> None:
        record, devices = self._record, self._devices
        arguments = self._task.fit_arguments(record)
        self._callbacks = arguments.pop("callbacks")
        stop_clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: self._stop_clock())
        gpus = len(devices.names) // devices.processes if devices.accelerated and folder else 0
        with contextlib.ExitStack() as stack:
            self._saver = checkpoint.Saver(folder, writes=devices.leads) if folder else None
            self._meter = machine.GpuMeter(gpus)
            stack.callback(self._meter.close)
            if self._saver:
                stack.callback(self._saver.close)
            model.fit(
                **arguments,
                initial_epoch=len(record.history),
                epochs=record.recipe.epochs,
                verbose=0,
                callbacks=[stop_clock, *self._callbacks, self],
            )

    def _stop_clock(self) -> None:
        self._ended = self._ended or time.perf_counter()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._began, self._ended = self._began or time.perf_counter(), None
        if random_state := self._extras.pop("random_state", None):
            self._devices.set_random_state(random_state)
            for callback in self._callbacks:
                vars(callback).update(self._extras["callbacks"].get(_identity(callback), {}))

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # Not on_train_batch_end, whose logs would make each step wait for the device.
        record = self._record
        if batch and record.first_step_seconds is None:
            record.first_step_seconds = round(time.perf_counter() - self._start, 3)
        self._show(
            f"epoch {len(record.history) + 1}/{record.recipe.epochs}, "
            f"step {batch + 1}/{record.steps_per_epoch}",
            patience=10,
        )

    def on_test_begin(self, logs: Any = None) -> None:
        self._stop_clock()
        self._devices.unify(self.model)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        record, start, self._start = self._record, self._start, time.perf_counter()
        figures, diverged = self._task.figures(logs, record)
        timings = {
            "seconds": round(self._start - start, 4),
            "gpu_percent": self._meter.read(),
            "training_seconds": round((self._ended or 0) - (self._began or 0), 4),
        }
        record.history.append({"epoch": epoch + 1} | figures | timings)
        self._began = None
        if diverged:
            record.status, self.model.stop_training = "diverged", True
            return
        if self._saver and (self._devices.processes > 1 or self._saver.is_affordable()):
            self._saver.save(self.model, record, self._current_extras())
        shown = (name for name in ("loss", record.monitor) if figures.get(name) is not None)
        texts = (f"{name} {figures[name]:.4g}" for name in shown)
        self._show(", ".join([f"epoch {epoch + 1}/{record.recipe.epochs}", *texts]))

    def _current_extras(self) -> dict[str, Any]:
        """Return what a run needs besides its variables in order to go on as it would have."""
        remembered = {
            _identity(callback): {
                name: np.asarray(value).item()
                for name, value in vars(callback).items()
                if name in _CALLBACK_STATE and np.isscalar(value)
            }
            for callback in self._callbacks
        }
        random_state, stopped = self._devices.random_state(), bool(self.model.stop_training)
        return {"random_state": random_state, "callbacks": remembered, "stopped": stopped}


def _identity(callback: keras.callbacks.Callback) -> str:
    return f"{type(callback).__name__} {getattr(callback, 'monitor', '')}"
