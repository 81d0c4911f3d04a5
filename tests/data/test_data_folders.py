import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

from keras_lrr import data
from keras_lrr.data import memory

pytestmark = pytest.mark.backend("jax")


def save(path, pixels, mode=None, **settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(pixels)
    (image.convert(mode) if mode else image).save(path, **settings)


def write(root, x, y, names="abc", suffix=".png"):
    for number, (image, label) in enumerate(zip(x, y, strict=True)):
        save(root / names[label] / f"{number:03}{suffix}", image)


@pytest.fixture
def by_class(clean):
    return {key: np.concatenate([value[c::3] for c in range(3)]) for key, value in clean.items()}


@pytest.fixture
def root(tmp_path, by_class):
    for split in ("train", "test"):
        write(tmp_path / "set" / split, by_class[f"x_{split}"], by_class[f"y_{split}"])
    return tmp_path / "set"


@pytest.mark.parametrize("augmentation", data.AUGMENTATIONS)
@pytest.mark.parametrize("streamed", [False, True])
def test_a_folder_equals_its_arrays(
    streamed, augmentation, root, by_class, load_arrays, assert_same, monkeypatch
):
    expected = load_arrays(by_class)
    if streamed:
        monkeypatch.setattr(memory, "cache_limit", lambda: 0)
    dataset = data.load(root)
    assert (dataset.name, dataset.class_names) == ("set", ("a", "b", "c"))
    assert dataset.train.in_memory != streamed
    assert_same(dataset, expected, seed=0, augmentation=augmentation)


def test_an_untidy_folder_equals_a_clean_one(root, by_class, tmp_path, assert_same):
    names = ["a chat", "b élan", "c [œuf]"]
    untidy = tmp_path / "Mes données" / "unzipped"
    write(untidy / "Train", by_class["x_train"], by_class["y_train"], names, ".PNG")
    decomposed = [unicodedata.normalize("NFD", name) for name in names]
    write(untidy / "Val", by_class["x_test"], by_class["y_test"], decomposed, " é.Bmp")
    for folder in (untidy.parent, untidy, untidy / "Train", untidy / "Train" / names[0]):
        for stray in (".DS_Store", "._000.PNG", "Thumbs.db", "notes.txt"):
            (folder / stray).write_bytes(b"\0\1")
        for stray in ("__MACOSX", ".ipynb_checkpoints"):
            save(folder / stray / "copy.png", by_class["x_test"][0])
    (untidy / "Train" / names[1] / "loop").symlink_to(untidy / "Train" / names[1])
    dataset = data.load(untidy.parent)
    assert dataset.class_names == tuple(names)
    assert_same(dataset, data.load(root), seed=0)


def test_without_a_test_folder_a_fifth_is_held_out(root, assert_same):
    dataset = data.load(root / "train", validation=3)
    assert (len(dataset.train), len(dataset.validation), len(dataset.test)) == (21, 3, 6)
    assert {*dataset.train.rows, *dataset.validation.rows, *dataset.test.rows} == set(range(30))
    np.testing.assert_array_equal(dataset.test.arrays()[1], [0, 0, 1, 1, 2, 2])
    np.testing.assert_array_equal(dataset.test.rows, data.load(root / "train").test.rows)
    shutil.rmtree(root / "test")
    assert_same(data.load(root, validation=3), dataset)


def test_train_may_be_a_class(tmp_path, clean):
    write(tmp_path, clean["x_train"], clean["y_train"], ["bus", "car", "train"])
    assert data.load(tmp_path).class_names == ("bus", "car", "train")


def test_val_is_the_test_set_when_test_has_no_labels(root, clean):
    (root / "test").rename(root / "val")
    save(root / "test" / "0.png", clean["x_test"][0])
    assert len(data.load(root).test) == 9
    shutil.rmtree(root / "val")
    assert len(data.load(root).test) == 6


def test_every_colour_mode_gives_the_same_pixels(tmp_path, pixels):
    grey = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5
    for split in ("train", "test"):
        for mode in ("L", "LA", "P", "RGB", "RGBA", "CMYK"):
            save(tmp_path / split / "a" / f"{mode}.tiff", grey, mode)
        save(tmp_path / split / "b" / "16 bits.png", grey.astype(np.uint16) * 257)
        save(tmp_path / split / "b" / "floats.tif", grey / np.float32(255))
        turned = Image.Exif()
        turned[0x0112] = 6
        save(tmp_path / split / "b" / "turned.png", np.rot90(grey), exif=turned)
    dataset = data.load(tmp_path)
    assert dataset.input_shape == (6, 8, 1)
    np.testing.assert_allclose(pixels(dataset.test)[0][..., 0], [grey] * 9, atol=1e-3)

    save(tmp_path / "train" / "b" / "colour.png", np.stack([grey, grey, 255 - grey], -1))
    expected = np.broadcast_to(grey[..., None], (9, 6, 8, 3))
    np.testing.assert_allclose(pixels(data.load(tmp_path).test)[0], expected, atol=1e-3)


@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_on_a_clear_background_stays_visible(ink, root, pixels):
    drawing = np.full((8, 10, 4), ink, np.uint8)
    drawing[..., 3] = 255 * np.eye(8, 10)
    save(root / "test" / "a" / "000.png", drawing)
    seen = pixels(data.load(root).test)[0][0, ..., 0]
    np.testing.assert_allclose(seen, np.where(np.eye(8, 10), ink, 128), atol=1e-3)


def test_mixed_sizes_take_the_median_side(tmp_path):
    for number, shape in enumerate([(10, 30), (12, 12), (40, 12), (12, 13), (1, 1), (90, 70)]):
        save(tmp_path / "ab"[number % 2] / f"{number}.jpg", np.full(shape, 40 * number, np.uint8))
    assert data.load(tmp_path).test.arrays()[0].shape == (1, 12, 12, 1)
    dataset = data.load(tmp_path, image_size=5)
    assert dataset.train.arrays(seed=0, augmentation="swin")[0].shape == (5, 5, 5, 1)


def test_photographs_are_resized_to_256_and_cropped_to_224(tmp_path, pixels):
    photo = np.random.default_rng(0).integers(256, size=(384, 576, 3), dtype=np.uint8)
    for name in ("train/a", "train/b", "test/a"):
        save(tmp_path / name / "0.png", photo)
    expected = Image.fromarray(photo).resize((384, 256)).crop((80, 16, 304, 240))
    np.testing.assert_allclose(pixels(data.load(tmp_path).test)[0][0], expected, atol=1e-3)


def test_the_fingerprint_follows_content_and_not_location(root, tmp_path, clean):
    before = data.load(root).fingerprint
    moved = root.rename(tmp_path / "moved")
    assert data.load(moved).fingerprint == before
    save(moved / "test" / "a" / "000.png", clean["x_train"][0])
    assert data.load(moved).fingerprint != before


@pytest.mark.parametrize("name", ["cut.jpg", "cut.png", "empty.png", "page.jpg", "photo.HEIC"])
def test_a_corrupt_image_is_named(name, root, clean):
    path = root / "test" / "b" / name
    if name.startswith("cut"):
        save(path, np.tile(clean["x_train"][0], (9, 9, 1)))
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    else:
        path.write_bytes(b"" if name == "empty.png" else b"<html>")
    with pytest.raises(data.DataError, match=f"1 of 40 images cannot be read: .*{name}"):
        data.load(root)


def test_an_image_removed_while_streaming_is_named(root, monkeypatch):
    monkeypatch.setattr(memory, "cache_limit", lambda: 0)
    dataset = data.load(root)
    (root / "train" / "a" / "000.png").unlink()
    with pytest.raises(data.DataError, match=r"Cannot read .*000\.png"):
        list(dataset.train.batches(8))


def test_a_class_missing_from_training_is_named(root):
    shutil.rmtree(root / "train" / "b")
    with pytest.raises(data.DataError, match="missing from training: b"):
        data.load(root)
    (root / "train" / "b").mkdir()
    with pytest.raises(data.DataError, match="missing from training: b"):
        data.load(root / "train")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "no class folders"),
        (["0.png"], "no class folders"),
        (["a/0.png", "a/1.png"], "Two or more"),
        (["a/0.png", "b/0.png"], "Cannot hold out 1 of 2"),
        (["train/0.png", "test/0.png"], "no train/CLASS"),
        (["learn/a/0.png", "learn/b/0.png", "test/a/0.png"], "no train/CLASS"),
        (["seg_train/a/0.png", "seg_train/b/0.png", "seg_test/a/0.png"], "seg_test, seg_train"),
        (["train/a/0.png", "train/b/0.png", "extra/0.png"], "images in extra"),
    ],
)
def test_unclear_layouts_are_refused(files, message, tmp_path, clean):
    for name in files:
        save(tmp_path / name, clean["x_train"][0])
    with pytest.raises(data.DataError, match=message):
        data.load(tmp_path)
