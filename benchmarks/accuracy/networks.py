"""Networks that train in a minute on a CPU."""

import keras
from keras import layers

from benchmarks.accuracy.text import LENGTH, VOCABULARY


def convnet() -> keras.Model:
    x = images = keras.Input((32, 32, 3))
    for filters in (32, 64, 128):
        x = layers.Conv2D(filters, 3, 2, "same", use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))
    x = layers.GlobalAveragePooling2D()(x)
    return keras.Model(images, layers.Dense(100, name="logits")(x))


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
