"""All per-backend code. `backend` is the active one; the others are never imported."""

import importlib
import re

import keras

from keras_lrr.optimizers._backend.base import Backend, Rows, State, Tensor, Variable

__all__ = ["Rows", "State", "Tensor", "Variable", "backend"]

#: The oldest release of each backend that is tested. pyproject.toml declares the same.
OLDEST = {"tensorflow": (2, 18), "jax": (0, 5), "torch": (2, 6)}


def check_version(name: str, version: str) -> None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST[name]:
        oldest = ".".join(map(str, OLDEST[name]))
        raise ImportError(
            f"keras_lrr needs {name} {oldest} or later, and {version} is installed. "
            f"Upgrade it: pip install '{name}>={oldest}'"
        )


def _active() -> Backend:
    if (name := keras.backend.backend()) not in OLDEST:
        # Keras's other backends cannot train, but they can still open a saved model.
        return Backend()
    check_version(name, importlib.import_module(name).__version__)
    return importlib.import_module(f"{__name__}.{name}").backend


backend = _active()
