"""`--model FILE.keras`: models as users save them, scored against their own outputs."""

import keras
import numpy as np
import pytest
from command_support import contents, only_run, run, skip_plots, stored, weights, write_images
from keras import layers

from keras_lrr import data


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    skip_plots(monkeypatch)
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


def stack(shape, *parts, dtype=None):
    return lambda: keras.Sequential(
        [keras.Input(shape, dtype=dtype), *(kind(*arguments) for kind, *arguments in parts)]
    )


def with_operations():
    x = keras.Input((6, 6, 3))
    return keras.Model(x, keras.ops.sigmoid(layers.Dense(1)(layers.Flatten()(x / 255))))


IMAGE, FLAT, HEAD = (6, 6, 3), (layers.Flatten,), (layers.Dense, 2)
HALVED, TOKENS = (layers.Rescaling, 0.5), (layers.Embedding, 2000, 2)
# How the pixels are stored, the model, whether it must get them as stored, and more arguments.
CASES = {
    "standardised": (lambda x: x / 255, stack(IMAGE, FLAT, HEAD), False),
    "0 to 1": (lambda x: x / 255, stack(IMAGE, HALVED, FLAT, HEAD), True),
    "-1 to 1": (lambda x: x / 127.5 - 1, stack(IMAGE, HALVED, FLAT, HEAD), True),
    "12 bits": (lambda x: x * 16, stack(IMAGE, (layers.Rescaling, 2**-12), FLAT, HEAD), True),
    "resized": (lambda x: x / 255, stack((4, 4, 3), HALVED, FLAT, HEAD), False, "--image-size", 4),
    "first": (lambda x: x.transpose(0, 3, 1, 2) / 255, stack((3, 6, 6), HALVED, FLAT, HEAD), True),
    "first, flat": (lambda x: x.transpose(0, 3, 1, 2) / 255, stack((108,), HALVED, HEAD), True),
    "first to last": (lambda x: x.transpose(0, 3, 1, 2), stack(IMAGE, FLAT, HEAD), False),
    "features": (lambda x: x.reshape(64, -1) * 0.37, stack((108,), HEAD), False),
    "tokens": (lambda x: x.reshape(64, -1) * 7, stack((108,), TOKENS, FLAT, HEAD), True),
    "two tokens": (lambda x: x[:, 0, :, 0] // 128, stack((6,), TOKENS, FLAT, HEAD), True),
    "token grid": (lambda x: x[..., 0] * 7, stack((6, 6), TOKENS, FLAT, HEAD, dtype="int32"), True),
    "sigmoid": (lambda x: x, stack(IMAGE, FLAT, (layers.Dense, 1, "sigmoid"), FLAT), False),
    "sigmoid operation": (lambda x: x, with_operations, True),
    "small logit": (
        lambda x: x,
        stack(
            IMAGE,
            FLAT,
            (layers.Dense, 4, "sigmoid"),
            (layers.Dense, 1, None, True, keras.initializers.Constant(0.1)),
        ),
        False,
    ),
}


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

    @pytest.mark.parametrize("case", CASES)
    def test_the_saved_model_scores_what_was_reported(self, tmp_path, case):
        store, model, as_stored, *arguments = CASES[case]
        rng, y = np.random.default_rng(0), np.arange(64) % 2
        x = store(rng.integers(0, 200, (64, 6, 6, 3)) + 55 * y[:, None, None, None])
        np.savez(
            "mine.npz",
            x_train=x,
            y_train=np.array(["cat", "dog"])[y],
            x_test=x[:40],
            y_test=np.array(["cat", "dog"])[y[:40]],
        )
        keras.utils.set_random_seed(0)
        model().save("net.keras")
        assert train("--data", "mine.npz", "--optimizer", "adam", *arguments) == 0
        record = stored(tmp_path / "out")
        inputs = data.preprocess(x[:40], record["preprocessing"])
        if as_stored:
            np.testing.assert_allclose(inputs, x[:40].reshape(inputs.shape), rtol=1e-5, atol=1e-6)
        saved = keras.saving.load_model(only_run(tmp_path / "out") / "model.keras", compile=False)
        p = saved.predict(inputs, verbose=0).astype("float64")
        if record["outputs"] == "logits":
            p = np.exp(p if p.shape[1] == 2 else np.hstack([0 * p, p]))
        p = p / p.sum(1, keepdims=True) if p.shape[1] == 2 else np.hstack([1 - p, p])
        assert (record["outputs"] == "probabilities") == ("sigmoid" in case)
        assert record["class_names"] == ["cat", "dog"]
        assert record["test_loss"] == pytest.approx(-np.log(p[range(40), y[:40]]).mean(), rel=2e-3)
        assert record["test_accuracy"] == pytest.approx(100 * (p.argmax(1) == y[:40]).mean())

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
