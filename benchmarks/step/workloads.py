"""The models whose steps are timed, each with a batch of random data."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import keras
import numpy as np
from keras import layers

from keras_lrr import models


class Workload(NamedTuple):
    build: Callable[[], keras.Model]
    #: The batch size on a CPU, where large ones would only time the model. A GPU takes 128.
    cpu_batch: int
    #: Inputs are token numbers below this, or pixels if it is 0.
    vocabulary: int = 0

    def data(self, model: keras.Model, rows: int) -> tuple[np.ndarray, np.ndarray]:
        rng, shape = np.random.default_rng(0), (rows, *model.input_shape[1:])
        y = rng.integers(0, model.output_shape[-1], (rows, *model.output_shape[1:-1]), "int32")
        if self.vocabulary:
            return rng.integers(0, self.vocabulary, shape, "int32"), y
        return rng.standard_normal(shape, "float32"), y


def transformer(
    vocabulary: int = 10_000, length: int = 64, width: int = 256, depth: int = 4
) -> keras.Model:
    tokens = keras.Input((length,), dtype="int32")
    x = layers.Embedding(vocabulary, width)(tokens)
    for _ in range(depth):
        h = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, width // 4)(h, h, use_causal_mask=True)
        h = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x))
        x = x + layers.Dense(width)(h)
    return keras.Model(tokens, layers.Dense(vocabulary)(layers.LayerNormalization()(x)))


def _tokens(vocabulary: int, width: int, mixer: keras.Layer) -> keras.Model:
    tokens = keras.Input((32,), dtype="int32")
    return keras.Sequential([tokens, layers.Embedding(vocabulary, width), mixer, layers.Dense(10)])


def _stack(width: int, depth: int) -> keras.Model:
    hidden = [layers.Dense(width, "tanh") for _ in range(depth)]
    return keras.Sequential([keras.Input((width,)), *hidden])


def _cifar(name: str) -> Workload:
    return Workload(lambda: models.build(name, (32, 32, 3), 100), 8)


WORKLOADS = {
    "mlp": Workload(lambda: models.build("mlp", (28, 28, 1), 10), 128),
    "resnet18": _cifar("resnet18"),
    "densenet121": _cifar("densenet121"),
    "transformer": Workload(transformer, 8, 10_000),
    **{f"transformer-{n}": Workload(partial(transformer, depth=n), 8, 10_000) for n in (2, 12, 20)},
    "embedding": Workload(lambda: _tokens(10**6, 64, layers.GlobalAveragePooling1D()), 128, 10**6),
    "tiny": Workload(lambda: _stack(8, 2), 32),
    "many-tiny": Workload(lambda: _stack(8, 150), 32),
    # Nothing was tuned on these three.
    "transformer-320": Workload(partial(transformer, 4000, width=320), 8, 4000),
    "mobilenet-v2": Workload(
        lambda: keras.applications.MobileNetV2((32, 32, 3), weights=None, classes=100), 8
    ),
    "lstm": Workload(lambda: _tokens(5000, 256, layers.LSTM(512)), 8, 5000),
}
