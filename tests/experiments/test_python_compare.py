"""`keras_lrr.experiments.compare` against plain `fit`."""

import subprocess
import sys

import keras
import numpy as np
import pytest
from command_support import rows, run, table_rows

from keras_lrr import AdaGradW
from keras_lrr.experiments import Table, compare
from keras_lrr.experiments.config import guide, registry
from keras_lrr.experiments.storage.records import Record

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


def test_a_stopped_comparison_goes_on_to_the_same_result(tmp_path):
    def result(out=None, stop_at=None):
        def note(epoch, logs):
            if len(begun) == stop_at:
                raise KeyboardInterrupt
            begun.append(epoch)

        begun, plateau = [], keras.callbacks.ReduceLROnPlateau(min_delta=9, patience=2)
        callbacks = [plateau, keras.callbacks.LambdaCallback(on_epoch_begin=note)]
        choices = dict.fromkeys("ab", lambda _: keras.optimizers.SGD(0.01))
        table = compare(
            build,
            (X, Y),
            optimizers=choices,
            loss="mse",
            callbacks=callbacks,
            out=out,
            **QUICK | {"epochs": 4},
        )
        return [row["curve"]["val_loss"] for row in table], begun

    with pytest.raises(KeyboardInterrupt):
        result(tmp_path, stop_at=6)
    assert result(tmp_path) == (result()[0], [2, 3])


@pytest.mark.backend("jax")
def test_a_model_without_a_loss_is_refused():
    with pytest.raises(ValueError, match="no loss"):
        compare(build, (X, Y), optimizers="sgd", **QUICK)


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
    def test_a_callback_takes_the_place_of_the_schedules(self):
        halving = [keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)]
        table = compare(build, (X, Y), loss="mse", callbacks=halving, **QUICK)
        rates = {row["optimizer"]: row["curve"]["learning_rate"] for row in table}
        assert rates["AdamW"] == pytest.approx([1e-2 / 2, 1e-2 / 4]) and len(rates) == 5
        with pytest.raises(ValueError, match="WuC-Adam owns its schedule"):
            compare(compiled, (X, Y), optimizers=["AdamW", "WuCAdam"], callbacks=halving)

    def test_the_loss_of_an_output_named_score_is_better_when_lower(self):
        def two_outputs():
            x = keras.Input((4,))
            return keras.Model(x, [keras.layers.Dense(1, name=name)(x) for name in ("score", "b")])

        arguments = {"optimizers": "sgd", "loss": ["mse"] * 2, "monitor": "val_score_loss"}
        [row] = compare(two_outputs, (X, [Y, Y]), **arguments, **QUICK)
        first, second = row["curve"]["val_score_loss"]
        assert second < first and row["best_epoch"] == 2

    def test_a_sparse_matrix_equals_its_array(self, tmp_path):
        from scipy import sparse

        arguments = {"optimizers": "sgd", "seeds": np.arange(1), "loss": "mae", **QUICK}
        [row] = compare(build, (sparse.coo_matrix(X), Y), out=tmp_path, **arguments)
        assert row["val_loss"] == compare(build, (X, Y), **arguments)[0]["val_loss"]
        with pytest.raises(ValueError, match="was run with data"):
            compare(build, (sparse.coo_matrix(X / 2), Y), out=tmp_path, **arguments)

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

        sizes, settle = [], guide.complete
        monkeypatch.setattr(guide, "complete", lambda *a: sizes.append(a[1:3]) or settle(*a))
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

    def test_curves_best_epochs_and_the_time_to_the_baselines_best(self, tmp_path):
        choices = {
            "slow": lambda _: keras.optimizers.SGD(1e-5),
            "AdamW": "adamw",
            "$x<b>": lambda _: keras.optimizers.SGD(0.05),
        }
        table = compare(build, (X, Y), optimizers=choices, loss="mse", **QUICK | {"epochs": 6})
        slow, adamw, fast = table
        for row in table:
            assert row["best_epoch"] == 1 + np.argmin(row["curve"]["val_loss"])
            assert row["curve"]["val_loss"][-1] == row["val_loss"]
        first = np.argmax(np.array(fast["curve"]["val_loss"]) <= min(adamw["curve"]["val_loss"]))
        assert fast["seconds_to_baseline"] == pytest.approx(fast["curve"]["seconds"][first])
        assert slow["seconds_to_baseline"] is None
        share = fast["seconds_to_baseline"] / adamw["seconds_to_baseline"]
        assert str(table).splitlines()[-1].startswith("$x<b> reached AdamW's best val_loss")
        assert f"in {share:.0%} of AdamW's time" in table.verdict
        assert table._repr_markdown_().count("<b>") == table._repr_markdown_().count(r"\<b>") == 2
        assert (len(table.to_pandas()), len(table.to_pandas(curves=True))) == (3, 18)
        line = table.plot(tmp_path / "time.png").axes[0].lines[1]
        np.testing.assert_allclose(
            line.get_data(), [adamw["curve"][k] for k in ("seconds", "val_loss")]
        )

    @pytest.mark.parametrize(
        ("seconds", "sentence"),
        [
            ([1, 3], "B reached A's best q (1) in 50% of A's time, from 25% to 75% over 2 seeds."),
            ([3, 5], "too wide to tell: B reached A's best q (1) in anything from 75% to 125%"),
            ([1, None], "too wide to tell: B reached A's best q (1) with 1 of 2 seeds."),
            ([None, None], "No other optimizer reached A's best q (1)."),
        ],
    )
    def test_the_verdict_says_when_the_seeds_disagree(self, seconds, sentence):
        def record(label, seed, at):
            recipe = registry.default_recipe("sgd", seed=seed)
            history = [{"epoch": 1, "seconds": at or 1, "q": 1.0 if at else 0.0}]
            fixed = {"study": "python-compare", "dataset": {}, "backend": "", "status": "finished"}
            return Record(
                cell=label, label=label, recipe=recipe, monitor="q", history=history, **fixed
            )

        runs = [record("A", seed, 4) for seed in (0, 1)]
        assert sentence in Table(runs + [record("B", *pair) for pair in enumerate(seconds)]).verdict

    def test_the_arguments_of_fit_are_passed_on(self):
        def classifier():
            return keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, "softmax")])

        labels, weights = (Y[:, 0] > 0).astype("int32"), RNG.random(80)
        objective = {"loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]}
        for extra in ({"class_weight": {0: 1, 1: 9}}, {"sample_weight": weights}):
            fit = extra | {"validation_split": 0.25, "shuffle": False, **QUICK}
            [row] = compare(
                classifier,
                (X, labels),
                optimizers={"a": lambda _: AdaGradW(0.1)},
                monitor="val_accuracy",
                **objective,
                **fit,
            )
            keras.utils.set_random_seed(0)
            (model := classifier()).compile(AdaGradW(0.1), **objective)
            history = model.fit(X, labels, **fit).history
            assert row["curve"]["loss"] == pytest.approx(history["loss"])
            assert row["best_epoch"] == 1 + np.argmax(history["val_accuracy"])

    def test_a_callback_starts_afresh_for_each_run(self):
        stop = keras.callbacks.EarlyStopping(min_delta=0.5, patience=2)
        choices = dict.fromkeys("ab", lambda _: keras.optimizers.SGD(0.05))
        a, b = compare(
            build,
            (X, Y),
            optimizers=choices,
            loss="mse",
            callbacks=[stop],
            **QUICK | {"epochs": 30},
        )
        assert 3 < len(a["curve"]["loss"]) < 30 and a["curve"]["loss"] == b["curve"]["loss"]

    def test_a_folder_refuses_other_work_and_gives_its_report(self, tmp_path):
        same = {
            "optimizers": {"a": lambda _: AdaGradW(0.1)},
            "loss": "mse",
            "out": tmp_path,
            **QUICK,
        }
        assert compare(build, (X, Y), **same) == compare(build, (X, Y), **same)
        for change in ({"loss": "mae"}, {"epochs": 3}, {"optimizers": {"a": lambda _: AdaGradW()}}):
            with pytest.raises(ValueError, match="was run with"):
                compare(build, (X, Y), **same | change)
        with pytest.raises(ValueError, match="was run with data"):
            compare(build, (X, -Y), **same)
        assert run("report", tmp_path) == 0
        assert float(rows(tmp_path / "results.csv")[0]["val_loss"]) > 0

    def test_only_keras_is_needed(self, tmp_path):
        blocked = ("PIL", "psutil", "filelock", "matplotlib", "sklearn", "pandas")
        code = f"""
import sys; sys.modules.update(dict.fromkeys({(*blocked, "tensorflow", "jax")}))
import keras, numpy
from keras_lrr.experiments import compare, tune
arguments = lambda: keras.Sequential([keras.layers.Dense(1)]), (numpy.ones((9, 1)),) * 2
tune(*arguments, loss="mse", trials=1, epochs=1)
compare(*arguments, loss="mse", optimizers="sgd", epochs=1).plot()
"""
        error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
        assert error.endswith("A plot needs matplotlib: pip install 'keras-lrr[experiments]'\n")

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
            ({"callback": []}, "`callback` is not an argument"),
            ({"monitor": "val_top"}, "among .*val_mae"),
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
