"""Training one run with `fit`, from its checkpoint if it has one."""

import contextlib
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_lrr.data import Split
from keras_lrr.experiments import checkpoint, feed, files, machine, methods
from keras_lrr.experiments.devices import Devices
from keras_lrr.experiments.network import Network
from keras_lrr.experiments.progress import Progress
from keras_lrr.experiments.records import Epoch, Record


def train(
    record: Record, network: Network, devices: Devices, folder: Path, progress: Progress
) -> None:
    """Train until the run has finished or diverged, keeping `record` and its `folder` current."""
    recipe = record.recipe
    # Frees the last run's graphs, which would otherwise pile up over a table of runs.
    keras.utils.clear_session()
    with _policy(recipe.precision), devices.scope():
        model = _compiled_model(record, network, devices)
        _resume(model, record, devices, folder)
        if record.history:
            progress.say(f"resuming after epoch {len(record.history)}")
        if (here := machine.describe(devices)) not in record.machines:
            record.machines.append(here)
        if len(record.history) < recipe.epochs:
            _fit(model, record, network, devices, folder, progress)
        _conclude(model, record, network, devices)
    if not devices.leads:
        return
    # Outside the devices' scope, where saving would wait for the other processes.
    if record.study == "train" and record.status == "finished":
        with files.replacing(folder / "model.keras") as draft:
            model.save(draft)
    record.write(folder)
    (folder / checkpoint.FILE).unlink(missing_ok=True)


@contextlib.contextmanager
def _policy(name: str | None) -> Iterator[None]:
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def _compiled_model(record: Record, network: Network, devices: Devices) -> keras.Model:
    recipe = record.recipe
    keras.utils.set_random_seed(recipe.seed)
    model = network.build()
    optimizer = methods.build_optimizer(recipe, record.steps_per_epoch)
    methods.apply_decay(recipe, optimizer, model)
    grouped = feed.steps_per_execution(network.dataset.train, recipe.batch_size)
    model.compile(
        optimizer,
        **network.objective(),
        steps_per_execution=grouped if devices.accelerated else 1,
    )
    model.optimizer.build(model.trainable_variables)
    return model


def _resume(model: keras.Model, record: Record, devices: Devices, folder: Path) -> None:
    values: list[np.ndarray] = []

    def load() -> list[Epoch]:
        history, values[:] = checkpoint.load(folder, model) if record.history else ([], [])
        return history

    record.history = devices.ask_leader(load)
    if record.history:
        state = checkpoint.variables(model)
        values = devices.broadcast(values or [np.zeros(v.shape, v.dtype) for v in state])
        for variable, value in zip(state, values, strict=True):
            variable.assign(value)


def _evaluation(split: Split, record: Record, network: Network, devices: Devices) -> feed.Feed:
    # With no activations to keep for a gradient, a larger batch fits in the same memory.
    size = 4 * record.recipe.batch_size
    return feed.for_evaluation(split, size, devices.share(size), network.binary)


def _fit(
    model: keras.Model,
    record: Record,
    network: Network,
    devices: Devices,
    folder: Path,
    progress: Progress,
) -> None:
    recipe, done, dataset = record.recipe, len(record.history), network.dataset
    share = devices.share(recipe.batch_size)
    with (
        contextlib.closing(checkpoint.Saver(folder, writes=devices.leads)) as saver,
        contextlib.closing(machine.GpuMeter(devices.accelerated)) as meter,
    ):
        model.fit(
            feed.for_training(dataset.train, recipe, done, share, network.binary),
            validation_data=_evaluation(
                dataset.validation or dataset.test, record, network, devices
            ),
            initial_epoch=done,
            epochs=recipe.epochs,
            steps_per_epoch=record.steps_per_epoch,
            shuffle=False,
            verbose=0,
            callbacks=[_Recorder(record, devices, saver, meter, progress)],
        )


def _conclude(model: keras.Model, record: Record, network: Network, devices: Devices) -> None:
    last = record.history[-1]
    loss, accuracy = last["held_out_loss"], last["held_out_accuracy"]
    if record.study == "tune":
        # What chooses settings never sees the test set.
        record.status = "diverged" if None in (last["loss"], loss) else "finished"
        return
    if network.dataset.validation and loss is not None:
        test = _evaluation(network.dataset.test, record, network, devices)
        loss, accuracy = _scores(model.evaluate(test, verbose=0, return_dict=True))
    if last["loss"] is None or loss is None:
        record.status = "diverged"
    else:
        record.status, record.test_loss, record.test_accuracy = "finished", loss, accuracy


def _scores(logs: dict[str, Any], prefix: str = "") -> tuple[float | None, float | None]:
    """Return the loss and the accuracy in percent, or neither if the loss is not finite."""
    loss = float(logs[f"{prefix}entropy"])
    if not math.isfinite(loss):
        return None, None
    return float(f"{loss:.5g}"), round(100 * float(logs[f"{prefix}accuracy"]), 3)


class _Recorder(keras.callbacks.Callback):
    """Adds each epoch to the record, saves a checkpoint, and stops a run that has diverged."""

    def __init__(
        self,
        record: Record,
        devices: Devices,
        saver: checkpoint.Saver,
        meter: machine.GpuMeter,
        progress: Progress,
    ) -> None:
        super().__init__()
        self._record, self._saver, self._meter, self._progress = record, saver, meter, progress
        self._devices = devices
        self._schedule = methods.build_schedule(record.recipe, record.steps_per_epoch)
        self._clock = time.perf_counter()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # Not on_train_batch_end, whose logs would make each step wait for the device.
        record = self._record
        if batch == 0:
            # Not on_epoch_begin: after that, torch's loader draws a number when it starts.
            self._devices.reseed(record.recipe.seed, len(record.history))
        self._progress.update(
            f"epoch {len(record.history) + 1}/{record.recipe.epochs}, "
            f"step {batch + 1}/{record.steps_per_epoch}",
            patience=10,
        )

    def on_test_begin(self, logs: Any = None) -> None:
        self._devices.unify(self.model)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        record, start, self._clock = self._record, self._clock, time.perf_counter()
        loss, accuracy = _scores(logs)
        held_out_loss, held_out_accuracy = _scores(logs, "val_")
        rate = float(self._schedule((epoch + 1) * record.steps_per_epoch - 1))
        record.history.append(
            {
                "epoch": epoch + 1,
                "loss": loss,
                "accuracy": accuracy,
                "held_out_loss": held_out_loss,
                "held_out_accuracy": held_out_accuracy,
                "learning_rate": float(f"{rate:.4g}"),
                "seconds": round(self._clock - start, 3),
                "gpu_percent": self._meter.read(),
            }
        )
        if loss is None:
            self.model.stop_training = True
            return
        self._saver.save(self.model, record)
        self._progress.update(
            f"epoch {epoch + 1}/{record.recipe.epochs}, loss {loss:.4f}, "
            f"held-out accuracy {held_out_accuracy}%, {self._clock - start:.2f} s"
        )
