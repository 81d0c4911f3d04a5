"""The real builders, fed small archives in the formats that they would download."""

import io
import os
import socket
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from keras_lrr import data
from keras_lrr.data import memory

pytestmark = pytest.mark.backend("tensorflow")


@pytest.fixture
def tfds(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    def offline(*args, **kwargs):
        raise ConnectionError("The tests\nare offline")

    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setattr(tfds.download.DownloadManager, "download_and_extract", offline)
    monkeypatch.setattr(socket, "getaddrinfo", offline)
    return tfds


def serve(tfds, monkeypatch, paths):
    monkeypatch.setattr(tfds.download.DownloadManager, "download_and_extract", lambda *_: paths)


def examples(x, y):
    x = np.rint(x).astype(np.uint8)
    return sorted(zip(map(np.ndarray.tobytes, x), y.tolist(), strict=True))


@pytest.fixture
def mnist(tfds, tmp_path, monkeypatch):
    from tensorflow_datasets.image_classification import mnist

    rng, paths, splits = np.random.default_rng(0), {}, {}
    for split, count in (("train", 30), ("test", 10)):
        x = rng.integers(256, size=(count, 28, 28, 1), dtype=np.uint8)
        y = np.arange(count, dtype=np.uint8) % 10
        for key, content in (("data", bytes(16) + x.tobytes()), ("labels", bytes(8) + y.tobytes())):
            paths[f"{split}_{key}"] = tmp_path / f"{split}_{key}"
            paths[f"{split}_{key}"].write_bytes(content)
        monkeypatch.setattr(mnist, f"_{split.upper()}_EXAMPLES", count)
        splits[split] = examples(x, y)
    serve(tfds, monkeypatch, paths)
    return splits


def test_mnist_is_prepared_once(mnist, tfds, monkeypatch, pixels):
    dataset = data.load("mnist")
    assert (dataset.name, dataset.input_shape, dataset.classes) == ("mnist", (28, 28, 1), 10)
    assert dataset.train.in_memory
    assert examples(*pixels(dataset.train)) == mnist["train"]
    assert examples(*pixels(dataset.test)) == mnist["test"]
    serve(tfds, monkeypatch, None)
    assert data.load("mnist:3.*.*").fingerprint == dataset.fingerprint


def test_a_damaged_record_file_is_named(mnist, tmp_path):
    data.load("mnist")
    (shard,) = tmp_path.glob("tfds/mnist/*/mnist-train.tfrecord*")
    os.truncate(shard, shard.stat().st_size - 100)
    with pytest.raises(data.DataError, match=f"{shard.name} is damaged"):
        data.load("mnist")


@pytest.mark.parametrize("classes", [10, 100])
def test_cifar(classes, tfds, tmp_path, monkeypatch, pixels):
    info = tfds.builder(f"cifar{classes}")._cifar_info
    folder, rng = tmp_path / info.prefix, np.random.default_rng(0)
    folder.mkdir()
    for name, count in zip(info.label_files[::-1], (classes, 20), strict=False):
        (folder / name).write_text("".join(f"thing {number}\n" for number in range(count)))
    written = {}
    for name in (*info.train_files, *info.test_files):
        x = rng.integers(256, size=(4, 3, 32, 32), dtype=np.uint8)
        y = np.uint8([0, 1, 5, classes - 1])
        labels = [y // 5, y][-len(info.label_keys) :]
        (folder / name).write_bytes(np.column_stack([*labels, x.reshape(4, -1)]).tobytes())
        written[name] = examples(x.transpose(0, 2, 3, 1), y)
    serve(tfds, monkeypatch, tmp_path)

    dataset = data.load(f"cifar{classes}")
    assert (dataset.input_shape, dataset.classes) == ((32, 32, 3), classes)
    assert dataset.class_names[5] == "thing 5"
    for split, names in ((dataset.train, info.train_files), (dataset.test, info.test_files)):
        assert examples(*pixels(split)) == sorted(item for name in names for item in written[name])


def archive(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def jpeg(shade, size, mode="RGB"):
    buffer = io.BytesIO()
    Image.new("RGB", size, (shade, shade, shade if mode == "L" else 99)).convert(mode).save(
        buffer, "JPEG"
    )
    return buffer.getvalue()


def test_imagenet_streams_and_is_tested_on_its_validation_split(
    tfds, tmp_path, monkeypatch, pixels
):
    listed = Path(tfds.core.tfds_path("datasets/imagenet2012/validation_labels.txt")).read_text()
    shades = dict(zip(listed.split(), (40, 120, 200), strict=False))
    sizes = {"RGB": (300, 240), "L": (230, 400), "CMYK": (256, 256)}
    tars = {
        "train": {
            f"{synset}.tar": archive(
                {f"{synset}_{mode}.JPEG": jpeg(shade, size, mode) for mode, size in sizes.items()}
            )
            for synset, shade in shades.items()
        },
        "val": {f"val_{i}.JPEG": jpeg(s, (500, 375)) for i, s in enumerate(shades.values())},
        "test": {"test_0.JPEG": jpeg(0, (50, 50))},
    }
    manual = tmp_path / "tfds" / "downloads" / "manual"
    manual.mkdir(parents=True)
    for split, members in tars.items():
        (manual / f"ILSVRC2012_img_{split}.tar").write_bytes(archive(members))
    monkeypatch.setattr(memory, "cache_limit", lambda: 2**16)

    dataset = data.load("imagenet2012")
    assert (dataset.input_shape, dataset.classes) == ((224, 224, 3), 1000)
    assert (len(dataset.train), len(dataset.test)) == (9, 3)
    assert dataset.train.images.cache is None
    for x, y in (
        pixels(dataset.test),
        pixels(dataset.train, seed=0, augmentation="random-resized-crop"),
    ):
        expected = [shades[dataset.class_names[label]] for label in y]
        np.testing.assert_allclose(x[..., 0].mean(axis=(1, 2)), expected, atol=3)
    batches = dataset.train.batches(4, seed=0, augmentation="swin", drop_remainder=True)
    assert [(x.shape, y.shape) for x, y in batches] == [((4, 224, 224, 3), (4, 1000))] * 2


def test_a_users_own_set_with_other_keys_and_only_a_train_split(tfds, clean, pixels):
    features = {"photo": tfds.features.Image(), "kind": tfds.features.ClassLabel(num_classes=3)}
    pairs = zip(clean["x_train"], clean["y_train"], strict=True)
    tfds.dataset_builders.store_as_tfds_dataset(
        name="own_photos",
        version="1.0.0",
        features=tfds.features.FeaturesDict(features),
        split_datasets={"train": [(i, {"photo": x, "kind": y}) for i, (x, y) in enumerate(pairs)]},
        disable_shuffling=True,
    )
    dataset = data.load("own_photos")
    assert (len(dataset.train), len(dataset.test)) == (24, 6)
    both = examples(*pixels(dataset.train)) + examples(*pixels(dataset.test))
    assert sorted(both) == examples(clean["x_train"], clean["y_train"])


@pytest.mark.parametrize(("dtype", "channels", "top"), [("float32", 1, 0.7), ("uint16", 3, 4095)])
def test_deep_pixels_equal_those_of_an_npz(dtype, channels, top, tfds, load_arrays, assert_same):
    x = (top * np.random.default_rng(0).random((12, 5, 5, channels))).astype(dtype)
    y, image = np.arange(12) % 2, tfds.features.Image(shape=x.shape[1:], dtype=np.dtype(dtype).type)
    records = [(i, {"image": x[i], "label": y[i]}) for i in range(12)]
    tfds.dataset_builders.store_as_tfds_dataset(
        name=f"deep_{dtype}",
        version="1.0.0",
        features=tfds.features.FeaturesDict(
            {"image": image, "label": tfds.features.ClassLabel(num_classes=2)}
        ),
        split_datasets={"train": records, "test": records},
        disable_shuffling=True,
    )
    assert_same(
        data.load(f"deep_{dtype}"),
        load_arrays({"x_train": x, "y_train": y, "x_test": x, "y_test": y}),
    )


def test_under_another_backend_tensorflow_gets_no_gpu(tfds, monkeypatch):
    import keras
    import tensorflow as tf

    calls = []
    monkeypatch.setattr(
        tf.config, "set_visible_devices", lambda *arguments: calls.append(arguments)
    )
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(data.DataError):
        data.load("mnist")
    assert calls == [([], "GPU")]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cifar1000", "no file, folder or data set 'cifar1000'. Did you mean cifar100"),
        ("data/missing", "no file, folder or data set 'data/missing'. Give 'digits'"),
        ("imdb_reviews", "not an image classification set"),
        ("emnist/words", "cannot open emnist/words"),
        ("mnist", "cannot prepare mnist: The tests are offline"),
        ("imagenet2012", "cannot prepare imagenet2012.*ILSVRC2012_img_train.tar"),
    ],
)
def test_unusable_names_get_one_line(name, message, tfds):
    with pytest.raises(data.DataError, match=message) as error:
        data.load(name)
    assert "\n" not in str(error.value)
