"""The optimizers. Each public module holds one rule; the private ones hold what all share."""

from keras_lrr.optimizers.adabelief import AdaBelief
from keras_lrr.optimizers.adagradw import AdaGradW
from keras_lrr.optimizers.auto_shampoo import AutoShampoo
from keras_lrr.optimizers.radam import RAdam
from keras_lrr.optimizers.shampoo import Shampoo, ShampooW
from keras_lrr.optimizers.wuc_adam import WuCAdam

__all__ = ["AdaBelief", "AdaGradW", "AutoShampoo", "RAdam", "Shampoo", "ShampooW", "WuCAdam"]
