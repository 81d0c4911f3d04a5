"""Small facts about the variables that are trained."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_lrr.optimizers._backend import Tensor, Variable


def state_dtype(variable: Variable) -> str:
    """State and arithmetic are never half precision, where squares underflow."""
    return "float64" if keras.backend.standardize_dtype(variable.dtype) == "float64" else "float32"


def label(variable: Variable) -> str:
    """Return the variable's path. A raw `tf.Variable` has only a name."""
    return getattr(variable, "path", variable.name)


def filled(value: float) -> Callable[..., Tensor]:
    """Return an initializer for state. It uses NumPy, since JAX would compile for each shape."""

    def initializer(shape: tuple[int, ...], dtype: str) -> Tensor:
        return keras.ops.convert_to_tensor(np.full(shape, value, dtype), dtype)

    return initializer


def check_real(variable: Variable) -> None:
    if "float" not in (dtype := keras.backend.standardize_dtype(variable.dtype)):
        raise ValueError(
            "Only real floating-point variables can be trained. Keep a complex number as two "
            f"real variables. Received: '{label(variable)}' with dtype={dtype}"
        )


def check_shape(gradient: Any, variable: Variable) -> None:
    # Packing flattens, so a gradient of the wrong shape could pass unnoticed.
    # On TensorFlow a shape may be partly unknown; it is then checked when the step runs.
    shape = getattr(gradient, "shape", None)
    if shape is None or shape == variable.shape:
        return
    if not (hasattr(shape, "is_compatible_with") and shape.is_compatible_with(variable.shape)):
        raise ValueError(
            f"The gradient of '{label(variable)}' must have its shape, {tuple(variable.shape)}. "
            f"Received: shape={tuple(shape)}"
        )
