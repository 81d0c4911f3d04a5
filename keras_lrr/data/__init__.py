"""Image classification data: read, checked, split, normalised and augmented in NumPy."""

from typing import TYPE_CHECKING

from keras_lrr import _lazy
from keras_lrr.data.errors import DataError

if TYPE_CHECKING:
    from keras_lrr.data.dataset import Dataset, load
    from keras_lrr.data.preprocessing import preprocess
    from keras_lrr.data.split import Split

__all__ = ["AUGMENTATIONS", "DataError", "Dataset", "Split", "load", "preprocess"]

AUGMENTATIONS = ("none", "pad-crop-flip", "random-resized-crop", "swin")

__getattr__ = _lazy.exports(
    __name__,
    {"dataset": ("Dataset", "load"), "preprocessing": ("preprocess",), "split": ("Split",)},
)
