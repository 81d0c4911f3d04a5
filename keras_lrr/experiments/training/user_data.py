"""The data that `compare` and `tune` are given in Python, as arguments of `fit`."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_lrr import _checks
from keras_lrr.optimizers._backend import hooks

_HELD_OUT = 0.2
_OF_ARRAYS = ("x", "y", "sample_weight", "class_weight", "batch_size", "shuffle")


def for_fit(data: Any, batch_size: int, arguments: dict[str, Any]) -> tuple[dict[str, Any], int]:
    """Return `arguments` with the data among them, and the steps of an epoch."""
    arguments = {name: value for name, value in arguments.items() if value is not None}
    if isinstance(data, tuple | list):
        return _arrays(tuple(data), batch_size, arguments)
    if hasattr(data, "shape") or isinstance(data, str | Mapping) or hasattr(data, "__next__"):
        raise ValueError(
            "`data` must be (x, y), or batches that each run can read from their start. "
            f"Received: {type(data).__name__}"
        )
    if "validation_data" not in arguments:
        raise ValueError("Batches cannot be split: pass `validation_data` too.")
    try:
        steps = arguments["steps_per_epoch"] if "steps_per_epoch" in arguments else len(data)
    except TypeError:
        raise ValueError("The schedules need the run's length: pass `steps_per_epoch`.") from None
    # Keras shuffles only a PyDataset's batches, and warns about the other kinds.
    defaults = {"x": data, "shuffle": isinstance(data, keras.utils.PyDataset)}
    return defaults | arguments, _checks.whole("steps_per_epoch", steps)


def _arrays(data: Any, batch_size: int, arguments: dict[str, Any]) -> tuple[dict[str, Any], int]:
    if "sample_weight" in arguments:
        data += (arguments.pop("sample_weight"),)
    if len(data) not in (2, 3) or "steps_per_epoch" in arguments:
        raise ValueError(
            "Arrays go in as (x, y) or (x, y, sample_weight), without `steps_per_epoch`."
        )
    data = keras.tree.map_structure(as_array, data)
    if len(sizes := {x.shape[0] for x in keras.tree.flatten(data)}) > 1:
        raise ValueError(f"The arrays of `data` differ in length: {sorted(sizes)}")
    if (rows := sizes.pop()) < 2:
        raise ValueError(f"`data` needs two rows or more. Received: {rows}")
    split = _checks.beta("validation_split", arguments.pop("validation_split", 0))
    if "validation_data" not in arguments:
        if split:
            rows = math.floor(rows * (1 - split))
            kept, held = slice(rows), slice(rows, None)
        else:
            # Not the last rows, as in Keras, since the data may be sorted.
            order = np.random.default_rng(0).permutation(rows)
            held, kept = np.split(order, [math.ceil(_HELD_OUT * rows)])  # type: ignore[assignment]
            rows -= math.ceil(_HELD_OUT * rows)
        arguments["validation_data"], data = take(data, held), take(data, kept)
    arguments |= dict(zip(("x", "y", "sample_weight"), data, strict=False))
    return arguments | {"batch_size": batch_size}, math.ceil(rows / batch_size)


def resumed(arguments: dict[str, Any], epochs_done: int) -> dict[str, Any]:
    """Return arguments with which arrays are shuffled as they would be in an unbroken run.

    Keras 3.16 orders them by the number of epochs since `fit` began, whatever `initial_epoch` is.
    On TensorFlow it has one order for all epochs.
    """
    if not (epochs_done and "y" in arguments) or keras.backend.backend() == "tensorflow":
        return arguments
    taken = {name: arguments[name] for name in _OF_ARRAYS if name in arguments}
    adapter = hooks.private("array_adapter")(**{"shuffle": True} | taken)
    for _ in range(epochs_done):
        adapter.on_epoch_end()
    rest = {name: value for name, value in arguments.items() if name not in taken}
    return {"validation_batch_size": taken["batch_size"]} | rest | {"x": adapter}


def as_array(x: Any) -> Any:
    """Return a NumPy array, or a SciPy sparse matrix whose rows can be taken."""
    if hasattr(x, "tocsr"):
        return x.tocsr()
    if x is None or np.isscalar(x):
        raise ValueError(f"`data` must hold arrays: wrap a list in np.array. Received: {x!r}")
    return keras.ops.convert_to_numpy(x) if keras.ops.is_tensor(x) else np.asarray(x)


def take(arrays: Any, rows: Any) -> Any:
    return keras.tree.map_structure(lambda x: x[rows], arrays)


def first_inputs(arguments: dict[str, Any]) -> Any:
    """Return a batch from which a model without an `Input` can make its weights."""
    x = arguments["x"]
    if "y" in arguments:
        return take(x, slice(1))
    batch = x[0] if isinstance(x, keras.utils.PyDataset) else next(iter(x))
    return keras.tree.map_structure(as_array, keras.utils.unpack_x_y_sample_weight(batch)[0])
