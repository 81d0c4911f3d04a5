"""Describing how a model's inputs were prepared, and preparing new ones in the same way."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_lrr.data import encoded, images
from keras_lrr.data.dataset import Dataset
from keras_lrr.data.errors import DataError

_LUMINANCE = np.array([[0.299], [0.587], [0.114]])


def describe(dataset: Dataset) -> dict[str, Any]:
    """Return the `preprocessing` of a run's record. docs/results-folder.md explains each key."""
    split, (scale, offset, channels_first) = dataset.train, dataset.storage
    return {
        "stored_channels_first": channels_first,
        "pixel_scale": scale,
        "pixel_offset": offset,
        "pixel_type": split.images.dtype.name,
        "image_shape": list(split.images.shape),
        "centre_crop": images.crop_fraction(split.images.shape) if split.images.resized else None,
        "mean": ((split.normalisation.mean - offset) / scale).tolist(),
        "std": (split.normalisation.std / scale).tolist(),
        "channels_first": split.channels_first,
        "input_shape": list(dataset.input_shape),
        "dtype": "int32" if split.integers else "float32",
    }


def preprocess(
    examples: np.ndarray | str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    preprocessing: Mapping[str, Any],
) -> np.ndarray:
    """Prepare new examples for a model that `keras-lrr train` saved.

    Args:
        examples: An image file, a list of them, or an array of examples in the form of `x_train`.
        preprocessing: The entry of that name in the run's `run.json`.

    Returns:
        A batch for `model.predict`.
    """
    shape, scale = tuple(preprocessing["image_shape"]), preprocessing["pixel_scale"]
    offset, resized = preprocessing["pixel_offset"], preprocessing["centre_crop"] is not None
    if not isinstance(examples, np.ndarray):
        paths = [examples] if isinstance(examples, str | os.PathLike) else examples
        pixels = [_read(Path(path), shape) for path in paths]
    else:
        x = examples.transpose(0, 2, 3, 1) if preprocessing["stored_channels_first"] else examples
        if x.ndim == 2 and x.shape[1] == np.prod(shape):
            x = x.reshape(len(x), *shape)
        x = x[..., None] if x.ndim == 3 and shape[2] == 1 else x
        if x.ndim != 4 or x.shape[3] != shape[2]:
            raise DataError(
                f"Give a batch of examples in the form of x_train. Received: shape {examples.shape}"
            )
        pixels = list(x.astype(np.float64) * scale + offset)

    def sized(image: np.ndarray) -> np.ndarray:
        if image.shape == shape and not resized:
            return image
        if preprocessing["pixel_type"] == "uint8":
            return images.centre(np.rint(image).clip(0, 255).astype(np.uint8), shape)
        return images.centre(image.astype(np.float32), shape)

    stored = (np.stack(list(map(sized, pixels))).astype(np.float64) - offset) / scale
    x = (stored - preprocessing["mean"]) / preprocessing["std"]
    x = x.transpose(0, 3, 1, 2) if preprocessing["channels_first"] else x
    x = np.rint(x) if preprocessing["dtype"] == "int32" else x
    return x.reshape(len(x), *preprocessing["input_shape"]).astype(preprocessing["dtype"])


def _read(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    if (channels := shape[2]) not in (1, 3):
        raise DataError(f"The model takes {channels} channels, so give it an array and not a file.")
    pixels = encoded.read(encoded.Stored(str(path)), encoded.detail_for(shape[0]))
    if pixels.shape[2] == channels:
        return pixels
    return pixels.repeat(3, axis=2) if channels == 3 else pixels @ _LUMINANCE
