"""What every kind of source hands over, before it is split and normalised."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from keras_lrr.data.images import Images


class Part(NamedTuple):
    images: Images
    labels: np.ndarray
    """One number or name per image."""


@dataclass(frozen=True)
class Source:
    name: str
    train: Part
    test: Part | None
    digest: str
    """A hash of the images."""
    declared_classes: tuple[str, ...] | None = None
    """The classes that the labels index, if the source lists them."""
    flat: bool = False
    """Whether an example is a row of numbers rather than an image."""
