"""AutoShampoo, AdaGradW, ShampooW and WuC-Adam for Keras 3, with their schedules."""

import sys
from pathlib import Path

# Importing the classes registers them with Keras, which `load_model` relies on. Only the command
# puts that off, since it must answer `--help` at once, and without a backend.
_COMMAND = ("keras-lrr", "keras_lrr")
_is_module = sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)] in _COMMAND
if _is_module or Path("".join(sys.argv[:1])).name.removesuffix(".exe") == _COMMAND[0]:
    from keras_lrr import _lazy

    __getattr__ = _lazy.exports(
        __name__,
        {
            "callbacks": ("OptimizerMonitor",),
            "optimizers": (
                *("AdaBelief", "AdaGradW", "AutoShampoo", "RAdam"),
                *("Shampoo", "ShampooW", "WuCAdam"),
            ),
            "schedules": ("CosineAnnealing", "StepDecay", "WarmupCosine"),
        },
    )
else:
    from keras_lrr.callbacks import OptimizerMonitor
    from keras_lrr.optimizers import (
        AdaBelief,
        AdaGradW,
        AutoShampoo,
        RAdam,
        Shampoo,
        ShampooW,
        WuCAdam,
    )
    from keras_lrr.schedules import CosineAnnealing, StepDecay, WarmupCosine

__version__ = "0.7.0"

__all__ = [
    "AdaBelief",
    "AdaGradW",
    "AutoShampoo",
    "CosineAnnealing",
    "OptimizerMonitor",
    "RAdam",
    "Shampoo",
    "ShampooW",
    "StepDecay",
    "WarmupCosine",
    "WuCAdam",
]
