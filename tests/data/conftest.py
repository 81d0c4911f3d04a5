import itertools

import numpy as np
import pytest

from keras_lrr import data


@pytest.fixture
def clean():
    """The four arrays of a small colour data set, in its tidiest form."""
    rng = np.random.default_rng(0)
    return {
        "x_train": rng.integers(256, size=(30, 8, 10, 3), dtype=np.uint8),
        "y_train": np.arange(30) % 3,
        "x_test": rng.integers(256, size=(9, 8, 10, 3), dtype=np.uint8),
        "y_test": np.arange(9) % 3,
    }


@pytest.fixture
def load_arrays(tmp_path):
    numbers = itertools.count()

    def load(arrays, **settings):
        path = tmp_path / f"set {next(numbers)}.npz"
        np.savez(path, **arrays)
        return data.load(path, **settings)

    return load


@pytest.fixture
def pixels():
    """Undo the standardisation of a split."""

    def undo(split, **settings):
        x, y = split.arrays(**settings)
        return x * split.normalisation.std + split.normalisation.mean, y

    return undo


@pytest.fixture
def assert_same():
    def check(one, other, **settings):
        assert (one.input_shape, one.classes) == (other.input_shape, other.classes)
        for a, b in ((one.train, other.train), (one.test, other.test)):
            for ours, theirs in zip(a.arrays(**settings), b.arrays(**settings), strict=True):
                np.testing.assert_array_equal(ours, theirs, strict=True)

    return check
