"""A recipe: every setting that decides the result of one run."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from keras_lrr import data
from keras_lrr.experiments.errors import ExperimentError, require_known

SCHEDULES = ("constant", "step", "cosine", "warmup-cosine")
#: The `optimizer` of a recipe whose optimizer comes from a function of the user's.
CUSTOM = "custom"
MOST_EPOCHS = 10**6
PRECISIONS = ("float32", "mixed_bfloat16", "mixed_float16")

_LEAST = {
    "learning_rate": 0,
    "max_learning_rate": 0,
    "weight_decay": 0,
    "epochs": 1,
    "batch_size": 1,
    "warmup_epochs": 0,
    "validation": 0,
    "seed": 0,
}


def is_model_file(model: str) -> bool:
    return model.endswith(".keras")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings of one run.

    Attributes:
        data: A source for `keras_lrr.data.load`, or from Python the kind of data.
        model: One of `keras_lrr.models.NAMES`, a `.keras` file, or from Python a description.
        learning_rate: `None`, as for the peak and the decay, leaves it to the tuning guide.
        validation: Training images to hold out, as a count or a fraction.
        precision: A Keras dtype policy. `None` lets the hardware decide.
        max_learning_rate: The peak of the `warmup-cosine` schedule.
        step_epochs: How often the `step` schedule divides the rate by 10.
        final_fraction: Where the `cosine` schedule ends, as a fraction of the rate.
        decay_all: Whether norms, biases and position tables decay too.
        options: Further arguments of the optimizer's class or of its schedule.
    """

    data: str
    model: str
    optimizer: str
    schedule: str
    learning_rate: float | None
    max_learning_rate: float | None = None
    weight_decay: float | None = 0.0
    epochs: int
    batch_size: int
    step_epochs: float | None = None
    warmup_epochs: float = 0.0
    final_fraction: float = 1e-3
    decay_all: bool = True
    options: dict[str, Any] = field(default_factory=dict)
    augmentation: str = "none"
    validation: float = 0
    image_size: int | None = None
    precision: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        require_known("schedule", self.schedule, SCHEDULES)
        require_known("augmentation", self.augmentation, data.AUGMENTATIONS)
        if self.precision is not None:
            require_known("precision", self.precision, PRECISIONS)
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if value is not None and not least <= value < math.inf:
                raise ExperimentError(f"{name} must be {least} or more. Received: {value}")
        if self.epochs > MOST_EPOCHS:
            raise ExperimentError(
                f"epochs must be at most {MOST_EPOCHS:,}. Received: {self.epochs}"
            )
        if self.seed >= 2**31:
            raise ExperimentError(f"seed must be below 2**31. Received: {self.seed}")
        if self.schedule == "step" and not 0 < (self.step_epochs or 0) < math.inf:
            raise ExperimentError(f"step_epochs must be above 0. Received: {self.step_epochs}")
        for name, schedule in (("step_epochs", "step"), ("max_learning_rate", "warmup-cosine")):
            if getattr(self, name) is not None and self.schedule != schedule:
                raise ExperimentError(f"{name} is only for the {schedule} schedule.")
        for name in self.options.keys() & _LEAST.keys():
            raise ExperimentError(f"Set {name} with --{name.replace('_', '-')}, not --option.")
        if self.warmup_epochs >= self.epochs:
            raise ExperimentError(
                f"warmup_epochs must be below epochs ({self.epochs}). "
                f"Received: {self.warmup_epochs}"
            )

    @property
    def peak_field(self) -> str:
        """The name of the setting that holds the schedule's highest rate."""
        return "max_learning_rate" if self.schedule == "warmup-cosine" else "learning_rate"

    @property
    def peak_rate(self) -> float:
        return getattr(self, self.peak_field)

    def override(self, **changes: Any) -> "Recipe":
        """Return a changed copy. New `epochs` stretch the schedule, and `options` are merged."""
        if changes.get("epochs", 0) > MOST_EPOCHS:
            return dataclasses.replace(self, **changes)  # Raises, before a float can overflow.
        stretch = changes.get("epochs", self.epochs) / self.epochs
        stretched: dict[str, Any] = {
            name: round(value * stretch, 9)
            for name in ("step_epochs", "warmup_epochs")
            if (value := getattr(self, name))
        }
        options = self.options | changes.get("options", {})
        return dataclasses.replace(self, **stretched | changes | {"options": options})


FIELDS = tuple(entry.name for entry in dataclasses.fields(Recipe))
