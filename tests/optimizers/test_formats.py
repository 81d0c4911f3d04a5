"""Weights files and checkpoints of state format 1, and state that belongs to another rule."""

import harness
import keras
import numpy as np
import pytest
import saved_models
from harness import array, assert_close, fit, make, small_data, small_model

import keras_lrr

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("error::UserWarning")]
FOLDER, DATA = saved_models.SAVED / "format-1", small_data(60)
# Release 0.2.0 trained `small_model` with each of these for three epochs, saved it, and went on
# for two more.
CASES = {
    "default": keras_lrr.ShampooW,
    "fast": lambda: keras_lrr.ShampooW(
        0.02,
        momentum=0.9,
        statistics_decay=0.95,
        squared=True,
        statistics_interval=2,
        root_interval=4,
    ),
    "loss-scaled": lambda: keras.optimizers.LossScaleOptimizer(
        keras_lrr.AdaBelief(0.01, use_ema=True, gradient_accumulation_steps=2), 8.0, 3
    ),
}
on_tensorflow = pytest.mark.backend("tensorflow")


def built(optimizer):
    model = small_model(optimizer)
    model.optimizer.build(model.trainable_variables)
    return model


def checkpoint(model):
    import tensorflow as tf

    return tf.train.Checkpoint(model=model, optimizer=model.optimizer)


def assert_continues(model, name):
    fit(model, DATA, epochs=2)
    assert_close([array(model(DATA[0]))], [np.load(FOLDER / "resumed.npz")[name]], atol=5e-5)


@harness.cases("default", "loss-scaled", of=CASES)
def test_a_weights_file_of_format_1_continues_also_once_it_is_saved_again(name, tmp_path):
    first, second = built(CASES[name]()), built(CASES[name]())
    first.load_weights(FOLDER / f"{name}.weights.h5")
    first.save_weights(tmp_path / "again.weights.h5")
    second.load_weights(tmp_path / "again.weights.h5")
    assert_close(harness.snapshot(second), harness.snapshot(first), atol=0)
    assert_continues(second, name)


@on_tensorflow
@pytest.mark.parametrize(("name", "prepare"), [("default", small_model), ("loss-scaled", built)])
def test_a_checkpoint_of_format_1_continues(name, prepare):
    model = prepare(CASES[name]())
    status = checkpoint(model).read(str(FOLDER / name))
    assert_continues(model, name)
    status.assert_consumed()


@pytest.mark.backend("torch")
def test_a_list_of_arrays_of_format_1():
    optimizer = built(make("AdaGradW")).optimizer
    optimizer.set_weights([np.array(7), np.array(0.5), np.ones(optimizer.variables[2].shape)])
    assert array(harness.counter(optimizer)).tolist() == [7] * 4
    with pytest.raises(ValueError, match="Received: 1 arrays"):
        optimizer.set_weights([np.array(7)])


@pytest.mark.parametrize(
    ("saved", "loaded", "message"),
    [
        (keras_lrr.AdaBelief, keras_lrr.RAdam, "of AdaBelief, .* is RAdam"),
        (keras_lrr.ShampooW, lambda: keras_lrr.ShampooW(squared=True), r"W\(\), .*squared=True"),
        (
            lambda: keras_lrr.AdaGradW(use_ema=True),
            lambda: keras_lrr.AdaGradW(gradient_accumulation_steps=2),
            "with use_ema, .* with accumulation",
        ),
    ],
)
def test_state_with_another_meaning_is_refused(saved, loaded, message, tmp_path):
    model = built(saved())
    model.save_weights(tmp_path / "model.weights.h5")
    with pytest.raises(ValueError, match=message):
        built(loaded()).load_weights(tmp_path / "model.weights.h5")
    if harness.BACKEND == "tensorflow":
        path = checkpoint(model).write(str(tmp_path / "checkpoint"))
        with pytest.raises(ValueError, match=message):
            checkpoint(built(loaded())).read(path)


@on_tensorflow
def test_a_training_step_can_be_exported(tmp_path):
    import tensorflow as tf

    module = tf.Module()
    module.weight, module.optimizer = tf.Variable([0.0]), keras_lrr.AdaGradW(1.0, None)
    module.optimizer.build([module.weight])
    module.step = tf.function(
        lambda: module.optimizer.apply([tf.ones(1)], [module.weight]), input_signature=[]
    )
    module.step()
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    loaded.step()
    assert loaded.weight.numpy() == pytest.approx([-2])
