"""All per-backend code. `native` is the backend that Keras uses; the others are never imported.

The rules use `backend` and its `xp`. They stand for `native`, or for NumPy in `State.on_host`.
"""

import importlib
from typing import Any, cast

import keras

from keras_lrr.optimizers._backend import host
from keras_lrr.optimizers._backend.base import Backend, Rows, State, Tensor, Variable

__all__ = ["Rows", "State", "Tensor", "Variable", "backend", "xp"]


def _native() -> Backend:
    if (name := keras.backend.backend()) not in ("tensorflow", "jax", "torch"):
        # Keras's other backends cannot train, but they can still open a saved model.
        return Backend()
    return importlib.import_module(f"{__name__}.{name}").backend


class _CurrentBackend:
    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        return getattr(host.thread.backend or native, name)


class _CurrentFunctions:
    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        return getattr((host.thread.backend or native).xp, name)


native = _native()
backend = cast(Backend, _CurrentBackend())
xp: Any = _CurrentFunctions()
