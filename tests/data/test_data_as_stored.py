"""Data whose meaning has to be read from how it is stored."""

import io
import shutil
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from keras_lrr import data
from keras_lrr.data import encoded, preprocessing

pytestmark = pytest.mark.backend("jax")
RNG = np.random.default_rng(0)


def arrays(x, test=None):
    y = np.arange(len(x)) % 2
    return {"x_train": x, "y_train": y, "x_test": x if test is None else test, "y_test": y}


def write_classes(root, images):
    for i, image in enumerate(images):
        (root / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(
            root / "ab"[i % 2] / f"{i:02}.{'png' if image.dtype.kind == 'u' else 'tif'}"
        )
    return root


@pytest.fixture
def pictures():
    return RNG.integers(256, size=(10, 6, 6), dtype=np.uint8)


@pytest.mark.parametrize("shape", [(8, 8), (64,)])
@pytest.mark.parametrize(
    ("train", "test", "ranges"),
    [
        (lambda x: x / 255, lambda x: x, "0 to 1 and x_test from 0 to 255"),
        (lambda x: x / 250, lambda x: x, "0 to 1.02 and x_test from 0 to 255"),
        (lambda x: x / 127.5 - 1, lambda x: x / 255, "-1 to 1 and x_test from 0 to 1"),
        (lambda x: (x - 128) / 64, lambda x: x, "-2 to 1.98.* from 0 to 255"),
        (lambda x: x, lambda x: x * 200, "0 to 255 and x_test from 0 to 51000"),
    ],
)
def test_splits_on_two_scales_are_refused(shape, train, test, ranges, load_arrays):
    x = np.arange(8 * 64).reshape(8, *shape) % 256
    with pytest.raises(data.DataError, match=ranges):
        load_arrays(arrays(train(x), test(x)))


def test_an_outlier_among_features_is_not_another_scale(load_arrays):
    x = RNG.standard_normal((200, 5))
    assert len(load_arrays(arrays(np.vstack([x[1:], 1e4 * x[:1]]), x)).train) == 200


@pytest.mark.parametrize("shape", [(32, 32, 13), (32, 32, 2), (5, 5, 40), (20, 30, 7), (4, 4, 13)])
def test_any_number_of_bands_may_come_first(shape, load_arrays, assert_same):
    x = RNG.integers(256, size=(6, *shape), dtype=np.uint8)
    first = load_arrays(arrays(x.transpose(0, 3, 1, 2)))
    assert first.input_shape == shape
    assert_same(first, load_arrays(arrays(x)))


def test_an_unclear_order_of_axes_is_asked_for(load_arrays):
    given = arrays(RNG.random((6, 8, 10, 13)))
    with pytest.raises(data.DataError, match="data_format='channels_first'"):
        load_arrays(given)
    assert load_arrays(given | {"data_format": "channels_first"}).input_shape == (10, 13, 8)


@pytest.mark.parametrize(
    "convert", [lambda x: x.astype("uint16") * 16, lambda x: x * np.float32(9)]
)
def test_deep_files_are_augmented_as_their_8_bit_twins(convert, pictures, tmp_path):
    pictures[:, 0, :2] = 0, 255
    plain, deep = (
        data.load(write_classes(tmp_path / name, images)).train.arrays(seed=1, augmentation="swin")
        for name, images in (("plain", pictures), ("deep", convert(pictures)))
    )
    assert np.abs(deep[0] - plain[0]).mean() < 0.1


def png(pixels, clear):
    """A 16-bit PNG with one transparent value, which Pillow cannot write in colour."""

    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = struct.pack(">IIBBBBB", *pixels.shape[1::-1], 16, 2 * (pixels.ndim == 3), 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    parts = (b"IHDR", header), (b"tRNS", clear.astype(">u2").tobytes()), (b"IDAT", rows)
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*part) for part in (*parts, (b"IEND", b"")))


@pytest.mark.parametrize("shape", [(4, 4), (4, 4, 3)])
def test_a_transparent_value_of_16_bits_is_grey(shape, tmp_path):
    pixels = np.arange(1, 1 + np.prod(shape)).reshape(shape)
    (tmp_path / "deep.png").write_bytes(png(257 * pixels, np.array(257 * pixels[1, 1])))
    pixels[1, 1] = 128
    read = encoded.read(encoded.Stored(str(tmp_path / "deep.png")), 99)
    np.testing.assert_array_equal(read.squeeze(), pixels)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photograph_with_an_odd_tag_loads_upright(orientation, tmp_path):
    def jpeg(*tags):
        entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
        exif = b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(tags)) + entries + bytes(4)
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", exif=exif)
        return file

    pixels = RNG.integers(256, size=(8, 16, 3), dtype=np.uint8)
    # The second tag is a resolution that is stored as text.
    turned, odd = (0x112, 3, 1, bytes([orientation])), (0x11A, 2, 3, b"72\0")
    (tmp_path / "odd.jpg").write_bytes(jpeg(turned, odd).getvalue())
    read = encoded.read(encoded.Stored(str(tmp_path / "odd.jpg")), 99)
    np.testing.assert_array_equal(read, ImageOps.exif_transpose(Image.open(jpeg(turned))))


def test_every_unreadable_image_is_named(pictures, tmp_path, monkeypatch):
    write_classes(tmp_path, pictures)
    for i in range(7):
        (tmp_path / "a" / f"bad{i}.png").write_bytes(b"broken")
    with pytest.raises(data.DataError, match="7 of 17" + "".join(f".*bad{i}" for i in range(7))):
        data.load(tmp_path)
    monkeypatch.setattr(Image.Image, "getexif", lambda image: 1 + "")
    with pytest.raises(data.DataError, match=r"17 of 17.*00\.png \(unsupported operand"):
        data.load(tmp_path)


@pytest.mark.parametrize("unlabelled", [["test/images"], ["test"], ["test/images", "val/images"]])
def test_an_unlabelled_test_folder_is_passed_over(unlabelled, pictures, tmp_path, assert_same):
    train = write_classes(tmp_path / "train", pictures)
    for name in unlabelled:
        shutil.copytree(train / "a", tmp_path / name)
    dataset = data.load(tmp_path)
    assert_same(dataset, data.load(train))
    assert "test/ is not sorted into class folders, so a fifth of train/" in dataset.notes[0]


def test_an_unsorted_val_says_what_to_do(pictures, tmp_path):
    shutil.copytree(write_classes(tmp_path / "train", pictures) / "a", tmp_path / "val")
    with pytest.raises(data.DataError, match="Move each image to val/CLASS/; for ImageNet"):
        data.load(tmp_path)


def test_a_class_may_be_called_runs(pictures, tmp_path):
    (write_classes(tmp_path, pictures) / "a").rename(tmp_path / "runs")
    assert data.load(tmp_path).class_names == ("b", "runs")


@pytest.mark.parametrize("size", [None, 4, 224])
def test_new_files_are_prepared_as_the_test_set_was(size, tmp_path):
    images = RNG.integers(256, size=(6, 9, 7, 3), dtype=np.uint8)
    for split in ("train", "test"):
        write_classes(tmp_path / split, images)
    dataset = data.load(tmp_path, image_size=size)
    x = data.preprocess(sorted(tmp_path.glob("test/*/*")), preprocessing.describe(dataset))
    np.testing.assert_allclose(x, dataset.test.arrays()[0], atol=1e-5)
