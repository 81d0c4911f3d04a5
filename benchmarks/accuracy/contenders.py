"""The optimizers of the study, by name."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

import keras_lrr
from benchmarks.accuracy import soap
from benchmarks.accuracy.search import Point

_WARMUP_SHARE = 0.02


class LinearDecay(keras.optimizers.schedules.LearningRateSchedule):
    """A linear warm-up over 2% of the run, and then a linear decay to zero."""

    def __init__(self, peak: float, steps: int) -> None:
        self.peak, self.steps, self.warmup = peak, steps, max(1.0, _WARMUP_SHARE * steps)

    def __call__(self, step: Any) -> Any:
        step = ops.cast(step, "float32")
        falling = (self.steps - step) / (self.steps - self.warmup)
        return self.peak * ops.relu(ops.minimum((step + 1) / self.warmup, falling))


def tuned_adamw(point: Point, steps: int) -> Any:
    """`point` holds the peak `rate`, the `shrinkage` (rate × decay × steps) and any `beta_1`."""
    decay = point["shrinkage"] / (point["rate"] * steps)
    rate = LinearDecay(point["rate"], steps)
    return keras.optimizers.AdamW(rate, decay, point.get("beta_1", 0.9), 0.99, 1e-8)


class Contender(NamedTuple):
    label: str
    #: Takes the settings that the search found for AdamW, and the length of the run.
    make: Callable[[Point, int], Any]


def _untuned(label: str, module: Any, name: str, **arguments: float) -> Contender:
    return Contender(label, lambda point, steps: getattr(module, name)(**arguments))


CONTENDERS = {
    "adamw": _untuned("AdamW()", keras.optimizers, "AdamW"),
    "tuned": Contender("Tuned AdamW", tuned_adamw),
    "muon": _untuned("Muon()", keras.optimizers, "Muon"),
    "schedule-free": _untuned("ScheduleFreeAdamW()", keras.optimizers, "ScheduleFreeAdamW"),
    "soap": _untuned("SOAP()", soap, "SOAP"),
    "auto-shampoo": _untuned("AutoShampoo()", keras_lrr, "AutoShampoo"),
}
OURS, PEERS = "auto-shampoo", ("muon", "schedule-free", "soap")


def named(name: str) -> Contender:
    """A contender, which may be given another learning rate, as in "adamw@1e-4"."""
    kind, _, rate = name.partition("@")
    if not rate:
        return CONTENDERS[name]
    class_name = CONTENDERS[kind].label.removesuffix("()")
    module = keras_lrr if kind == OURS else keras.optimizers
    return _untuned(f"{class_name}({rate})", module, class_name, learning_rate=float(rate))
