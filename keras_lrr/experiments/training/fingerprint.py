"""Telling whether a later call from Python describes the runs that a folder already holds."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np


def of(*things: Any) -> str:
    """Hash arrays, settings and Keras objects. Of anything else, only the name counts."""
    digest = hashlib.sha256()
    for piece in _pieces(things):
        digest.update(piece)
    return digest.hexdigest()[:16]


def _pieces(thing: Any) -> Iterator[Any]:
    if isinstance(thing, np.ndarray) and thing.dtype != object:
        yield f"{thing.dtype}{thing.shape}".encode()
        yield np.ascontiguousarray(thing).reshape(-1).view(np.uint8)
    elif isinstance(thing, Mapping):
        # Keras numbers its automatic names anew for each object.
        yield from _pieces([item for item in sorted(thing.items(), key=_key) if item[0] != "name"])
    elif isinstance(thing, list | tuple | np.ndarray):
        for part in thing:
            yield from _pieces(part)
    elif thing is None or np.isscalar(thing):
        yield f"{thing!s};".encode()
    else:
        yield getattr(thing, "__name__", type(thing).__name__).encode()
        yield from _pieces(_contents(thing))


def _key(item: tuple[Any, Any]) -> str:
    return str(item[0])


def _contents(thing: Any) -> Any:
    if isinstance(thing, keras.Model):
        return [thing.layers, [(w.shape, w.trainable) for w in thing.weights]]
    if hasattr(thing, "indptr"):  # A SciPy sparse matrix.
        return [thing.shape, thing.indptr, thing.indices, thing.data]
    try:
        return thing.get_config()
    # Not every object has a config, and a custom layer may refuse to give one.
    except (AttributeError, NotImplementedError, TypeError):
        return None
