"""Learning-rate schedules.

`step` is what Keras passes: it counts batches from 0. Every warm-up is the peak rate times
(step + 1) / warmup_steps, so no schedule starts at zero.
"""

import math
from typing import Any

import keras
from keras import ops

from keras_lrr import _checks


class _Default(float):
    """A default that can be told from the same number when a caller passes it."""


#: The WuC-Adam paper's highest rate, which is a hundred times its lowest.
PAPER_PEAK: float = _Default(1e-2)
_PAPER_TROUGH = 1e-4


def _as_float(step: Any) -> Any:
    return ops.cast(step, "float64" if keras.config.floatx() == "float64" else "float32")


def _with_warmup(rate: Any, step: Any, peak: float, warmup_steps: int) -> Any:
    if not warmup_steps:
        return rate
    return ops.where(step < warmup_steps, (step + 1) * (peak / warmup_steps), rate)


def _cosine(half_periods: Any, peak: float, trough: float) -> Any:
    # ½(1 + cos x) = cos²(x/2), which keeps float32's digits near the trough.
    return trough + (peak - trough) * ops.cos(half_periods * (math.pi / 2)) ** 2


def _check_warmup_fits(warmup_steps: int, total_steps: int) -> None:
    if warmup_steps > total_steps:
        raise ValueError(
            "`warmup_steps` cannot be longer than the run, `total_steps`. "
            f"Received: warmup_steps={warmup_steps}, total_steps={total_steps}"
        )


@keras.saving.register_keras_serializable(package="keras_lrr")
class StepDecay(keras.optimizers.schedules.LearningRateSchedule):
    """Multiplies the rate by `factor` every `step_size` steps.

    Examples:
        >>> round(float(StepDecay(0.1, step_size=100)(250)), 6)
        0.001

    Args:
        initial_learning_rate: The rate before the first drop.
        step_size: Steps between drops, counted from the start of the run.
        factor: What each drop multiplies the rate by, from 0 to 1.
        warmup_steps: Length of the linear warm-up.
    """

    def __init__(
        self,
        initial_learning_rate: float,
        step_size: int,
        factor: float = 0.1,
        warmup_steps: int = 0,
    ) -> None:
        self.initial_learning_rate = _checks.non_negative(
            "initial_learning_rate", initial_learning_rate
        )
        self.step_size = _checks.whole("step_size", step_size)
        self.factor = _checks.fraction("factor", factor)
        self.warmup_steps = _checks.whole("warmup_steps", warmup_steps, minimum=0)

    def __call__(self, step: Any) -> Any:
        # Keras's staircase divides in float32, which misplaces drops after step 2²⁴.
        drops, step = ops.cast(step, "int32") // self.step_size, _as_float(step)
        rate = self.initial_learning_rate * self.factor ** _as_float(drops)
        return _with_warmup(rate, step, self.initial_learning_rate, self.warmup_steps)

    def get_config(self) -> dict[str, Any]:
        return {
            "initial_learning_rate": self.initial_learning_rate,
            "step_size": self.step_size,
            "factor": self.factor,
            "warmup_steps": self.warmup_steps,
        }


@keras.saving.register_keras_serializable(package="keras_lrr")
class CosineAnnealing(keras.optimizers.schedules.LearningRateSchedule):
    """Falls along half a cosine to `final_fraction` of the rate, and stays there.

    Examples:
        >>> round(float(CosineAnnealing(0.1, total_steps=100, final_fraction=0)(50)), 6)
        0.05

    Args:
        initial_learning_rate: The peak rate.
        total_steps: Length of the run, warm-up included.
        final_fraction: The last rate as a fraction of the peak.
        warmup_steps: Length of the linear warm-up.
    """

    def __init__(
        self,
        initial_learning_rate: float,
        total_steps: int,
        final_fraction: float = 1e-3,
        warmup_steps: int = 0,
    ) -> None:
        self.initial_learning_rate = _checks.non_negative(
            "initial_learning_rate", initial_learning_rate
        )
        self.total_steps = _checks.whole("total_steps", total_steps)
        self.final_fraction = _checks.fraction("final_fraction", final_fraction)
        self.warmup_steps = _checks.whole("warmup_steps", warmup_steps, minimum=0)
        _check_warmup_fits(self.warmup_steps, self.total_steps)

    def __call__(self, step: Any) -> Any:
        peak, length = self.initial_learning_rate, self.total_steps - self.warmup_steps
        step = _as_float(step)
        # Counted from the end, so that a run that is all warm-up needs no case of its own.
        left = ops.relu(self.total_steps - step) / max(length, 1)
        rate = _cosine(1 - left, peak, peak * self.final_fraction)
        return _with_warmup(rate, step, peak, self.warmup_steps)

    def get_config(self) -> dict[str, Any]:
        return {
            "initial_learning_rate": self.initial_learning_rate,
            "total_steps": self.total_steps,
            "final_fraction": self.final_fraction,
            "warmup_steps": self.warmup_steps,
        }


@keras.saving.register_keras_serializable(package="keras_lrr")
class WarmupCosine(keras.optimizers.schedules.LearningRateSchedule):
    """WuC-Adam's schedule: a warm-up, then cosine waves between two rates.

    Give `total_steps`, and the run ends in a trough and stays there. Or give `warmup_steps`
    with `half_period_steps`, and the waves go on without end, as in the paper.

    Examples:
        >>> round(float(WarmupCosine(total_steps=1000)(999)), 6)
        0.0001

    Args:
        learning_rate: The rate in a trough.
        max_learning_rate: The rate on a crest. It must be given if `learning_rate` is below
            its default.
        total_steps: Length of the run, warm-up included.
        cycles: Number of troughs in `total_steps`.
        warmup_steps: Length of the linear warm-up; by default a twentieth of `total_steps`.
        half_period_steps: Steps from a crest to the next trough.
    """

    def __init__(
        self,
        learning_rate: float = 1e-4,
        max_learning_rate: float = PAPER_PEAK,
        *,
        total_steps: int | None = None,
        cycles: int = 3,
        warmup_steps: int | None = None,
        half_period_steps: float | None = None,
    ) -> None:
        self.learning_rate = _checks.non_negative("learning_rate", learning_rate)
        self.max_learning_rate = _checks.non_negative("max_learning_rate", max_learning_rate)
        if max_learning_rate is PAPER_PEAK and self.learning_rate < 0.999 * _PAPER_TROUGH:
            raise ValueError(
                "`learning_rate` is the schedule's lowest rate, and it would climb from there to "
                f"{PAPER_PEAK}. Pass the highest rate as `max_learning_rate`. "
                f"Received: learning_rate={learning_rate}"
            )
        if self.max_learning_rate < self.learning_rate:
            raise ValueError(
                "`max_learning_rate` cannot be below `learning_rate`. Received: "
                f"learning_rate={learning_rate}, max_learning_rate={max_learning_rate}"
            )
        self.cycles = _checks.whole("cycles", cycles)
        self.total_steps: int | None = None
        self.half_period_steps: float | None = None
        if total_steps is not None and half_period_steps is None:
            self.total_steps = _checks.whole("total_steps", total_steps)
            if warmup_steps is None:
                warmup_steps = max(1, self.total_steps // 20)
        elif total_steps is None and half_period_steps is not None and warmup_steps is not None:
            self.half_period_steps = _checks.positive("half_period_steps", half_period_steps)
        else:
            raise ValueError(
                "The schedule needs the length of the run: pass either `total_steps`, or "
                f"`warmup_steps` with `half_period_steps`. Received: total_steps={total_steps}, "
                f"warmup_steps={warmup_steps}, half_period_steps={half_period_steps}"
            )
        self.warmup_steps = _checks.whole("warmup_steps", warmup_steps, minimum=0)
        if self.total_steps is not None:
            _check_warmup_fits(self.warmup_steps, self.total_steps)

    def __call__(self, step: Any) -> Any:
        step = _as_float(step)
        if self.half_period_steps is not None:
            half_periods = (step + (1 - self.warmup_steps)) / self.half_period_steps
        elif self.total_steps is not None:
            waves, length = 2 * self.cycles - 1, max(self.total_steps - self.warmup_steps, 1)
            half_periods = waves - ops.relu((self.total_steps - 1) - step) * (waves / length)
        rate = _cosine(half_periods, self.max_learning_rate, self.learning_rate)
        return _with_warmup(rate, step, self.max_learning_rate, self.warmup_steps)

    def get_config(self) -> dict[str, Any]:
        return {
            "learning_rate": self.learning_rate,
            "max_learning_rate": self.max_learning_rate,
            "total_steps": self.total_steps,
            "cycles": self.cycles,
            "warmup_steps": self.warmup_steps,
            "half_period_steps": self.half_period_steps,
        }
