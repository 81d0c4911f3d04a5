"""The contract, part 4: several devices give what one does."""

import functools

import keras
import numpy as np
import pytest
from cluster import run_two_workers
from harness import (
    assert_close,
    assert_finite,
    fit,
    make,
    small_data,
    small_model,
    snapshot,
)

OPTIONS = {
    "clipnorm": {"clipnorm": 0.1},
    "global_clipnorm": {"global_clipnorm": 0.1},
    "clipvalue": {"clipvalue": 0.02},
    "accumulation": {"gradient_accumulation_steps": 2},
    "ema": {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 3},
}
EVERYTHING = OPTIONS["global_clipnorm"] | OPTIONS["accumulation"] | OPTIONS["ema"]
on_tensorflow = pytest.mark.backend("tensorflow")


@functools.cache
def mirrored(replicas):
    import tensorflow as tf

    devices = [f"CPU:{i}" for i in range(replicas)]
    # TensorFlow's default collectives allow one number of replicas in a process.
    reduction = None if replicas == 3 else tf.distribute.ReductionToOneDevice()
    return tf.distribute.MirroredStrategy(devices, reduction)


def assert_replicas_identical(model):
    for variable in model.weights + model.optimizer.variables:
        first, *others = (copy.numpy() for copy in variable.value.values)
        for other in others:
            np.testing.assert_array_equal(first, other, variable.path)


def check_against_one_device(name, replicas, tokens=False, dtype=None, **options):
    single = small_model(make(name, **options), dtype, tokens)
    with mirrored(replicas).scope():
        several = small_model(make(name, **options), dtype, tokens)
    for model in (single, several):
        fit(model, small_data(96, tokens))
    # Turning a basis among near-equal eigenvalues magnifies float32's rounding.
    atol = 2e-4 if name == "AutoShampoo" else 1e-5
    assert_close(snapshot(several), snapshot(single), atol, rtol=1e-4)
    assert_replicas_identical(several)


@on_tensorflow
@pytest.mark.parametrize("name", ["AutoShampoo", "ShampooW-extras"])
def test_mirrored_with_every_option_at_once(name):
    check_against_one_device(name, 2, tokens=True, **EVERYTHING)


@on_tensorflow
@pytest.mark.parametrize("name", ["WuCAdam"])
def test_mirrored_alone(name):
    check_against_one_device(name, 2)


@on_tensorflow
@pytest.mark.parametrize("option", ["clipnorm"])
def test_mirrored_with_each_option(option):
    check_against_one_device("AdaGradW", 2, tokens=True, **OPTIONS[option])


@on_tensorflow
@pytest.mark.parametrize("name", ["AdaGradW"])
def test_a_last_batch_that_leaves_replicas_empty(name):
    with mirrored(3).scope():
        model = small_model(make(name, clipnorm=1.0), tokens=True)
    fit(model, small_data(25, tokens=True), epochs=2)
    assert model.optimizer.iterations.numpy() == 6
    assert_finite(model.weights + model.optimizer.variables)
    assert_replicas_identical(model)


@on_tensorflow
@pytest.mark.core
@pytest.mark.parametrize(("name", "options"), [("AdaGradW", EVERYTHING)])
def test_an_overflow_on_any_one_replica_is_skipped(name, options):
    with mirrored(3).scope():
        model = small_model(make(name, **options), "mixed_float16")
    scaler, (x, y) = model.optimizer, small_data(12)
    fit(model, (x, y))
    state = model.weights + scaler.inner_optimizer.variables
    before, scale = [v.numpy() for v in state], scaler.dynamic_scale.numpy()
    for replica in range(3):
        spoiled = y.copy()
        spoiled[4 * replica] = 6e4
        fit(model, (x, spoiled))
        assert_close(state, before, atol=0, rtol=0)
    assert scaler.dynamic_scale.numpy() == scale / 8
    fit(model, (x, y), epochs=3)
    assert not np.array_equal(model.weights[0].numpy(), before[0])
    assert_finite(state)
    assert_replicas_identical(model)


@on_tensorflow
def test_an_eager_strategy_loop_that_builds_on_its_first_step():
    import tensorflow as tf

    strategy, single = mirrored(2), keras.Variable(np.ones((3, 2), "float32"))
    with strategy.scope():
        optimizer, weight = make("ShampooW"), tf.Variable(tf.ones((3, 2)))
    reference, gradient = make("ShampooW"), tf.reshape(tf.range(6.0), (3, 2))
    for _ in range(3):
        strategy.run(lambda: optimizer.apply_gradients([(gradient / 2, weight)]))
        reference.apply([gradient], [single])
    assert_close([*weight.values, *optimizer.variables], [single, single, *reference.variables])


@on_tensorflow
def test_a_keras_file_moves_between_one_device_and_a_strategy(tmp_path):
    path, unbroken = tmp_path / "model.keras", small_model(make("ShampooW"))
    fit(unbroken, small_data())
    unbroken.save(path)
    with mirrored(2).scope():
        moved = keras.saving.load_model(path)
    fit(moved, small_data())
    moved.save(path)
    fit(moved := keras.saving.load_model(path), small_data())
    fit(unbroken, small_data(), epochs=2)
    assert_close(snapshot(moved), snapshot(unbroken), rtol=1e-4)


@pytest.mark.backend("jax")
@pytest.mark.parametrize("name", ["AutoShampoo", "ShampooW-extras"])
def test_data_parallel(name):
    single = small_model(make(name, **EVERYTHING), tokens=True)
    fit(single, small_data(96, tokens=True))
    with keras.distribution.DataParallel(
        devices=keras.distribution.list_devices("cpu")[:3]
    ).scope():
        several = small_model(make(name, **EVERYTHING), tokens=True)
        fit(several, small_data(96, tokens=True))
    assert all(len(w.value.devices()) == 3 for w in several.weights)
    assert_close(snapshot(several), snapshot(single), rtol=1e-4)


@on_tensorflow
def test_two_worker_processes(tmp_path):
    import worker

    run_two_workers(worker.__file__, tmp_path)
    expected = worker.train_all()
    first, second = (list(np.load(tmp_path / f"{i}.npz").values()) for i in range(2))
    assert_close(first, second, atol=0, rtol=0)
    assert_close(first, expected, rtol=1e-4)
