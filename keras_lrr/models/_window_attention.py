"""Swin's self-attention within windows, which every other block shifts."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_lrr.models._layers import Tensor

_BLOCKED = -1e4

Pair = tuple[int, int]


def normal_start() -> keras.initializers.Initializer:
    # The reference truncates at ±2, which is 100 deviations. Keras's TruncatedNormal would cut at
    # two deviations and start 12% smaller.
    return keras.initializers.RandomNormal(stddev=0.02)


@keras.saving.register_keras_serializable(package="keras_lrr")
class WindowAttention(layers.Layer):
    """Multi-head attention among the tokens of each window of a (height, width, channels) map.

    A side that fits in one window is neither split nor shifted. A side that windows do not divide
    is padded, and no token attends to the padding.
    """

    def __init__(self, heads: int, *, window: int = 7, shifted: bool = False, **kwargs: Any):
        super().__init__(**kwargs)
        self.heads, self.window, self.shifted = heads, window, shifted

    def build(self, input_shape: tuple[int, ...]) -> None:
        _, height, width, channels = input_shape
        self._size = (min(self.window, height), min(self.window, width))
        self._shift = tuple(
            self.window // 2 if self.shifted and side > self.window else 0
            for side in (height, width)
        )
        self._padding = (-height % self._size[0], -width % self._size[1])
        self._mask = self._blocked_pairs(height, width)
        self._offsets = _offset_numbers(self._size, self.window)

        self.qkv, self.projection = (
            layers.Dense(
                units, kernel_initializer=normal_start(), dtype=self.dtype_policy, name=name
            )
            for name, units in (("qkv", 3 * channels), ("projection", channels))
        )
        self.qkv.build((None, channels))
        self.projection.build((None, channels))
        self.position_bias = self.add_weight(
            shape=((2 * self.window - 1) ** 2, self.heads),
            initializer=normal_start(),
            autocast=False,
            name="relative_position_bias",
        )

    def call(self, x: Tensor) -> Tensor:
        _, height, width, channels = x.shape
        (h, w), (bottom, right) = self._size, self._padding
        rows, columns = (height + bottom) // h, (width + right) // w
        if bottom or right:
            x = ops.pad(x, ((0, 0), (0, bottom), (0, right), (0, 0)))
        x = self._roll(x, -1)
        x = ops.swapaxes(ops.reshape(x, (-1, h, columns, w * channels)), 1, 2)
        x = self._attend(ops.reshape(x, (-1, h * w, channels)))
        x = ops.swapaxes(ops.reshape(x, (-1, columns, h, w * channels)), 1, 2)
        x = self._roll(ops.reshape(x, (-1, rows * h, columns * w, channels)), 1)
        return x[:, :height, :width] if bottom or right else x

    def _attend(self, windows: Tensor) -> Tensor:
        _, tokens, channels = windows.shape
        depth = channels // self.heads
        qkv = ops.reshape(self.qkv(windows), (-1, tokens, 3, self.heads, depth))
        query, key, value = ops.unstack(ops.transpose(qkv, (2, 0, 3, 1, 4)), 3)
        scores = ops.matmul(query * depth**-0.5, ops.swapaxes(key, 2, 3))

        # Gathered along the last axis, the table gets a dense gradient on TensorFlow too.
        bias = ops.take(ops.transpose(self.position_bias), self._offsets, axis=1)
        scores = ops.cast(scores, self.variable_dtype) + bias
        if self._mask.any():
            scores = ops.reshape(scores, (-1, len(self._mask), self.heads, tokens, tokens))
            scores += ops.cast(self._mask[:, None], self.variable_dtype) * _BLOCKED
            scores = ops.reshape(scores, (-1, self.heads, tokens, tokens))
        # Small images end in one token, and Keras warns about a softmax of one.
        weights = ops.softmax(scores) if tokens > 1 else ops.exp(ops.log_softmax(scores))
        mixed = ops.matmul(ops.cast(weights, self.compute_dtype), value)
        return self.projection(ops.reshape(ops.swapaxes(mixed, 1, 2), (-1, tokens, channels)))

    def _roll(self, x: Tensor, sign: int) -> Tensor:
        if not any(self._shift):
            return x
        return ops.roll(x, tuple(sign * shift for shift in self._shift), (1, 2))

    def _blocked_pairs(self, height: int, width: int) -> np.ndarray:
        """Return (window, token, token): true for pairs that only rolling or padding has joined."""
        (h, w), (bottom, right) = self._size, self._padding
        # Tokens that the roll carries round an edge form groups of their own, and so does padding.
        group = np.add.outer(
            2 * (np.arange(height) < self._shift[0]), np.arange(width) < self._shift[1]
        )
        group = np.pad(group, ((0, bottom), (0, right)), constant_values=-1)
        group = np.roll(group, np.negative(self._shift), (0, 1))
        group = group.reshape(-1, h, group.shape[1] // w, w).swapaxes(1, 2).reshape(-1, h * w)
        return group[:, :, None] != group[:, None, :]

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        own = {"heads": self.heads, "window": self.window, "shifted": self.shifted}
        return {**super().get_config(), **own}


def _offset_numbers(size: Pair, window: int) -> np.ndarray:
    """Return (token, token): the row of the bias table for each pair's relative position."""
    positions = np.indices(size).reshape(2, -1)
    down, across = positions[:, :, None] - positions[:, None, :] + window - 1
    return (down * (2 * window - 1) + across).astype(np.int32)
