import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from keras_lrr import data
from keras_lrr.data import memory

pytestmark = pytest.mark.backend("jax")


def changed(arrays, x=None, y=None):
    forms = {"x": x, "y": y}
    return {key: (forms[key[0]] or np.asarray)(array) for key, array in arrays.items()}


def test_digits_are_scikit_learns():
    from sklearn.datasets import load_digits

    digits, original = data.load("digits"), load_digits()
    assert (digits.input_shape, digits.classes, digits.validation) == ((8, 8, 1), 10, None)
    assert (len(digits.train), len(digits.test)) == (1438, 359)
    assert sorted([*digits.train.rows, *digits.test.rows]) == list(range(1797))
    x, y = digits.test.arrays()
    train = original.images[digits.train.rows]
    expected = (original.images[digits.test.rows] - train.mean()) / train.std()
    np.testing.assert_allclose(x[..., 0], expected, atol=1e-5)
    np.testing.assert_array_equal(y, original.target[digits.test.rows])


def test_statistics_come_from_the_training_split_alone(clean, load_arrays):
    dataset = load_arrays(clean, validation=10)
    train = clean["x_train"][dataset.train.rows]
    x, y = dataset.test.arrays()
    assert (x.dtype, y.dtype) == (np.float32, np.int32)
    expected = (clean["x_test"] - train.mean((0, 1, 2))) / train.std((0, 1, 2))
    np.testing.assert_allclose(x, expected, atol=1e-5)
    np.testing.assert_array_equal(y, clean["y_test"])


FORMS = {
    "0-1 float64": {"x": lambda x: x / 255},
    "0-1 float32": {"x": lambda x: x.astype("float32") / 255},
    "0-1 float16": {"x": lambda x: (x / 255).astype("float16")},
    "0-255 float": {"x": lambda x: x.astype("float32")},
    "big-endian integers": {"x": lambda x: x.astype(">i4")},
    "Fortran order": {"x": np.asfortranarray},
    "channels first": {"x": lambda x: x.transpose(0, 3, 1, 2)},
    "column": {"y": lambda y: y[:, None]},
    "row": {"y": lambda y: y[None]},
    "one-hot": {"y": lambda y: np.eye(3)[y]},
    "one-hot booleans": {"y": lambda y: np.eye(3, dtype=bool)[y]},
    "from 1": {"y": lambda y: y + 1},
    "from 1, in a column of floats": {"y": lambda y: y[:, None] + 1.0},
    "from 1, one-hot": {"y": lambda y: np.eye(4)[y + 1]},
    "with gaps": {"y": lambda y: 7 * y - 1},
    "names": {"y": lambda y: np.array(["chat", "chien", "éléphant"])[y]},
    "bytes": {"y": lambda y: np.array([b"a", b"b", b"c"])[y]},
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_forms_equal_the_clean_one(form, clean, load_arrays, assert_same):
    other, expected = load_arrays(changed(clean, **FORMS[form])), load_arrays(clean)
    assert other.fingerprint == expected.fingerprint
    assert_same(other, expected, seed=0, augmentation="pad-crop-flip")


def test_the_channel_axis_is_optional(clean, load_arrays, assert_same):
    without = load_arrays(changed(clean, x=lambda x: x[..., 0]))
    assert without.input_shape == (8, 10, 1)
    assert_same(without, load_arrays(changed(clean, x=lambda x: x[..., :1])))


def test_compressed_files_with_other_names_and_extra_arrays(clean, load_arrays, tmp_path):
    path = tmp_path / "Données 1.NPZ"
    arrays = {key.replace("x_", "X_"): value for key, value in clean.items()}
    with path.open("wb") as file:
        np.savez_compressed(file, notes=np.array({"never": "read"}), **arrays)
    dataset = data.load(str(path))
    assert (dataset.name, dataset.fingerprint) == ("Données 1", load_arrays(clean).fingerprint)


@pytest.mark.parametrize(
    "form", [lambda x: x / 127.5 - 1, lambda x: x * 13.0 + 1e9, lambda x: x * 1e-9]
)
def test_other_scales_lose_no_precision(form, clean, load_arrays):
    x = load_arrays(changed(clean, x=form)).test.arrays()[0]
    np.testing.assert_allclose(x, load_arrays(clean).test.arrays()[0], atol=1e-5)


def test_flat_pixels_equal_images_and_other_features_are_scaled_apart(clean, load_arrays):
    grey = changed(clean, x=lambda x: x[..., 0])
    flat = load_arrays(changed(grey, x=lambda x: x.reshape(len(x), -1)))
    expected = load_arrays(grey).train.arrays()[0].reshape(30, 80)
    np.testing.assert_allclose(flat.train.arrays()[0], expected, atol=1e-6)
    with pytest.raises(data.DataError, match="needs images"):
        flat.train.batches(4, seed=0, augmentation="pad-crop-flip")

    table = load_arrays(changed(clean, x=lambda x: x[:, 0, 0] * [1e-4, 1e4, 0]))
    np.testing.assert_allclose(table.train.arrays()[0].std(axis=0), [1, 1, 0], atol=1e-5)


def test_image_size_resizes_the_central_square(clean, load_arrays, pixels):
    dataset = load_arrays(clean, image_size=16)
    expected = Image.fromarray(clean["x_test"][0]).resize((16, 16), box=(1, 0, 9, 8))
    np.testing.assert_allclose(pixels(dataset.test)[0][0], expected, atol=1e-3)


def test_the_fingerprint_follows_every_change(clean, load_arrays):
    variants = [load_arrays(clean), load_arrays(clean, validation=3)]
    variants.append(load_arrays(clean, image_size=8))
    for key in clean:
        edited = clean[key].copy()
        edited.flat[0] ^= 1
        variants.append(load_arrays({**clean, key: edited}))
    assert len({dataset.fingerprint for dataset in variants}) == 7


def with_nan(x):
    x = x.astype(float)
    x[2, 0] = np.nan
    return x


@pytest.mark.parametrize(
    ("key", "edit", "message"),
    [
        ("x_train", with_nan, r"x_train\[2\] holds NaN"),
        ("x_train", lambda x: x[:0], "not empty"),
        ("x_train", lambda x: x[None], r"shape \(1, 30, 8, 10, 3\)"),
        ("x_train", lambda x: x.astype(str), "real numbers"),
        ("x_test", lambda x: x[:, :4], "must match"),
        ("x_test", lambda x: x / 255, "0 to 255 and x_test from 0 to 1"),
        ("y_train", lambda y: y[1:], r"shape \(29,\) for 30 examples"),
        ("y_train", lambda y: y / 2, r"y_train\[1\] is 0.5"),
        ("y_train", lambda y: np.ones((30, 3)), r"y_train\[0\] is not a one-hot row"),
        ("y_train", lambda y: y % 2, "missing from training: 2"),
        ("y_test", lambda y: y + 1, "missing from training: 3"),
        ("y_test", lambda y: y.astype(str), "names, the other numbers"),
    ],
)
def test_malformed_arrays_are_named(key, edit, message, clean, load_arrays):
    with pytest.raises(data.DataError, match=message) as error:
        load_arrays({**clean, key: edit(clean[key])})
    assert "\n" not in str(error.value)


def test_one_class_is_refused(clean, load_arrays):
    with pytest.raises(data.DataError, match="Two or more"):
        load_arrays(changed(clean, y=np.zeros_like))


def test_one_hot_rows_of_two_widths_are_refused(clean, load_arrays):
    labels = {"y_train": np.eye(3)[clean["y_train"]], "y_test": np.eye(2)[clean["y_test"] % 2]}
    with pytest.raises(data.DataError, match="3 one-hot columns and y_test 2"):
        load_arrays({**clean, **labels})


def test_missing_and_broken_files_say_what_is_accepted(clean, load_arrays, tmp_path):
    for source in (str(tmp_path / "absent.npz"), "absent.npz", ""):
        with pytest.raises(data.DataError, match=r"There is no file.*'digits', an \.npz file"):
            data.load(source)
    with pytest.raises(data.DataError, match=r"lacks y_train, x_test, y_test.*numpy\.savez"):
        load_arrays({"x_train": clean["x_train"]})

    path = tmp_path / "set.npz"
    np.savez(path, **clean)
    whole = path.read_bytes()
    for content, message in [
        (b"", "not an .npz file"),
        (whole[:-100], "cut short"),
        (whole[:500] + bytes(50) + whole[550:], "x_train is damaged"),
        (b"junk" + whole, "not an .npz file"),
    ]:
        path.write_bytes(content)
        with pytest.raises(data.DataError, match=message):
            data.load(path)


def test_nothing_is_unpickled(clean, load_arrays, tmp_path):
    class LeavesTrace:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "trace"),)

    with pytest.raises(data.DataError, match="y_train holds Python objects"):
        load_arrays({**clean, "y_train": np.array([LeavesTrace()])})
    assert not (tmp_path / "trace").exists()


def test_a_file_too_large_for_memory_is_named(clean, load_arrays, monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 5000)
    with pytest.raises(data.DataError, match=r"set 0\.npz needs .* of memory.*folder"):
        load_arrays(clean)


def test_a_containers_limit_counts(monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "_CONTAINER_LIMIT", tmp_path / "limit")
    (tmp_path / "limit").write_text("max\n")
    assert memory.available() > 2**20
    (tmp_path / "limit").write_text("1000\n")
    assert memory.available() == 0


@pytest.mark.parametrize(
    "settings",
    [{"validation": v} for v in (-1, 1.5, 1.0, float("nan"), "5", 28)]
    + [{"image_size": size} for size in (0, 2.5)],
)
def test_bad_settings_are_named(settings, clean, load_arrays):
    with pytest.raises(data.DataError, match=next(iter(settings))):
        load_arrays(clean, **settings)


def test_arrays_and_folders_need_no_tensorflow(clean, tmp_path):
    np.savez(tmp_path / "set.npz", **clean)
    for number, image in enumerate(clean["x_train"]):
        (tmp_path / "set" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "set" / str(number % 2) / f"{number}.png")
    script = """
import sys
sys.modules["tensorflow"] = sys.modules["tensorflow_datasets"] = None
from keras_lrr import data
for source in ("set.npz", "set", "mnist"):
    for augmentation in data.AUGMENTATIONS:
        print(len(data.load(source).train.arrays(seed=0, augmentation=augmentation)[0]))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.split() == ["30"] * 4 + ["24"] * 4, done.stderr
    assert "pip install 'keras-lrr[bench]'" in done.stderr.splitlines()[-1]
