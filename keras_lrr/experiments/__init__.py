"""Comparing optimizers: from Python with `compare`, and all that is behind the command."""

from keras_lrr.experiments.comparison import Table, compare

__all__ = ["Table", "compare"]
