"""The optimizers of the study, by name."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

import keras_lrr
from benchmarks.accuracy import soap

_WARMUP_SHARE = 0.02


class LinearDecay(keras.optimizers.schedules.LearningRateSchedule):
    """A linear warm-up over 2% of the run, and then a linear decay to zero."""

    def __init__(self, learning_rate: float, steps: int) -> None:
        self.learning_rate, self.steps = learning_rate, steps

    def __call__(self, step: Any) -> Any:
        step, warmup = ops.cast(step, "float32"), max(1.0, _WARMUP_SHARE * self.steps)
        falling = (self.steps - step) / (self.steps - warmup)
        return self.learning_rate * ops.relu(ops.minimum((step + 1) / warmup, falling))

    def get_config(self) -> dict[str, Any]:
        return {"learning_rate": self.learning_rate, "steps": self.steps}


def tuned_adamw(steps: int, rate: float, decay: float, beta_1: float = 0.9) -> Any:
    return keras.optimizers.AdamW(LinearDecay(rate, steps), decay, beta_1, 0.99, 1e-8)


OURS, ADAMW, TUNED = "AutoShampoo()", "AdamW()", "Tuned AdamW"
PEERS = ("Muon()", "ScheduleFreeAdamW()", "SOAP()")
ALL = (OURS, ADAMW, TUNED, *PEERS)


def maker(label: str, tuned: dict[str, float]) -> Callable[[int], Any]:
    """Return the function for "Tuned AdamW", or for a class with any rate, as in "AdamW(1e-4)"."""
    if label == TUNED:
        return functools.partial(tuned_adamw, **tuned)
    name, _, rate = label.removesuffix(")").partition("(")
    kind = next(getattr(m, name) for m in (keras_lrr, soap, keras.optimizers) if hasattr(m, name))
    return lambda steps: kind(float(rate)) if rate else kind()
