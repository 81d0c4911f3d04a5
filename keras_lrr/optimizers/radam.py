"""RAdam, a baseline that Keras lacks."""

import math
from typing import Any

import keras

from keras_lrr.optimizers._backend import Tensor, backend
from keras_lrr.optimizers._core.moments import MomentOptimizer, correction
from keras_lrr.optimizers._core.step import Rule, Step


def _window(beta: float, t: Tensor) -> tuple[Tensor, float]:
    """ρₜ = ρ∞ − 2t·βᵗ/(1 − βᵗ), the length of the average that v stands for, and ρ∞."""
    xp, longest = backend.scalars, 2 / (1 - beta) - 1
    rate = -math.log(max(beta, 1e-30))
    x = t * rate
    direct = longest - 2 * t * xp.exp(-x) / correction(beta, t)
    # Early on that is a difference of near-equal terms, which float32 gets wrong: use its series.
    early = xp.minimum(x, 0.5)
    series = longest - 2 / rate + t * (1 - early / 6 + early**3 / 360 - early**5 / 15120)
    return xp.where(x < 0.5, series, direct), longest


@keras.saving.register_keras_serializable(package="keras_lrr")
class RAdam(MomentOptimizer):
    """Adam that damps its steps while v is still a poor estimate.

        w ← w − α·m̂                                   while ρₜ ≤ 5
        w ← w − α·rₜ·m̂·√(1 − β₂ᵗ)/(√v + epsilon)      afterwards

    It equals `torch.optim.RAdam`.

    Examples:
        >>> RAdam(weight_decay=0.01).get_config()["epsilon"]
        1e-08

    Args:
        learning_rate: α: a number, a schedule or a callable.
        beta_1: Decay of the gradient's average, m.
        beta_2: Decay of its square's average, v.
        epsilon: Added to the denominator.
        **kwargs: Keras's base arguments, such as the decoupled `weight_decay`.

    References:
        Liu et al., "On the Variance of the Adaptive Learning Rate and Beyond", 2020.
    """

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, **kwargs)

    def _rule_name(self) -> str:
        return "RAdam"

    def _coefficients(self, step: Step, t: Tensor, rate: Tensor) -> tuple[Tensor, ...]:
        xp = backend.scalars
        window, longest = _window(self.beta_2, t)
        # 1 once the steps are adaptive. Until then the denominator is made 1.
        on = xp.where(window > 5, xp.ones_like(t), xp.zeros_like(t))
        window, longest = xp.maximum(window, 5), max(longest, 5)
        variance = (window - 4) * (window - 2) / window * (longest / (longest - 4) / (longest - 2))
        damping = (variance * correction(self.beta_2, t)) ** 0.5
        size = -rate / correction(self.beta_1, t) * (on * damping + (1 - on))
        return size, on * self.epsilon + (1 - on), on

    def _rule(self, *coefficients: Tensor) -> Rule:
        size, floor, on = coefficients

        def rule(g: Tensor, w: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, ...]:
            m, v = self._momentum(m, g), self._velocity(v, g)
            return self._descend(w, m, v * on, size, floor), m, v

        return rule
