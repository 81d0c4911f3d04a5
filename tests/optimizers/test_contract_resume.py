"""The contract, part 5: a run that is saved and continued equals an unbroken one."""

import itertools
import json
import signal
import warnings

import harness
import keras
import numpy as np
import pytest
import saved_models
from harness import (
    array,
    assert_close,
    fit,
    make,
    small_data,
    small_model,
    snapshot,
)

# Five steps an epoch: one epoch ends between two root steps, and inside WuCAdam's warm-up.
DATA = small_data(60)
SAVED = [
    file
    if file.stem in ("AutoShampoo", "ShampooW-extras")
    else pytest.param(file, marks=harness.on_torch)
    for file in sorted(saved_models.SAVED.glob("*/*.keras"))
]


def restore_from_keras(model, fresh, folder):
    model.save(folder / "model.keras")
    return lambda: keras.saving.load_model(folder / "model.keras")


def restore_from_weights(model, fresh, folder):
    def restore():
        restored = fresh()
        restored.optimizer.build(restored.trainable_variables)
        restored.load_weights(folder / "model.weights.h5")
        return restored

    model.save_weights(folder / "model.weights.h5")
    return restore


def restore_from_checkpoint(model, fresh, folder):
    import tensorflow as tf

    def restore():
        restored = fresh()
        tf.train.Checkpoint(model=restored, optimizer=restored.optimizer).restore(path)
        return restored

    path = tf.train.Checkpoint(model=model, optimizer=model.optimizer).save(folder / "checkpoint")
    return restore


def check_routes(fresh, folder):
    routes = [restore_from_keras, restore_from_weights]
    if keras.backend.backend() == "tensorflow":
        routes.append(restore_from_checkpoint)
    model = fresh()
    fit(model, DATA)
    restorers = [route(model, fresh, folder) for route in routes]
    fit(model, DATA)
    for restore in restorers:
        fit(restored := restore(), DATA)
        assert_close(snapshot(restored), snapshot(model), atol=0, rtol=0)


@pytest.mark.core
@harness.cases("ShampooW-extras")
def test_every_way_of_saving(name, tmp_path):
    check_routes(lambda: small_model(make(name)), tmp_path)


@harness.on_torch
def test_in_the_middle_of_an_accumulation_under_loss_scaling(tmp_path):
    options = {"gradient_accumulation_steps": 2, "use_ema": True}
    keras.config.set_dtype_policy("mixed_float16")
    try:
        check_routes(lambda: small_model(make("ShampooW", **options), "mixed_float16"), tmp_path)
    finally:
        keras.config.set_dtype_policy("float32")
    with pytest.warns(UserWarning, match="saved with loss scaling"):
        assert int(keras.saving.load_model(tmp_path / "model.keras").optimizer.iterations) == 2


@harness.cases("AdaGradW", of=harness.OURS)
def test_backup_and_restore(name, tmp_path):
    def stop(epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt

    def backup():
        return keras.callbacks.BackupAndRestore(str(tmp_path), delete_checkpoint=False)

    unbroken, resumed = small_model(make(name)), small_model(make(name))
    interrupt = keras.callbacks.LambdaCallback(on_epoch_begin=stop)
    with pytest.raises(KeyboardInterrupt):
        fit(unbroken, DATA, epochs=2, callbacks=[backup(), interrupt])
    fit(unbroken, DATA)
    assert len(fit(resumed, DATA, epochs=2, callbacks=[backup()])["loss"]) == 1
    assert_close(snapshot(resumed), snapshot(unbroken), atol=0, rtol=0)


@pytest.fixture
def ctrl_c_enabled():
    """A process that a shell starts in the background ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


class Interrupting(keras.Layer):
    """Sends Ctrl-C from inside one training step."""

    def __init__(self, step):
        super().__init__()
        self.steps = itertools.count(-step)

    def send(self):
        if next(self.steps) == 0:
            signal.raise_signal(signal.SIGINT)

    def call(self, x, training=False):
        if training and keras.backend.backend() == "jax":
            import jax

            jax.debug.callback(self.send)
        elif training and keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            tf.numpy_function(self.send, [], [])
        return x


@pytest.mark.parametrize(("name", "step"), [("AutoShampoo", 0), ("ShampooW", 2)])
def test_ctrl_c_during_a_step_leaves_the_weights_of_that_step(name, step, ctrl_c_enabled):
    def model_for(step):
        keras.utils.set_random_seed(0)
        dense = keras.layers.Dense(2, kernel_constraint="unit_norm")
        model = keras.Sequential([keras.Input((3,)), dense, Interrupting(step)])
        model.compile(optimizer := make(name), "mse")
        if keras.backend.backend() == "torch":
            # Torch's step is plain Python, so the signal comes after the vectors' update.
            update, send = optimizer._update_matrices, model.layers[-1].send
            optimizer._update_matrices = lambda *arguments: (send(), update(*arguments))
        return model

    x, options = np.linspace(0, 1, 18).reshape(6, 3), {"batch_size": 1, "shuffle": False}
    stopped, whole, handler = model_for(step), model_for(-1), signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        stopped.fit(x, x[:, :2], verbose=0, **options)
    whole.fit(x[: step + 1], x[: step + 1, :2], verbose=0, **options)
    assert_close(snapshot(stopped), snapshot(whole), atol=0, rtol=0)
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.backend("jax")
def test_a_second_ctrl_c_ends_a_wait_for_data(ctrl_c_enabled):
    def stuck():
        signal.raise_signal(signal.SIGINT)
        reached.append("first")
        signal.raise_signal(signal.SIGINT)
        reached.append("second")
        yield

    model, reached = small_model(make("AdaGradW")), []
    model.make_train_function()
    with pytest.raises(KeyboardInterrupt):
        model.train_function(([], [], [], []), stuck())
    assert reached == ["first"]


@harness.on_torch
@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_exclusions_survive_two_reloads(trained, tmp_path):
    model = small_model(make("AdaGradW", weight_decay=5.0))
    model.optimizer.exclude_from_weight_decay([model.layers[1].kernel], ["bias"])
    if trained:
        fit(model, DATA)
    loaded = model
    for _ in range(2):
        loaded.save(tmp_path / "model.keras")
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    fit(model, DATA)
    fit(loaded, DATA)
    assert_close(loaded.weights, model.weights, atol=0)


def test_an_exclusion_that_cannot_be_found_again_is_named():
    optimizer, table = make("AdaGradW"), keras.Variable([1.0], name="table")
    optimizer.exclude_from_weight_decay([table])
    copy = type(optimizer).from_config(json.loads(json.dumps(optimizer.get_config())))
    with pytest.warns(UserWarning, match="'table' was excluded"):
        copy.build([keras.Variable([1.0], name="other")])


@harness.on_torch
def test_a_model_frozen_after_training_still_opens(tmp_path):
    model = small_model(make("AdaGradW"))
    fit(model, DATA)
    model.layers[0].trainable = False
    model.save(tmp_path / "model.keras")
    with pytest.warns(UserWarning, match="Skipping variable loading"):
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded.weights, [array(w) for w in model.weights], atol=0)


@pytest.mark.parametrize("file", SAVED, ids=lambda file: f"{file.parent.name}-{file.stem}")
def test_saved_models_of_every_format_open_and_continue(file):
    """They were written on TensorFlow, so this also moves them across backends."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model = keras.saving.load_model(file)
    assert int(model.optimizer.iterations) == 5
    fit(model, saved_models.DATA)
    expected = saved_models.continued(file.parent)[file.stem]
    assert_close([saved_models.outputs(model)], [expected], atol=2e-5)


@pytest.mark.backend("torch")
@pytest.mark.parametrize("name", ["AdaGradW", "ShampooW"])
def test_the_layout_of_format_1_at_its_limits(name):
    shapes = [(2,)] * 65 + [(4096,), (4097,), (8193, 2)] + [(1024, 1024)] * 3
    optimizer = make(name, block_size=1152) if name == "ShampooW" else make(name)
    optimizer.build([keras.Variable("zeros", shape) for shape in shapes])
    added = [(71,)] if name == "AdaGradW" else [(71,), (4,), (4,), (4,), ()]
    expected = {
        "AdaGradW": [(4097,), (8193, 2), *[(1024, 1024)] * 3, (128,), (4098,)],
        "ShampooW": [
            *[(), (), (8193, 1, 1), (8193, 1, 1), (1, 2, 2), (1, 2, 2)],
            *[(2, 1024, 1024)] * 4,
            *[(1, 1024, 1024)] * 4,
            *[(4097,), (128,), (4098,)],
        ],
    }
    assert [tuple(v.shape) for v in optimizer.variables] == [(), (), *expected[name], *added]
