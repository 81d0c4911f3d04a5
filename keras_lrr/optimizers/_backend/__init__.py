"""All per-backend code. `backend` is the active one; the others are never imported."""

import importlib

import keras

from keras_lrr.optimizers._backend.base import Backend, Memory, Rows, Tensor, Variable

__all__ = ["Memory", "Rows", "Tensor", "Variable", "backend"]

# Keras's other backends cannot train, but they can still open a saved model.
backend: Backend = (
    importlib.import_module(f"{__name__}.{keras.backend.backend()}").backend
    if keras.backend.backend() in ("tensorflow", "jax", "torch")
    else Backend()
)
