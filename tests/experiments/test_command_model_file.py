"""`--model FILE.keras`: models as users save them, scored against their own outputs."""

import keras
import numpy as np
import pytest
from command_support import contents, run, stored, weights, write_images
from keras import layers

from keras_lrr import data
from keras_lrr.experiments import plots


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plots, "draw", lambda *_: None)
    write_images("images.npz")
    arrays = dict(np.load("images.npz"))
    np.savez("two.npz", **{name: x % 2 if "y_" in name else x for name, x in arrays.items()})


def save(shape, *parts, name="net.keras"):
    model = keras.Sequential([keras.Input(shape), *parts])
    model.save(name)
    return model


def train(*arguments, out="out"):
    common = ["--data", "images.npz", "--model", "net.keras", "--epochs", 1, "--batch-size", 32]
    return run("train", *common, "--optimizer", "sgd", "--out", out, *arguments)


def test_a_run_starts_from_the_files_weights_and_leaves_the_file_alone(tmp_path):
    model = save((6, 6, 1), layers.Flatten(), layers.Dense(3, "softmax"))
    before = (tmp_path / "net.keras").read_bytes()
    assert train("--learning-rate", 0) == 0
    for ours, theirs in zip(weights(tmp_path / "out"), model.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert train(out="moved") == 0
    assert stored(tmp_path / "moved")["test_loss"] < stored(tmp_path / "out")["test_loss"]
    assert (tmp_path / "net.keras").read_bytes() == before


@pytest.mark.backend("torch")
class TestOnOneBackend:
    @pytest.mark.parametrize(
        ("shape", "make", "output"),
        [
            ((6, 6, 1), lambda: [layers.Flatten(), layers.Dense(3)], "logits"),
            ((6, 6), lambda: [layers.Flatten(), layers.Dense(3, "softmax")], "shares"),
            ((36,), lambda: [layers.Dense(3), layers.Softmax()], "shares"),
            ((None, None, 1), lambda: [layers.Conv2D(3, 2), layers.GlobalMaxPool2D()], "logits"),
            ((36,), lambda: [layers.Rescaling(1 / 255), layers.Dense(3)], "logits"),
            ((36,), lambda: [keras.Sequential([layers.Dense(1, "sigmoid")])], "share"),
            ((36,), lambda: [layers.Dense(1)], "logit"),
        ],
    )
    def test_inputs_and_outputs_are_read_as_meant(self, tmp_path, shape, make, output):
        model = save(shape, *make())
        source = "images.npz" if output.endswith("s") else "two.npz"
        assert train("--learning-rate", 0, "--data", source) == 0
        x, y = data.load(source).test.arrays()
        if isinstance(model.layers[0], layers.Rescaling):
            x = np.load(source)["x_test"]
        p = model.predict(x.reshape(len(x), *(side or 6 for side in shape)), verbose=0)
        if output == "logit":
            p = 1 / (1 + np.exp(-p))
        elif output == "logits":
            p = np.exp(p) / np.exp(p).sum(1, keepdims=True)
        p = p if output.endswith("s") else np.hstack([1 - p, p])
        record = stored(tmp_path / "out")
        assert record["test_loss"] == pytest.approx(-np.log(p[range(len(y)), y]).mean(), rel=1e-3)
        assert record["test_accuracy"] == pytest.approx(100 * (p.argmax(1) == y).mean(), abs=1e-3)

    def test_a_changed_file_never_mixes_with_earlier_runs(self, tmp_path, capsys):
        save((36,), layers.Dense(3))
        assert train("--model", tmp_path / "net.keras") == train() == 0
        assert stored(tmp_path / "out")["recipe"]["model"] == "net.keras"
        before = contents(tmp_path / "out")
        save((36,), layers.Dense(3))
        assert train() == 2
        assert "was run with model" in capsys.readouterr().err
        assert contents(tmp_path / "out") == before

    def test_the_files_precision_holds(self, tmp_path, capsys):
        save((36,), layers.Dense(4, dtype="mixed_float16"), layers.Dense(3))
        assert train("--precision", "float32") == 2
        assert "saved in mixed_float16" in capsys.readouterr().err
        assert train() == 0
        assert stored(tmp_path / "out")["recipe"]["precision"] == "mixed_float16"

    @pytest.mark.parametrize(
        ("write", "message"),
        [
            (lambda path: None, "no model file"),
            (lambda path: path.write_text("weights"), "not a whole Keras 3 archive"),
            (lambda _: save((36,), layers.Lambda(lambda x: x), layers.Dense(3)), "safe mode"),
            (lambda _: save((36,), Mine(), layers.Dense(3)), "custom object"),
            (lambda _: save((8, 8, 1), layers.Flatten(), layers.Dense(3)), "(8, 8, 1)"),
            (lambda _: save((36,), layers.Dense(10)), "each of the 3 classes"),
            (lambda _: save((36,), layers.Dense(3, "sigmoid")), "ends in a sigmoid"),
            (lambda _: save((36,), layers.Dense(3, trainable=False)), "no trainable weights"),
        ],
    )
    def test_a_file_that_cannot_serve_gives_one_line(self, tmp_path, capsys, write, message):
        write(tmp_path / "net.keras")
        capsys.readouterr()
        assert train() == 2
        [line] = capsys.readouterr().err.splitlines()
        assert message in line and "net.keras" in line
        assert not (tmp_path / "out").exists()


class Mine(layers.Layer):
    def call(self, x):
        return x
