"""AdaGradW, ShampooW and WuC-Adam for Keras 3, with their schedules."""

from keras_lrr.optimizers import AdaBelief, AdaGradW, RAdam, Shampoo, ShampooW, WuCAdam
from keras_lrr.schedules import CosineAnnealing, StepDecay, WarmupCosine

__version__ = "0.1.0"

__all__ = [
    "AdaBelief",
    "AdaGradW",
    "CosineAnnealing",
    "RAdam",
    "Shampoo",
    "ShampooW",
    "StepDecay",
    "WarmupCosine",
    "WuCAdam",
]
