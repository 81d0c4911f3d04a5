"""From a recipe to its optimizer, schedule and weight decay."""

import inspect
from collections.abc import Callable
from typing import Any

import keras

import keras_lrr
from keras_lrr.experiments.config.recipe import Recipe
from keras_lrr.experiments.config.registry import METHODS
from keras_lrr.experiments.errors import ExperimentError
from keras_lrr.optimizers._backend import hooks

#: Makes a new optimizer for a run of this many steps.
Maker = Callable[[int], keras.Optimizer]

_SCHEDULES = {"cosine": "CosineAnnealing", "warmup-cosine": "WarmupCosine"}
# The attributes in which Keras's schedules and ours keep a rate.
_RATES = ("learning_rate", "initial_learning_rate", "max_learning_rate", "warmup_target")


def _schedule(recipe: Recipe, steps_per_epoch: int) -> tuple[type, dict[str, Any]]:
    """Return the schedule's class and its arguments, which include any options meant for it."""
    kind = getattr(keras_lrr, _SCHEDULES.get(recipe.schedule, "StepDecay"))
    total, warmup = recipe.epochs * steps_per_epoch, round(recipe.warmup_epochs * steps_per_epoch)
    arguments: dict[str, Any] = {"initial_learning_rate": recipe.learning_rate}
    arguments["warmup_steps"] = min(warmup, total - 1)
    if recipe.schedule == "warmup-cosine":
        arguments = {name: getattr(recipe, name) for name in ("learning_rate", "max_learning_rate")}
        arguments |= {"total_steps": total, "warmup_steps": warmup or None}
        if "half_period_steps" in recipe.options:
            arguments |= {"total_steps": None, "warmup_steps": warmup or max(1, total // 20)}
    elif recipe.schedule == "cosine":
        arguments |= {"total_steps": total, "final_fraction": recipe.final_fraction}
    elif recipe.schedule == "step":
        arguments["step_size"] = max(1, round((recipe.step_epochs or 0) * steps_per_epoch))
    else:
        arguments |= {"step_size": total, "factor": 1.0}
    names = inspect.signature(kind).parameters
    return kind, arguments | {name: x for name, x in recipe.options.items() if name in names}


def build_schedule(recipe: Recipe, steps_per_epoch: int) -> Any:
    """Return the recipe's rate as a Keras schedule."""
    kind, arguments = _schedule(recipe, steps_per_epoch)
    return kind(**arguments)


def _arguments(recipe: Recipe, steps_per_epoch: int, settable: bool = False) -> dict[str, Any]:
    method, (kind, schedule) = METHODS[recipe.optimizer], _schedule(recipe, steps_per_epoch)
    options = {name: value for name, value in recipe.options.items() if name not in schedule}
    if method.kind is keras_lrr.WuCAdam:
        if recipe.schedule != method.schedule:
            raise ValueError(f"it owns its schedule. Choose adam for {recipe.schedule}.")
        arguments = schedule
    elif settable or (
        recipe.schedule == method.schedule == "constant" and not schedule["warmup_steps"]
    ):
        # A plain number, which callbacks such as ReduceLROnPlateau can change.
        arguments = {"learning_rate": recipe.learning_rate}
    else:
        arguments = {"learning_rate": kind(**schedule)}
    decay = {} if method.l2 else {"weight_decay": recipe.weight_decay}
    return arguments | decay | method.arguments | options


def build_optimizer(recipe: Recipe, steps_per_epoch: int, settable: bool = False) -> Any:
    """Return the recipe's optimizer with its schedule, or with a `settable` rate in its place.

    `apply_decay` completes its decay.
    """
    try:
        return METHODS[recipe.optimizer].kind(**_arguments(recipe, steps_per_epoch, settable))
    except (TypeError, ValueError) as error:
        raise ExperimentError(f"{recipe.optimizer}: {error}") from None


def as_python(recipe: Recipe, steps_per_epoch: int) -> str:
    """Return the expression that makes what `build_optimizer` does."""

    def call(name: str, arguments: dict[str, Any]) -> str:
        return f"{name}({', '.join(f'{key}={spelled(x)}' for key, x in arguments.items())})"

    def spelled(x: Any) -> str:
        return call(f"keras_lrr.{type(x).__name__}", x.get_config()) if callable(x) else repr(x)

    return call(METHODS[recipe.optimizer].path, _arguments(recipe, steps_per_epoch))


def apply_decay(recipe: Recipe, optimizer: Any, model: keras.Model) -> None:
    """Tell an unbuilt optimizer which weights to spare, or give the others an L2 penalty."""
    decayed: list[keras.Variable] = []
    spared: list[keras.Variable] = []
    for weight in model.trainable_weights:
        is_kernel = len(weight.shape) > 1 and "position" not in weight.name
        (decayed if recipe.decay_all or is_kernel else spared).append(weight)
    if spared:
        optimizer.exclude_from_weight_decay(var_list=spared)
    if METHODS[recipe.optimizer].l2 and recipe.weight_decay:
        for weight in decayed:
            weight.regularizer = keras.regularizers.L2(recipe.weight_decay / 2)


def peak_rate(optimizer: keras.Optimizer) -> float:
    """Return the rate of a user's optimizer, or the highest that its schedule names."""
    rate = hooks.rate_of(optimizer)
    if isinstance(rate, keras.Variable) and rate.numpy():
        return float(f"{float(rate.numpy()):.6g}")
    if not (rates := [getattr(rate, name) for name in _RATES if getattr(rate, name, None)]):
        raise ExperimentError(
            f"Cannot tell which rate of {type(optimizer).__name__} to tune. Give it a number "
            "above 0 or one of Keras's or our schedules, and no wrapper."
        )
    return max(rates)


def with_settings(optimizer: Any, rate: float, decay: float | None) -> Any:
    """Give a user's new optimizer this peak rate and this decay."""
    factor, schedule = rate / peak_rate(optimizer), hooks.rate_of(optimizer)
    if isinstance(schedule, keras.Variable):
        optimizer.learning_rate = rate
    for name in _RATES:
        if getattr(schedule, name, None):
            setattr(schedule, name, factor * getattr(schedule, name))
    optimizer.weight_decay = decay or optimizer.weight_decay
    return optimizer
