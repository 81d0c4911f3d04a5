"""Comparing and tuning optimizers: `compare` and `tune`, and the engine that the command shares."""

from typing import TYPE_CHECKING

from keras_lrr import _lazy

if TYPE_CHECKING:
    from keras_lrr.experiments.interface import compare, tune
    from keras_lrr.experiments.reporting.results import Table

__all__ = ["Table", "compare", "tune"]

__getattr__ = _lazy.exports(
    __name__, {"interface": ("compare", "tune"), "reporting.results": ("Table",)}
)
