"""The optimizers by their command-line names, and the schedule that a recipe gives them."""

from dataclasses import dataclass, field
from typing import Any

import keras

import keras_lrr
from keras_lrr.experiments.errors import ExperimentError, require_known
from keras_lrr.experiments.recipe import Recipe


@dataclass(frozen=True)
class Method:
    """An optimizer class with the arguments that make it the named method.

    `l2` marks a class that has no L2 decay of its own but whose decay is meant as L2.
    """

    label: str
    optimizer: type
    learning_rate: float
    weight_decay: float = 0.0
    arguments: dict[str, Any] = field(default_factory=dict)
    l2: bool = False


def _adagrad(label: str, rate: float, reschedule: bool, decoupled: bool) -> Method:
    switches = {"reschedule": reschedule, "decoupled": decoupled}
    return Method(label, keras_lrr.AdaGradW, rate, arguments=switches)


# Both papers ran PyTorch, so Keras's classes get PyTorch's defaults. Keras's RMSprop has its
# epsilon inside the root, hence the square.
_ADAM = {"epsilon": 1e-8}
_RMSPROP = {"rho": 0.99, "epsilon": 1e-16}

# The first four rates, and _WUC_PEAK, were chosen on validation data: see docs/cli.md.
METHODS = {
    "adamw": Method("AdamW", keras.optimizers.AdamW, 3e-3, 0.004, _ADAM),
    "adagradw": Method("AdaGradW", keras_lrr.AdaGradW, 3e-3, 0.004),
    "shampoow": Method("ShampooW", keras_lrr.ShampooW, 1e-2, 0.004),
    "wuc-adam": Method("WuC-Adam", keras_lrr.WuCAdam, 1e-4),
    "adagrad": _adagrad("AdaGrad", 1e-2, reschedule=False, decoupled=False),
    "adagrad-dwd": _adagrad("AdaGrad + DWD", 1e-2, reschedule=False, decoupled=True),
    "adagrad-lrr": _adagrad("AdaGrad + LRR", 1e-3, reschedule=True, decoupled=False),
    "shampoo": Method("Shampoo", keras_lrr.Shampoo, 0.1),
    "sgd": Method("SGD", keras.optimizers.SGD, 0.1, l2=True),
    "sgdm": Method("SGDM", keras.optimizers.SGD, 0.1, arguments={"momentum": 0.9}, l2=True),
    "rmsprop": Method("RMSprop", keras.optimizers.RMSprop, 1e-3, arguments=_RMSPROP, l2=True),
    "adam": Method("Adam", keras.optimizers.Adam, 1e-3, arguments=_ADAM, l2=True),
    "nadam": Method("Nadam", keras.optimizers.Nadam, 1e-3, arguments=_ADAM, l2=True),
    "lion": Method("Lion", keras.optimizers.Lion, 3e-4),
    "radam": Method("RAdam", keras_lrr.RAdam, 1e-3),
    "adabelief": Method("AdaBelief", keras_lrr.AdaBelief, 1e-3),
}
_WUC_PEAK = 3e-3


def default_recipe(optimizer: str, **changes: Any) -> Recipe:
    """Return the recipe of `compare` and `train` for one optimizer, with the user's changes."""
    require_known("optimizer", optimizer, METHODS)
    method = METHODS[optimizer]
    schedule = changes.get("schedule", "warmup-cosine" if optimizer == "wuc-adam" else "cosine")
    return Recipe(
        data="digits",
        model="mlp",
        optimizer=optimizer,
        schedule=schedule,
        learning_rate=method.learning_rate,
        max_learning_rate=_WUC_PEAK if schedule == "warmup-cosine" else None,
        weight_decay=method.weight_decay,
        epochs=30,
        batch_size=128,
        step_epochs=9 if schedule == "step" else None,
        warmup_epochs=1.5 if schedule == "cosine" else 0.0,
    ).override(**changes)


def build_schedule(recipe: Recipe, steps_per_epoch: int) -> Any:
    """Return the recipe's rate as a Keras schedule."""
    rate, total = recipe.learning_rate, recipe.epochs * steps_per_epoch
    warmup = min(round(recipe.warmup_epochs * steps_per_epoch), total - 1)
    if recipe.schedule == "warmup-cosine":
        return keras_lrr.WarmupCosine(**_wuc_arguments(recipe, steps_per_epoch))
    if recipe.schedule == "cosine":
        return keras_lrr.CosineAnnealing(rate, total, recipe.final_fraction, warmup)
    if recipe.schedule == "step":
        step_size = max(1, round((recipe.step_epochs or 0) * steps_per_epoch))
        return keras_lrr.StepDecay(rate, step_size, warmup_steps=warmup)
    return keras_lrr.StepDecay(rate, total, factor=1.0, warmup_steps=warmup)


def _wuc_arguments(recipe: Recipe, steps_per_epoch: int) -> dict[str, Any]:
    cycles = {"cycles": recipe.options["cycles"]} if "cycles" in recipe.options else {}
    return cycles | {
        "learning_rate": recipe.learning_rate,
        "max_learning_rate": recipe.max_learning_rate,
        "total_steps": recipe.epochs * steps_per_epoch,
        "warmup_steps": round(recipe.warmup_epochs * steps_per_epoch) or None,
    }


def build_optimizer(recipe: Recipe, steps_per_epoch: int) -> Any:
    """Return the recipe's optimizer with its schedule. `apply_decay` completes its decay."""
    method = METHODS[recipe.optimizer]
    owns_schedule = method.optimizer is keras_lrr.WuCAdam
    if owns_schedule and recipe.schedule != "warmup-cosine":
        raise ExperimentError(
            f"wuc-adam owns its schedule, warmup-cosine. Choose adam for {recipe.schedule}."
        )
    try:
        if owns_schedule:
            arguments = _wuc_arguments(recipe, steps_per_epoch)
        else:
            arguments = {"learning_rate": build_schedule(recipe, steps_per_epoch)}
        if not method.l2:
            arguments["weight_decay"] = recipe.weight_decay
        return method.optimizer(**method.arguments | arguments | recipe.options)
    except (TypeError, ValueError) as error:
        raise ExperimentError(f"{recipe.optimizer}: {error}") from None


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
