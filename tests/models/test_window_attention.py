"""Swin's attention against a token-by-token one that neither rolls, pads nor reshapes."""

import itertools

import keras
import numpy as np
import pytest

from keras_lrr.models._window_attention import WindowAttention


def window_of(position, side, window, shifted):
    """The paper's shifted partition: the grid of windows moves and the tokens stay."""
    if side <= window:
        return 0
    return (position - (window // 2 if shifted else 0)) // window


def brute_force(x, layer):
    height, width, channels = x.shape
    window, depth = layer.window, channels // layer.heads
    table = keras.ops.convert_to_numpy(layer.position_bias).reshape(2 * window - 1, -1, layer.heads)
    kernel, bias = layer.qkv.get_weights()
    qkv = (x.astype("float64") @ kernel + bias).reshape(height, width, 3, layer.heads, depth)
    windows = {
        (i, j): tuple(window_of(*at, window, layer.shifted) for at in ((i, height), (j, width)))
        for i, j in itertools.product(range(height), range(width))
    }
    out = np.zeros(x.shape)
    for (i, j), own in windows.items():
        rows, columns = np.array([at for at, other in windows.items() if other == own]).T
        scores = (qkv[i, j, 0] * qkv[rows, columns, 1]).sum(-1) / np.sqrt(depth)
        weights = np.exp(scores + table[i - rows + window - 1, j - columns + window - 1])
        weights /= weights.sum(0)
        out[i, j] = (weights[..., None] * qkv[rows, columns, 2]).sum(0).ravel()
    kernel, bias = layer.projection.get_weights()
    return out @ kernel + bias


def check(height, width, window, shifted):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, height, width, 6)).astype("float32")
    layer = WindowAttention(2, window=window, shifted=shifted)
    layer.build(x.shape)
    layer.set_weights([rng.normal(0, 0.5, weight.shape) for weight in layer.weights])
    expected = [brute_force(image, layer) for image in x]
    np.testing.assert_allclose(keras.ops.convert_to_numpy(layer(x)), expected, atol=2e-5)


@pytest.mark.core
@pytest.mark.parametrize(("height", "width"), [(14, 14), (9, 16)])
def test_shifted_windows_on_every_backend(height, width):
    check(height, width, 7, shifted=True)


@pytest.mark.backend("torch")
@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("window", [3, 4, 7])
def test_maps_smaller_and_larger_than_a_window(window, shifted):
    for height, width in [(1, 1), (2, 9), (7, 7), (8, 8), (12, 5), (21, 14)]:
        check(height, width, window, shifted)


@pytest.mark.backend("tensorflow")
def test_the_position_table_has_a_dense_gradient():
    import tensorflow as tf

    layer = WindowAttention(2)
    with tf.GradientTape() as tape:
        out = layer(tf.random.stateless_normal((1, 7, 7, 4), (0, 0)))
    assert isinstance(tape.gradient(out, layer.position_bias), tf.Tensor)
