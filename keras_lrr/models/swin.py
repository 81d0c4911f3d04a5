"""Swin Transformer (Liu et al. 2021), for images of any size."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import layers

from keras_lrr.models._layers import FORMAT, Tensor, average, default_start, head
from keras_lrr.models._window_attention import WindowAttention, normal_start

_PATCH = 4
_HEAD_SIZE = 32


def logits(
    x: Tensor, classes: int, *, width: int, depths: Sequence[int], drop_path: float
) -> Tensor:
    start = default_start(_PATCH**2 * x.shape[-1])
    x = layers.Conv2D(width, _PATCH, _PATCH, data_format=FORMAT, **start)(_pad(x, _PATCH))
    x = _norm(x)
    rates = iter(np.linspace(0, drop_path, sum(depths)).tolist())
    for stage, depth in enumerate(depths):
        if stage > 0:
            x = _merge(x)
        for block in range(depth):
            x = _block(x, shifted=block % 2 == 1, drop_path=next(rates))
    return head(average(_norm(x)), classes, kernel_initializer=normal_start())


def _block(x: Tensor, *, shifted: bool, drop_path: float) -> Tensor:
    width = x.shape[-1]
    attended = WindowAttention(width // _HEAD_SIZE, shifted=shifted)(_norm(x))
    x = _residual(x, attended, drop_path)
    return _residual(x, _dense(_dense(_norm(x), 4 * width, activation="gelu"), width), drop_path)


def _residual(x: Tensor, branch: Tensor, drop_path: float) -> Tensor:
    if drop_path:
        branch = layers.Dropout(drop_path, noise_shape=(None, 1, 1, 1))(branch)
    return layers.Add()([x, branch])


def _merge(x: Tensor) -> Tensor:
    """Join each 2 × 2 group of tokens into one that is twice as wide."""
    x = _pad(x, 2)
    rows, columns, width = x.shape[1] // 2, x.shape[2] // 2, x.shape[3]
    x = layers.Permute((1, 3, 2, 4))(layers.Reshape((rows, 2, columns, 2 * width))(x))
    x = layers.Reshape((rows, columns, 4 * width))(x)
    return _dense(_norm(x), 2 * width, use_bias=False)


def _pad(x: Tensor, multiple: int) -> Tensor:
    bottom, right = (-side % multiple for side in x.shape[1:3])
    if not bottom and not right:
        return x
    return layers.ZeroPadding2D(((0, bottom), (0, right)), data_format=FORMAT)(x)


def _dense(x: Tensor, units: int, **settings: Any) -> Tensor:
    return layers.Dense(units, kernel_initializer=normal_start(), **settings)(x)


def _norm(x: Tensor) -> Tensor:
    return layers.LayerNormalization(epsilon=1e-5)(x)
