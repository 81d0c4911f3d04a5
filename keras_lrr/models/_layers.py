"""Keras layers set up as PyTorch's are by default, since the papers' figures come from PyTorch."""

from typing import Any

import keras
from keras import initializers, layers

type Tensor = Any

# Stated on every layer, so that `image_data_format` in a user's keras.json changes nothing.
FORMAT = "channels_last"


def conv(
    x: Tensor, filters: int, size: int, stride: int = 1, *, bias: bool = False, he: bool = False
) -> Tensor:
    """Convolve with symmetric padding. `he` selects torchvision's He-normal start."""
    settings = default_start(size * size * x.shape[-1])
    if he:
        settings["kernel_initializer"] = initializers.VarianceScaling(
            2.0, "fan_out", "untruncated_normal"
        )
    # At stride 2 Keras's "same" pads only the bottom and the right.
    if stride > 1 and size > 1:
        x = layers.ZeroPadding2D(size // 2, data_format=FORMAT)(x)
    padding = "same" if stride == 1 else "valid"
    return layers.Conv2D(
        filters, size, stride, padding, data_format=FORMAT, use_bias=bias, **settings
    )(x)


def dense(x: Tensor, units: int) -> Tensor:
    return layers.Dense(units, **default_start(x.shape[-1]))(x)


def norm(x: Tensor) -> Tensor:
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)


def relu(x: Tensor) -> Tensor:
    return layers.Activation("relu")(x)


def average(x: Tensor) -> Tensor:
    return layers.GlobalAveragePooling2D(data_format=FORMAT)(x)


def head(x: Tensor, classes: int, **start: Any) -> Tensor:
    """Return logits in at least float32: a half-precision softmax loses the small classes."""
    dtype = "float64" if keras.config.dtype_policy().compute_dtype == "float64" else "float32"
    start = start or default_start(x.shape[-1])
    return layers.Dense(classes, dtype=dtype, name="logits", **start)(x)


def default_start(fan_in: int) -> dict[str, Any]:
    bound = fan_in**-0.5
    return {
        "kernel_initializer": initializers.RandomUniform(-bound, bound),
        "bias_initializer": initializers.RandomUniform(-bound, bound),
    }
