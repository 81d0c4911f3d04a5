"""The networks of the two papers, built by name."""

import importlib
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import keras

__all__ = ["NAMES", "build"]


class _Network(NamedTuple):
    #: The module with its `logits` function. The names alone do not need Keras.
    module: str
    arguments: dict[str, Any]
    smallest_side: int | None  # None: any input, image or not


_NETWORKS = {
    "mlp": _Network("mlp", {}, None),
    "resnet18": _Network("resnet", {"depth": 18, "imagenet": False}, 1),
    "resnet50": _Network("resnet", {"depth": 50, "imagenet": False}, 1),
    "vgg11": _Network("vgg", {"depth": 11}, 32),
    "vgg19": _Network("vgg", {"depth": 19}, 32),
    "densenet121": _Network("densenet", {}, 8),
    "resnet18-imagenet": _Network("resnet", {"depth": 18, "imagenet": True}, 1),
    "resnet50-imagenet": _Network("resnet", {"depth": 50, "imagenet": True}, 1),
    "swin-t": _Network("swin", {"width": 96, "depths": (2, 2, 6, 2), "drop_path": 0.2}, 4),
    "swin-b": _Network("swin", {"width": 128, "depths": (2, 2, 18, 2), "drop_path": 0.5}, 4),
}

NAMES = tuple(_NETWORKS)


def build(name: str, input_shape: Sequence[int], classes: int) -> "keras.Model":
    """Return an uncompiled, freshly initialised model that maps inputs to logits.

    Layers follow the global dtype policy, except that the logits are never half precision.

    Args:
        name: One of `NAMES`.
        input_shape: `(height, width, channels)`. `"mlp"` takes any shape.
        classes: The number of logits.

    Raises:
        ValueError: The name is unknown, or the model cannot take such an input.
    """
    import keras

    if name not in _NETWORKS:
        raise ValueError(f"Unknown model {name!r}. Choose from: {', '.join(NAMES)}.")
    if not _is_count(classes):
        raise ValueError(f"classes must be a positive integer. Received: classes={classes!r}")
    shape = _checked_shape(name, input_shape)
    inputs = keras.Input(shape, name="images")
    module, arguments, _ = _NETWORKS[name]
    logits = importlib.import_module(f"{__name__}.{module}").logits
    return keras.Model(inputs, logits(inputs, int(classes), **arguments), name=name)


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Real) and value % 1 == 0 and float(value) >= 1


def _checked_shape(name: str, input_shape: Sequence[int]) -> tuple[int, ...]:
    received = f"Received: input_shape={input_shape!r}"
    if not isinstance(input_shape, Sequence) or not all(map(_is_count, input_shape or [0])):
        raise ValueError(f"input_shape must be a tuple of positive integers. {received}")
    shape = tuple(map(int, input_shape))
    side = _NETWORKS[name].smallest_side
    if side is None:
        return shape
    if len(shape) != 3:
        raise ValueError(
            f"{name} takes images as (height, width, channels); mlp takes any shape. {received}"
        )
    if min(shape[:2]) < side:
        raise ValueError(
            f"{name} needs images of at least {side} × {side}: enlarge them or choose "
            f"resnet18. {received}"
        )
    return shape
