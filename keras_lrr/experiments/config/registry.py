"""The optimizers by name, with their defaults. A new optimizer needs one line of `METHODS`."""

import pkgutil
import re
from dataclasses import dataclass, field
from typing import Any

from keras_lrr.experiments.config.recipe import Recipe
from keras_lrr.experiments.errors import require_known


@dataclass(frozen=True)
class Method:
    """An optimizer class with the arguments that make it the named method.

    Attributes:
        path: The class as a user writes it. It is imported on first use.
        rate: The peak rate for a small model.
        large_rate: That for a large one. A method that has it follows the tuning guide.
        l2: Whether the decay is meant as an L2 penalty, which the class does not have.
        own_decay: The default of a class whose decay the guide's rule does not fit.
    """

    label: str
    path: str
    rate: float
    large_rate: float | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    l2: bool = False
    schedule: str = "cosine"
    own_decay: float | None = None

    @property
    def kind(self) -> Any:
        return pkgutil.resolve_name(self.path.replace(".", ":", 1))


def _adagrad(label: str, rate: float, reschedule: bool, decoupled: bool) -> Method:
    switches = {"reschedule": reschedule, "decoupled": decoupled}
    return Method(label, "keras_lrr.AdaGradW", rate, arguments=switches)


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
    "adamw": Method("AdamW", "keras.optimizers.AdamW", 1e-2, 1e-3, _ADAM),
    "auto-shampoo": Method(
        "AutoShampoo", "keras_lrr.AutoShampoo", 1e-3, schedule="constant", own_decay=1.0
    ),
    "adagradw": Method("AdaGradW", "keras_lrr.AdaGradW", 1e-2, 1e-3),
    "shampoow": Method("ShampooW", "keras_lrr.ShampooW", 2e-2, 1e-2),
    "shampoow-fast": Method("ShampooW, fast", "keras_lrr.ShampooW", 2e-2, 1e-2, _FAST),
    "wuc-adam": Method("WuC-Adam", "keras_lrr.WuCAdam", 1e-2, 1e-3, schedule="warmup-cosine"),
    "adagrad": _adagrad("AdaGrad", 1e-2, reschedule=False, decoupled=False),
    "adagrad-dwd": _adagrad("AdaGrad + DWD", 1e-2, reschedule=False, decoupled=True),
    "adagrad-lrr": _adagrad("AdaGrad + LRR", 1e-3, reschedule=True, decoupled=False),
    "shampoo": Method("Shampoo", "keras_lrr.Shampoo", 0.1),
    "sgd": Method("SGD", "keras.optimizers.SGD", 0.1, l2=True),
    "sgdm": Method("SGDM", "keras.optimizers.SGD", 0.1, arguments={"momentum": 0.9}, l2=True),
    "rmsprop": Method("RMSprop", "keras.optimizers.RMSprop", 1e-3, arguments=_RMSPROP, l2=True),
    "adam": Method("Adam", "keras.optimizers.Adam", 1e-3, arguments=_ADAM, l2=True),
    "nadam": Method("Nadam", "keras.optimizers.Nadam", 1e-3, arguments=_ADAM, l2=True),
    "lion": Method("Lion", "keras.optimizers.Lion", 3e-4),
    "radam": Method("RAdam", "keras_lrr.RAdam", 1e-3),
    "adabelief": Method("AdaBelief", "keras_lrr.AdaBelief", 1e-3),
}
COMPARED = ("adamw", "auto-shampoo", "adagradw", "shampoow", "shampoow-fast", "wuc-adam")


def named(text: str) -> str:
    """Return the key of `METHODS` for a name that may be spelled as its class is."""
    keys = {name.replace("-", ""): name for name in METHODS}
    return keys.get(re.sub("[^a-z]", "", text.lower()), text)


def default_recipe(optimizer: str, **changes: Any) -> Recipe:
    """Return the recipe of `compare` and `train` for one optimizer, with the user's changes.

    `guide.complete` completes it once the model and the data are known.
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
