"""Networks that train in about a minute on a CPU."""

import keras
from keras import layers

from benchmarks.accuracy.text import LENGTH, VOCABULARY
from keras_lrr import models


def _convolution(filters: int, stride: int) -> list[keras.Layer]:
    convolution = layers.Conv2D(filters, 3, stride, "same", use_bias=False)
    return [convolution, layers.BatchNormalization(momentum=0.9), layers.ReLU()]


def _convolutions(shape: tuple[int, ...], widths: tuple[int, ...]) -> list[keras.Layer]:
    return [keras.Input(shape), *(layer for width in widths for layer in _convolution(width, 2))]


def _dense(*widths: int) -> list[keras.Layer]:
    return [layers.Dense(width, "relu") for width in widths]


def mlp() -> keras.Model:
    return models.build("mlp", (28, 28, 1), 10)


def convnet() -> keras.Model:
    body = _convolutions((32, 32, 3), (32, 64, 128))
    return keras.Sequential([*body, layers.GlobalAveragePooling2D(), layers.Dense(100)])


def small_convnet() -> keras.Model:
    body = _convolutions((28, 28, 1), (16, 32, 64))
    return keras.Sequential([*body, layers.Flatten(), layers.Dense(10)])


def residual() -> keras.Model:
    """Large enough to learn a few thousand small images by heart."""
    images = keras.Input((32, 32, 3))
    x = layers.AveragePooling2D(2)(images)
    for filters, stride in ((32, 2), (64, 2), (64, 1), (128, 2), (128, 1)):
        y = x
        for layer in _convolution(filters, stride):
            y = layer(y)
        x = x + y if stride == 1 else y
    return keras.Model(images, layers.Dense(20)(layers.GlobalAveragePooling2D()(x)))


def transformer(width: int = 64, depth: int = 2) -> keras.Model:
    tokens = keras.Input((LENGTH,), dtype="int32")
    places = keras.ops.cumsum(keras.ops.ones_like(tokens), axis=1) - 1
    x = layers.Embedding(VOCABULARY, width)(tokens) + layers.Embedding(LENGTH, width)(places)
    for _ in range(depth):
        h = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(2, width // 2)(h, h, use_causal_mask=True)
        h = layers.Dense(4 * width, "relu")(layers.LayerNormalization()(x))
        x = x + layers.Dense(width)(h)
    x = layers.LayerNormalization()(x)
    return keras.Model(tokens, layers.Dense(VOCABULARY, name="logits")(x))


def recurrent() -> keras.Model:
    """Reads a digit row by row."""
    images = keras.Input((28, 28, 1))
    x = layers.GRU(64)(layers.Reshape((28, 28))(images))
    return keras.Model(images, layers.Dense(10, name="logits")(x))


def regressor() -> keras.Model:
    return keras.Sequential([keras.Input((26,)), *_dense(128, 128), layers.Dense(1)])


def classifier() -> keras.Model:
    body = [keras.Input((28, 28, 1)), layers.Flatten(), *_dense(256, 128)]
    return keras.Sequential([*body, layers.Dense(10)])


def autoencoder() -> keras.Model:
    encoder = [keras.Input((784,)), *_dense(256, 64), layers.Dense(16)]
    return keras.Sequential([*encoder, *_dense(64, 256), layers.Dense(784)])


def resnet18() -> keras.Model:
    return models.build("resnet18", (32, 32, 3), 100)
