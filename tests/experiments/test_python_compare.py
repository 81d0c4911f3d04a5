"""`keras_lrr.experiments.compare` against plain `fit`."""

import keras
import numpy as np
import pytest
from command_support import table_rows

from keras_lrr import AdaGradW
from keras_lrr.experiments import compare, guide

RNG = np.random.default_rng(0)
X = RNG.standard_normal((80, 4)).astype("float32")
Y = X[:, :1] - 2 * X[:, 1:2]
QUICK = {"epochs": 2, "batch_size": 16, "verbose": False}


def build():
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), keras.layers.Dense(1)])


def quartic(y, prediction):
    return keras.ops.mean((y - prediction) ** 4, -1)


def compiled():
    model = build()
    model.compile("sgd", quartic, metrics=["mae"])
    return model


def test_each_run_equals_a_plain_fit():
    lengths = []

    def make(steps):
        lengths.append(steps)
        return AdaGradW(0.05)

    held_out = (X[70:], Y[70:])
    table = compare(
        compiled,
        (X[:70], Y[:70]),
        validation_data=held_out,
        optimizers={"a": make, "b": make},
        **QUICK,
    )
    keras.utils.set_random_seed(0)
    model = build()
    model.compile(AdaGradW(0.05), quartic, metrics=["mae"])
    model.fit(X[:70], Y[:70], batch_size=16, epochs=2, verbose=0)
    expected = model.evaluate(*held_out, verbose=0)
    for row in table:
        assert [row["val_loss"], row["val_mae"]] == pytest.approx(expected, rel=1e-4)
    assert lengths == [int(model.optimizer.iterations)] * 2


@pytest.mark.backend("tensorflow")
def test_a_tf_dataset_of_unknown_length():
    import tensorflow as tf

    batches = tf.data.Dataset.from_tensor_slices((X, Y)).batch(16)
    arguments = {"validation_data": batches, "optimizers": "adagradw", "loss": "mse", **QUICK}
    with pytest.raises(ValueError, match="steps_per_epoch"):
        compare(build, batches.repeat(), **arguments)
    [endless] = compare(build, batches.repeat(), steps_per_epoch=5, **arguments)
    [finite] = compare(build, batches, **arguments)
    assert endless["val_loss"] == pytest.approx(finite["val_loss"])


@pytest.mark.backend("torch")
class TestOnOneBackend:
    def test_the_table_sums_up_the_seeds(self):
        table = compare(build, (X, Y), seeds=2, loss="mse", metrics=["mae"], **QUICK)
        printed = {row["Optimizer"]: row for row in table_rows(str(table))}
        assert list(printed) == [
            "AdamW",
            "AutoShampoo",
            "AdaGradW",
            "ShampooW",
            "ShampooW, fast",
            "WuC-Adam",
        ]
        errors = [row["val_mae"] for row in table if row["optimizer"] == "AdamW"]
        assert errors[0] != errors[1]
        assert (
            printed["AdamW"]["val_mae"] == f"{np.mean(errors):#.4g} ± {np.std(errors, ddof=1):#.4g}"
        )

    def test_sorted_data_is_held_out_at_random_and_never_trained_on(self):
        seen = {True: set(), False: set()}

        class Spy(keras.layers.Layer):
            def call(self, x, training=False):
                if not x.is_meta:
                    seen[bool(training)].update(x[:, 0].tolist())
                return x

            def compute_output_shape(self, shape):
                return shape

        def spied():
            inputs = {"a": keras.Input((1,), name="a"), "b": keras.Input((4,), name="b")}
            return keras.Model(inputs, keras.layers.Dense(1)(Spy()(inputs["a"]) + inputs["b"]))

        x = {"a": np.arange(100, 180, dtype="float32")[:, None], "b": X}
        compare(spied, (x, Y), optimizers=["adamw"], loss="mse", **QUICK)
        held_out = {row for row in seen[False] if row >= 100}
        assert len(held_out) == 16 and min(held_out) < 140 < max(held_out)
        assert seen[True] == set(range(100, 180)) - held_out

    def test_a_model_without_an_input_is_sized_from_the_batches(self, monkeypatch):
        import torch

        sizes, settle = [], guide.settle
        monkeypatch.setattr(guide, "settle", lambda *a: sizes.append(a[1:3]) or settle(*a))
        loader = torch.utils.data.DataLoader(list(zip(X, Y, strict=True)), 20)
        for data in (loader, (X, Y)):
            compare(
                lambda: keras.Sequential([keras.layers.Dense(1)]),
                data,
                validation_data=data,
                optimizers=["adamw"],
                loss="mse",
                **QUICK,
            )
        assert sizes == [(4, 5), (5, 5)]

    def test_a_diverged_run_is_marked_and_the_rest_go_on(self):
        choices = {"wild": lambda _: keras.optimizers.SGD(1e6), "tame": "adagradw"}
        table = compare(compiled, (X, Y), optimizers=choices, **QUICK)
        assert [row["diverged"] for row in table] == [True, False]
        assert table_rows(str(table))[0]["Notes"] == "1 diverged"

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"build_model": "model"}, "function that returns a new model"),
            ({"build_model": lambda: None}, "must return a Keras model"),
            ({"data": X}, r"must be \(x, y\)"),
            ({"data": (X, Y[:5])}, "differ in length"),
            ({"data": (X.tolist(), Y)}, "np.array"),
            ({"data": iter([])}, "from their start"),
            ({"data": range(3)}, "validation_data"),
            ({"optimizers": ["adamw", "adamx"]}, "'adamx'. Choose from"),
            ({"optimizers": {"mine": AdaGradW}}, "lambda steps"),
            ({"optimizers": []}, "empty"),
            ({"optimizer": "adamw"}, "`optimizers`"),
            ({"epochs": 0}, "`epochs`"),
        ],
    )
    def test_bad_input_is_named(self, change, message):
        with pytest.raises(ValueError, match=message):
            compare(**{"build_model": compiled, "data": (X, Y)} | change)

    def test_a_layer_shared_between_runs_is_refused(self):
        shared = keras.layers.Dense(1)
        with pytest.raises(ValueError, match="an earlier run has trained"):
            compare(
                lambda: keras.Sequential([keras.Input((4,)), shared]), (X, Y), loss="mse", **QUICK
            )
