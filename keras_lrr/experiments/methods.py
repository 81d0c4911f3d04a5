"""The optimizers by their command-line names, and the settings that a recipe gives them."""

from dataclasses import dataclass, field
from typing import Any

import keras

import keras_lrr
from keras_lrr.experiments.errors import ExperimentError, require_known
from keras_lrr.experiments.recipe import Recipe


@dataclass(frozen=True)
class Method:
    """An optimizer class with the arguments that make it the named method.

    `rate` is the peak for a small model. One with a `large_rate` follows the tuning guide.
    `l2` marks a class that has no L2 decay of its own but whose decay is meant as L2.
    `own_decay` is the default of a class whose decay the guide's rule does not fit.
    """

    label: str
    optimizer: type
    rate: float
    large_rate: float | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    l2: bool = False
    schedule: str = "cosine"
    own_decay: float | None = None


def _adagrad(label: str, rate: float, reschedule: bool, decoupled: bool) -> Method:
    switches = {"reschedule": reschedule, "decoupled": decoupled}
    return Method(label, keras_lrr.AdaGradW, rate, arguments=switches)


# Both papers ran PyTorch, so Keras's classes get PyTorch's defaults. Keras's RMSprop has its
# epsilon inside the root, hence the square.
_ADAM = {"epsilon": 1e-8}
_RMSPROP = {"rho": 0.99, "epsilon": 1e-16}

_FAST = {
    "momentum": 0.9,
    "statistics_decay": 0.95,
    "squared": True,
    "statistics_interval": 2,
    "root_interval": 20,
    "block_size": 128,
}

METHODS = {
    "adamw": Method("AdamW", keras.optimizers.AdamW, 1e-2, 1e-3, _ADAM),
    "auto-shampoo": Method(
        "AutoShampoo", keras_lrr.AutoShampoo, 1e-3, schedule="constant", own_decay=1.0
    ),
    "adagradw": Method("AdaGradW", keras_lrr.AdaGradW, 1e-2, 1e-3),
    "shampoow": Method("ShampooW", keras_lrr.ShampooW, 2e-2, 1e-2),
    "shampoow-fast": Method("ShampooW, fast", keras_lrr.ShampooW, 2e-2, 1e-2, _FAST),
    "wuc-adam": Method("WuC-Adam", keras_lrr.WuCAdam, 1e-2, 1e-3, schedule="warmup-cosine"),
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
COMPARED = ("adamw", "auto-shampoo", "adagradw", "shampoow", "shampoow-fast", "wuc-adam")


def default_recipe(optimizer: str, **changes: Any) -> Recipe:
    """Return the recipe of `compare` and `train` for one optimizer, with the user's changes.

    `guide.settle` completes it once the model and the data are known.
    """
    require_known("optimizer", optimizer, METHODS)
    schedule = changes.get("schedule", METHODS[optimizer].schedule)
    return Recipe(
        data="digits",
        model="mlp",
        optimizer=optimizer,
        schedule=schedule,
        learning_rate=None,
        weight_decay=None,
        epochs=30,
        batch_size=128,
        step_epochs=9 if schedule == "step" else None,
        warmup_epochs=1.5 if schedule == "cosine" else 0.0,
    ).override(**changes)


def build_schedule(recipe: Recipe, steps_per_epoch: int) -> Any:
    """Return the recipe's rate as a Keras schedule."""
    rate, total = recipe.peak_rate, recipe.epochs * steps_per_epoch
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


def _arguments(recipe: Recipe, steps_per_epoch: int) -> dict[str, Any]:
    method = METHODS[recipe.optimizer]
    arguments: dict[str, Any]
    if recipe.schedule == method.schedule == "constant" and not recipe.warmup_epochs:
        arguments = {"learning_rate": recipe.learning_rate}
    elif method.optimizer is not keras_lrr.WuCAdam:
        arguments = {"learning_rate": build_schedule(recipe, steps_per_epoch)}
    elif recipe.schedule == "warmup-cosine":
        arguments = _wuc_arguments(recipe, steps_per_epoch)
    else:
        raise ValueError(f"it owns its schedule, warmup-cosine. Choose adam for {recipe.schedule}.")
    if not method.l2:
        arguments["weight_decay"] = recipe.weight_decay
    return arguments | method.arguments | recipe.options


def build_optimizer(recipe: Recipe, steps_per_epoch: int) -> Any:
    """Return the recipe's optimizer with its schedule. `apply_decay` completes its decay."""
    try:
        return METHODS[recipe.optimizer].optimizer(**_arguments(recipe, steps_per_epoch))
    except (TypeError, ValueError) as error:
        raise ExperimentError(f"{recipe.optimizer}: {error}") from None


def as_python(recipe: Recipe, steps_per_epoch: int) -> str:
    """Return the expression that makes what `build_optimizer` does."""

    def call(kind: type, arguments: dict[str, Any]) -> str:
        module = "keras_lrr" if kind.__module__.startswith("keras_lrr") else "keras.optimizers"
        listed = ", ".join(f"{name}={spelled(value)}" for name, value in arguments.items())
        return f"{module}.{kind.__name__}({listed})"

    def spelled(value: Any) -> str:
        return call(type(value), value.get_config()) if callable(value) else repr(value)

    return call(METHODS[recipe.optimizer].optimizer, _arguments(recipe, steps_per_epoch))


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
