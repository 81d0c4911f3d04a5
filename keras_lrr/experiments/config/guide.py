"""The rules of docs/tuning.md, which choose the settings that a user leaves open."""

import math
from typing import Any

import numpy as np

from keras_lrr.experiments.config.recipe import CUSTOM, FIELDS, Recipe
from keras_lrr.experiments.config.registry import METHODS, Method
from keras_lrr.experiments.errors import ExperimentError

# The weights of a small and of a large model.
_SIZES = (5e5, 1e7)
# Rate × decay, and the most that it may come to when multiplied by the run's steps.
_DECAY_A_STEP, _DECAY_A_RUN = 1e-3, 40
_CPU_BLOCK_SIZE = 128
_TROUGH = 1e-4


def complete(recipe: Recipe, steps_per_epoch: int, weights: int, accelerated: bool) -> Recipe:
    """Return the recipe with a rate, a decay and a block size wherever it has none."""
    if recipe.optimizer == CUSTOM:
        return recipe
    method = METHODS[recipe.optimizer]
    if recipe.peak_rate is None and recipe.learning_rate and recipe.learning_rate < _TROUGH:
        raise ExperimentError(
            "--learning-rate is the lowest rate of warmup-cosine. Give its highest too, as "
            f"--max-learning-rate. Received: {recipe.learning_rate}"
        )
    if recipe.schedule == "warmup-cosine" and recipe.learning_rate is None:
        recipe = recipe.override(learning_rate=_TROUGH)
    if getattr(recipe, recipe.peak_field) is None:
        recipe = recipe.override(**{recipe.peak_field: _rate(method, weights)})
    if (decay := recipe.weight_decay) is None:
        decays = method.own_decay or (method.large_rate and has_tunable_decay(recipe))
        steps = recipe.epochs * steps_per_epoch
        decay = decay_for(method, recipe.peak_rate, steps) if decays else 0.0
    options = _for_hardware(method, accelerated) | recipe.options
    return recipe.override(weight_decay=decay, options=options)


def chosen(given: Recipe, completed: Recipe) -> list[str]:
    """Return the names of the settings and options that `complete` filled in."""
    names = [
        name for name in FIELDS if getattr(given, name) is None is not getattr(completed, name)
    ]
    return names + [name for name in completed.options if name not in given.options]


def rounded(value: float, digits: int = 2) -> float:
    return float(f"{value:.{digits}g}")


def _rate(method: Method, weights: int) -> float:
    rates = np.log([method.rate, method.large_rate or method.rate])
    return rounded(math.exp(np.interp(math.log(weights or 1), np.log(_SIZES), rates)))


def decay_for(method: Method, rate: float, steps: int, multiple: float = 1.0) -> float:
    """Return the weight decay for a peak `rate`, or a `multiple` of it, to two digits."""
    if method.own_decay:
        return rounded(multiple * method.own_decay)
    product = multiple * min(_DECAY_A_STEP, _DECAY_A_RUN / steps)
    return rounded(product / rate) if rate else 0.0


def _for_hardware(method: Method, accelerated: bool) -> dict[str, Any]:
    """Return the arguments that depend on the kind of device."""
    small_blocks = method.path == "keras_lrr.ShampooW" and not accelerated
    return {"block_size": _CPU_BLOCK_SIZE} if small_blocks else {}


def has_tunable_decay(recipe: Recipe) -> bool:
    """Return whether the rules can set the decay: they cannot for a plain L2 penalty."""
    if recipe.optimizer == CUSTOM:
        return bool(recipe.weight_decay)
    method = METHODS[recipe.optimizer]
    usually = not (method.l2 or method.path == "keras_lrr.Shampoo")
    return (method.arguments | recipe.options).get("decoupled", usually)
