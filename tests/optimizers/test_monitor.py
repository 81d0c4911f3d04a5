"""`OptimizerMonitor` against the float64 rules and plain arithmetic."""

import csv

import harness
import keras
import numpy as np
import pytest
from harness import array, assert_close, fit, make, small_data, small_model

from keras_lrr import CosineAnnealing, OptimizerMonitor


def flat(model):
    return np.concatenate([array(w).ravel() for w in model.trainable_weights])


class Trail(keras.callbacks.Callback):
    """The weights before the first step and after every execution."""

    def on_train_begin(self, logs=None):
        self.weights = [flat(self.model)]

    def on_train_batch_end(self, batch, logs=None):
        self.weights.append(flat(self.model))

    def ratio(self, start, stop):
        before, after = self.weights[start], self.weights[stop]
        return np.linalg.norm(after - before) / np.linalg.norm(before)


def test_the_logs_reach_a_csv_file_and_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    rate = CosineAnnealing(0.01, 8, final_fraction=0)
    model, trail = small_model(make("ShampooW", learning_rate=rate, max_update_ratio=1e-3)), Trail()
    writers = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.TensorBoard(tmp_path, write_graph=False),
    ]
    fit(model, small_data(), epochs=2, callbacks=[trail, OptimizerMonitor(), *writers])
    with open(tmp_path / "log.csv", encoding="utf-8") as file:
        first, second = (
            {k: float(v) for k, v in row.items() if v != "NA"} for row in csv.DictReader(file)
        )
    assert [first["learning_rate"], second["learning_rate"]] == pytest.approx([0.005, 0], abs=1e-8)
    assert first["update_ratio"] == pytest.approx(trail.ratio(1, 2), rel=1e-3)
    assert second["update_ratio"] == pytest.approx(trail.ratio(5, 6), rel=1e-3)
    # Two matrices are over so low a bound on each of four steps.
    assert first["bounded_updates"] == second["bounded_updates"] == 8
    assert first["failed_roots"] == 0
    tags = EventAccumulator(str(tmp_path / "train")).Reload().Tags()["tensors"]
    assert {f"epoch_{name}" for name in first if name != "epoch"} <= set(tags)


@harness.on_torch
def test_it_counts_failed_roots():
    x, y = small_data()
    history = fit(small_model(make("ShampooW")), (x, y * np.nan), callbacks=[OptimizerMonitor()])
    # Steps 1 to 3 take the roots of 7 blocks.
    assert history["failed_roots"] == [21]


@harness.on_torch
@pytest.mark.parametrize(
    ("settings", "batch_size", "span"),
    [({"gradient_accumulation_steps": 3}, 8, (1, 3)), ({"use_ema": True}, 48, (0, 1))],
)
def test_it_finds_a_real_update(settings, batch_size, span):
    model, trail, data = small_model(make("AdaGradW", **settings)), Trail(), small_data()
    swap = [keras.callbacks.SwapEMAWeights()] if "use_ema" in settings else []
    callbacks = [trail, OptimizerMonitor(), *swap]
    history = fit(model, data, batch_size, validation_data=data, callbacks=callbacks)
    assert history["update_ratio"] == pytest.approx([trail.ratio(*span)], rel=1e-3)
    assert "failed_roots" not in history


@pytest.mark.backend("tensorflow", "jax")
def test_several_steps_an_execution():
    model, trail = small_model(keras.optimizers.SGD(), steps_per_execution=4), Trail()
    history = fit(model, small_data(), 4, callbacks=[trail, OptimizerMonitor()])
    assert history["update_ratio"] == pytest.approx([trail.ratio(1, 2) / 4], rel=1e-3)


@harness.on_torch
def test_it_sees_through_loss_scaling_and_changes_nothing():
    models = [
        small_model(keras.optimizers.LossScaleOptimizer(make("ShampooW"), 2.0)) for _ in range(2)
    ]
    fit(models[0], small_data(), epochs=2)
    history = fit(models[1], small_data(), epochs=2, callbacks=[OptimizerMonitor()])
    assert history["learning_rate"] == pytest.approx([0.01] * 2)
    assert history["failed_roots"] == [0, 0]
    assert_close(*(model.weights for model in models), atol=0, rtol=0)


@pytest.mark.backend("tensorflow")
def test_under_a_strategy_it_logs_what_one_device_does():
    import tensorflow as tf

    alone = fit(small_model(make("ShampooW")), small_data(), callbacks=[OptimizerMonitor()])
    reduction = tf.distribute.ReductionToOneDevice()
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], reduction).scope():
        mirrored = fit(small_model(make("ShampooW")), small_data(), callbacks=[OptimizerMonitor()])
    for name in ("update_ratio", "learning_rate", "bounded_updates"):
        assert mirrored[name] == pytest.approx(alone[name], rel=1e-3)


@pytest.mark.backend("torch")
def test_a_model_with_optimizers_of_its_own():
    model, own = small_model("rmsprop"), keras.optimizers.SGD(0.25)
    kernel = model.weights[0]
    own.build([kernel])

    def train_step(data):
        own.apply([kernel.value.detach().clone()], [kernel])
        return {}

    model.train_step = train_step
    with pytest.raises(ValueError, match=r"does not train with `model\.optimizer`.*optimizer="):
        fit(model, small_data(), callbacks=[OptimizerMonitor()])
    model.generator_optimizer = own
    with pytest.raises(ValueError, match="of its own, `generator_optimizer`"):
        fit(model, small_data(), callbacks=[OptimizerMonitor()])
    history = fit(model, small_data(), callbacks=[OptimizerMonitor(own, prefix="g_")])
    assert history["g_learning_rate"] + history["g_update_ratio"] == pytest.approx([0.25, 0.25])
