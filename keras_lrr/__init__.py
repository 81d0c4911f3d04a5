"""AutoShampoo, AdaGradW, ShampooW and WuC-Adam for Keras 3, with their schedules."""

from keras_lrr.callbacks import OptimizerMonitor
from keras_lrr.optimizers import AdaBelief, AdaGradW, AutoShampoo, RAdam, Shampoo, ShampooW, WuCAdam
from keras_lrr.schedules import CosineAnnealing, StepDecay, WarmupCosine

__version__ = "0.3.0"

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
