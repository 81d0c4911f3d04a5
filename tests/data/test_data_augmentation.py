import itertools
from collections import Counter

import keras
import numpy as np
import pytest
from PIL import Image

from keras_lrr.data import crops, mixing, rand_augment

pytestmark = pytest.mark.backend("tensorflow")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def copies(image, count):
    x, y = np.repeat(image[None], count, axis=0), np.arange(count) % 2
    return {"x_train": x, "y_train": y, "x_test": x[:2], "y_test": y[:2]}


@pytest.mark.parametrize(("shape", "pad"), [((32, 32, 3), 4), ((28, 30, 1), 4), ((8, 8, 4), 1)])
def test_pad_crop_flip_gives_each_image_one_of_all_the_crops(shape, pad, rng, load_arrays, pixels):
    image = rng.integers(1, 256, shape, dtype=np.uint8)
    padded = np.pad(image, ((pad, pad), (pad, pad), (0, 0)))
    possible = {
        padded[top : top + shape[0], left : left + shape[1]][:, ::step].tobytes()
        for top, left, step in itertools.product(range(2 * pad + 1), range(2 * pad + 1), (1, -1))
    }
    x, _ = pixels(load_arrays(copies(image, 2500)).train, seed=0, augmentation="pad-crop-flip")
    seen = Counter(crop.tobytes() for crop in np.rint(x).astype(np.uint8))
    assert set(seen) == possible
    assert max(seen.values()) < 2.2 * 2500 / len(possible)


def test_random_regions_cover_the_stated_areas_and_shapes(rng):
    top, left, h, w = np.array([crops.random_region(375, 500, rng) for _ in range(4000)]).T
    assert min(top.min(), left.min()) == 0 and (top + h).max() == 375 and (left + w).max() == 500
    area, ratio = h * w / (375 * 500), w / h
    assert 0.079 < area.min() < 0.085 and area.max() > 0.95
    assert (ratio.min(), ratio.max()) == pytest.approx((3 / 4, 4 / 3), abs=0.01)
    # No such region fits a strip, which gives its centre.
    assert crops.random_region(3, 1000, rng) == (0, 498, 3, 4)


def test_random_resized_crops_differ_per_image_and_half_are_mirrored(load_arrays, pixels):
    down, across = 4 * np.indices((64, 64), np.uint8)
    dataset = load_arrays(copies(np.stack([down, across, down], -1), 400), image_size=16)
    x, _ = pixels(dataset.train, seed=0, augmentation="random-resized-crop")
    height, width = x[:, -1, 0, 0] - x[:, 0, 0, 0], x[:, 0, -1, 1] - x[:, 0, 0, 1]
    assert (height > 0).all()
    assert (width < 0).mean() == pytest.approx(0.5, abs=0.07)
    area = height * np.abs(width) / 240**2
    assert 0.07 < area.min() < 0.11 and 0.9 < area.max() < 1.02
    assert len({image.tobytes() for image in x}) > 390


def test_rand_augment_draws_two_operations_near_magnitude_nine(rng):
    draws = [rand_augment.draw(rng) for _ in range(4000)]
    assert np.bincount(list(map(len, draws))) / 4000 == pytest.approx([0.25, 0.5, 0.25], abs=0.03)
    names, levels = zip(*itertools.chain(*draws), strict=True)
    assert len(set(names)) == 15
    assert (np.abs(levels).mean(), np.abs(levels).std()) == pytest.approx((0.9, 0.05), abs=0.003)
    assert np.abs(levels).max() == 1 and abs(np.mean(levels)) < 0.05


def operate(name, image, level):
    return np.asarray(rand_augment.OPERATIONS[name](Image.fromarray(image), level, (7,)))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("invert", lambda v: 255 - v),
        ("posterize", lambda v: v // 128 * 128),
        ("solarize", lambda v: np.where(v < 26, v, 255 - v)),
        ("solarize_add", lambda v: np.where(v < 128, v + 99, v)),
        ("brightness", lambda v: np.minimum(255, 1.81 * v)),
        ("contrast", lambda v: np.clip(round(v.mean()) + 1.81 * (v - round(v.mean())), 0, 255)),
        ("translate_x", lambda v: np.pad(v[:, 81:], ((0, 0), (0, 81)), constant_values=7)),
        ("translate_y", lambda v: np.pad(v[81:], ((0, 81), (0, 0)), constant_values=7)),
    ],
)
def test_operations_at_magnitude_nine(name, expected):
    image = (np.arange(200 * 200).reshape(200, 200) * 37 % 256).astype(np.uint8)
    np.testing.assert_allclose(operate(name, image, 0.9), expected(image.astype(int)), atol=1)


@pytest.mark.parametrize(("name", "slope"), [("shear_x", 0.27), ("rotate", np.tan(np.radians(27)))])
def test_operations_tilt_a_line_at_magnitude_nine(name, slope):
    image = np.zeros((101, 101), np.uint8)
    image[:, 49:52] = 255
    rows, columns = np.nonzero(operate(name, image, 0.9) > 128)
    assert abs(np.polyfit(rows, columns, 1)[0]) == pytest.approx(slope, abs=0.01)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_rand_augment_takes_grey_and_colour(channels, dtype, rng):
    image = rng.integers(50, 200, (9, 12, channels)).astype(dtype)
    results = [rand_augment.rand_augment(image, np.full(channels, 99.0), rng) for _ in range(300)]
    assert {result.shape for result in results} == {image.shape}
    assert 0.6 < np.mean([not np.array_equal(result, image) for result in results]) < 0.8


def test_a_quarter_of_images_have_a_box_of_noise(rng):
    x = np.full((2000, 1, 32, 32, 3), 100, np.float32)
    for image in x:
        mixing.erase_and_mix(image, np.ones((1, 1)), rng)
    share = (x != 100).mean(axis=(1, 2, 3, 4))
    assert (share > 0).mean() == pytest.approx(0.25, abs=0.03)
    assert 0.015 < share[share > 0].min() < 0.03 and 0.3 < share.max() < 0.36
    assert (x[x != 100].mean(), x[x != 100].std()) == pytest.approx((0, 1), abs=0.01)


@pytest.mark.parametrize("layer", [keras.layers.MixUp, keras.layers.CutMix])
def test_mixing_equals_keras_layers_given_the_same_draw(layer, rng):
    x, y = rng.normal(size=(2, 8, 10, 3)).astype("float32"), np.eye(3, dtype="float32")[[2, 0]]
    box = np.zeros(x.shape, bool)
    box[:, 2:6, 5:] = True
    draw = {"permutation_order": [1, 0], "mix_weight": np.float32([0.75] * 2), "batch_masks": box}
    expected = layer().transform_images(x, draw).numpy(), layer().transform_labels(y, draw).numpy()
    if layer is keras.layers.MixUp:
        mixing.mix_up(x, y, 0.75)
    else:
        mixing.cut_mix(x, y, (slice(2, 6), slice(5, 10)))
    np.testing.assert_allclose(x, expected[0], atol=1e-6)
    np.testing.assert_allclose(y, expected[1], atol=1e-6)


def test_soft_labels_are_each_images_share_smoothed(load_arrays, monkeypatch):
    monkeypatch.setattr(rand_augment, "draw", lambda rng: [])
    monkeypatch.setattr(mixing, "erase", lambda image, rng: None)
    arrays = copies(np.zeros((16, 16, 3), np.uint8), 1000)
    arrays["x_train"][1::2] = 255
    x, y = load_arrays(arrays).train.arrays(seed=0, augmentation="swin")
    assert (y.dtype, y.shape) == (np.float32, (1000, 2)) and y.min() >= 0
    np.testing.assert_allclose(y.sum(axis=1), 1, atol=1e-6)
    white = (x.mean(axis=(1, 2, 3)) + 1) / 2
    np.testing.assert_allclose(y[:, 1], 0.9 * white + 0.1 / 2, atol=1e-5)
    mixed = x[np.abs(white - 0.5) < 0.499]
    assert (mixed.std(axis=(1, 2, 3)) > 1e-3).mean() == pytest.approx(0.5, abs=0.12)
