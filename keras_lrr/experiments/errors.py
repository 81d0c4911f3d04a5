"""The error for requests that cannot be carried out."""

import importlib
from collections.abc import Collection
from types import ModuleType


class ExperimentError(ValueError):
    """A mistake that the user can mend. The message is one line and names the way out."""


def require_known(kind: str, name: str, known: Collection[str]) -> None:
    """Raise unless `name` is one of the `known` names of its `kind`."""
    if name not in known:
        raise ExperimentError(f"Unknown {kind} {name!r}. Choose from: {', '.join(known)}.")


def require_extra(module: str, purpose: str) -> ModuleType:
    """Import a module of the `experiments` extra, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{purpose} needs {module.partition('.')[0]}: pip install 'keras-lrr[experiments]'"
        ) from error
