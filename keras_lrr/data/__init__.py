"""Image classification data: read, checked, split, normalised and augmented in NumPy."""

from keras_lrr.data.dataset import Dataset, load
from keras_lrr.data.errors import DataError
from keras_lrr.data.split import AUGMENTATIONS, Split

__all__ = ["AUGMENTATIONS", "DataError", "Dataset", "Split", "load"]
