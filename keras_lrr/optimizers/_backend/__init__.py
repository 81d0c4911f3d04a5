"""All per-backend code. `backend` is the active one; the others are never imported."""

import importlib

import keras

from keras_lrr.optimizers._backend.base import Backend, Rows, State, Tensor, Variable

__all__ = ["Rows", "State", "Tensor", "Variable", "backend"]


def _active() -> Backend:
    if (name := keras.backend.backend()) not in ("tensorflow", "jax", "torch"):
        # Keras's other backends cannot train, but they can still open a saved model.
        return Backend()
    return importlib.import_module(f"{__name__}.{name}").backend


backend = _active()
