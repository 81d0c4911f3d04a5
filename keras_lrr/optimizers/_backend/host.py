"""NumPy, for the work that a step does only now and then on a CPU.

Compiling that work takes longer than running it many times, and grows with each shape of matrix.
So TensorFlow and JAX hand their memory to NumPy, and the same code runs as it does on torch: as
it stands, and in place.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_lrr.optimizers._backend import base, lapack
from keras_lrr.optimizers._backend.base import Tensor, Variable


class State(base.State):
    def __init__(self, array_of: Callable[[Variable], np.ndarray]) -> None:
        self._array_of = array_of

    def __getitem__(self, variable: Variable) -> np.ndarray:
        value = self._array_of(variable)
        return value.astype("float32") if value.itemsize == 2 else value

    def __setitem__(self, variable: Variable, value: Tensor) -> None:
        self._array_of(variable)[...] = value

    def count(self, counter: Variable, flags: Tensor) -> None:
        self[counter] = self[counter] + flags.sum()


class Backend(base.Backend):
    xp = scalars = np
    reshape = staticmethod(np.reshape)
    sqrt = staticmethod(np.sqrt)
    at_least = staticmethod(np.maximum)
    matmul = staticmethod(lapack.matmul)
    eigh = staticmethod(lapack.eigh)
    eigh_above = staticmethod(lapack.eigh_above)
    add_matmul = staticmethod(lapack.add_matmul)

    def scalar(self, value: Tensor, dtype: str) -> Tensor:
        return np.asarray(value, dtype)

    def constant(self, values: np.ndarray, dtype: str) -> Tensor:
        return np.asarray(values, dtype)

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        return np.stack(tensors) if len(tensors) > 1 else tensors[0][None]

    def pad(self, x: Tensor, extra: Sequence[int]) -> Tensor:
        # `np.pad` is several times slower on small arrays.
        padded = np.zeros(np.add(x.shape, extra), x.dtype)
        padded[tuple(map(slice, x.shape))] = x
        return padded

    def take(self, x: Tensor, indices: np.ndarray) -> Tensor:
        return x[indices]

    def add_to_diagonals(self, x: Tensor, amounts: Tensor) -> Tensor:
        np.einsum("...ii->...i", x)[...] += amounts[..., 0, :]
        return x


backend = Backend()


class _Thread(threading.local):
    #: The backend that this thread uses in place of Keras's.
    backend: base.Backend | None = None


thread = _Thread()


def run(action: Callable[..., None], array_of: Callable[[Variable], Any], inputs: Any) -> None:
    """Call `action(state, *inputs)` with NumPy as the backend."""
    thread.backend = backend
    try:
        # The rules look for NaN and infinity themselves.
        with np.errstate(all="ignore"):
            action(State(array_of), *inputs)
    finally:
        thread.backend = None
