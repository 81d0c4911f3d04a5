"""WuC-Adam."""

from typing import Any

import keras

from keras_lrr.optimizers._backend import Tensor
from keras_lrr.optimizers._core.moments import MomentOptimizer
from keras_lrr.optimizers._core.step import Rule
from keras_lrr.schedules import PAPER_PEAK, WarmupCosine


@keras.saving.register_keras_serializable(package="keras_lrr")
class WuCAdam(MomentOptimizer):
    """Adam driven by `WarmupCosine`.

        w ← w − α·m̂/(√v̂ + epsilon)

    Both moments are bias-corrected before epsilon is added. Keras's Adam adds it first, which
    differs when gradients are small. Pass `total_steps`, or `warmup_steps` with
    `half_period_steps`. It owns its schedule, `optimizer.schedule`, so its rate cannot be set.

    Examples:
        >>> optimizer = WuCAdam(total_steps=2000)
        >>> round(float(optimizer.learning_rate), 6)
        0.0001

    Args:
        learning_rate: The rate in a trough of the schedule.
        max_learning_rate: The rate on a crest. It must be given if `learning_rate` is below
            its default.
        total_steps: Length of the run, warm-up included.
        cycles: Number of troughs in `total_steps`.
        warmup_steps: Length of the linear warm-up; by default a twentieth of `total_steps`.
        half_period_steps: Steps from a crest to the next trough.
        beta_1: Decay of the gradient's average, m.
        beta_2: Decay of its square's average, v.
        epsilon: Added to the denominator.
        **kwargs: Keras's base arguments, such as `weight_decay` and `clipnorm`.

    References:
        Mathematical Biosciences and Engineering, 2024, doi 10.3934/mbe.2024054.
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
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        **kwargs: Any,
    ) -> None:
        schedule = WarmupCosine(
            learning_rate,
            max_learning_rate,
            total_steps=total_steps,
            cycles=cycles,
            warmup_steps=warmup_steps,
            half_period_steps=half_period_steps,
        )
        super().__init__(schedule, beta_1, beta_2, epsilon, **kwargs)
        self.schedule = schedule

    @property
    def learning_rate(self) -> Tensor:
        return super().learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        raise TypeError(
            "WuCAdam owns its schedule, so its learning rate cannot be set. Remove the callback "
            "that sets it, or make a new WuCAdam with another `learning_rate` and "
            f"`max_learning_rate`. Received: learning_rate={value}"
        )

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self.schedule.get_config()

    def _rule_name(self) -> str:
        return "WuCAdam"

    def _rule(self, *coefficients: Tensor) -> Rule:
        size, floor = coefficients

        def rule(g: Tensor, w: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, ...]:
            m, v = self._momentum(m, g), self._velocity(v, g)
            return self._descend(w, m, v, size, floor), m, v

        return rule
