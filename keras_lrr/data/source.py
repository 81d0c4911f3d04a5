"""What every kind of source hands over, before it is split and normalised."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from keras_lrr.data.images import Images


class Part(NamedTuple):
    images: Images
    labels: np.ndarray
    """One number or name per image."""


class Storage(NamedTuple):
    """How the user's values differ from ours, which are `scale` times theirs plus `offset`."""

    scale: float = 1.0
    offset: float = 0.0
    channels_first: bool = False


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
    storage: Storage = field(default_factory=Storage)
    notes: tuple[str, ...] = ()
    """What the user should know about how the source was read."""
