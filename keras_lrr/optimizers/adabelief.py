"""AdaBelief, a baseline that Keras lacks."""

from typing import Any

import keras

from keras_lrr.optimizers._backend import Tensor
from keras_lrr.optimizers._core.moments import MomentOptimizer
from keras_lrr.optimizers._core.step import Rule


@keras.saving.register_keras_serializable(package="keras_lrr")
class AdaBelief(MomentOptimizer):
    """Adam that divides by the gradient's spread about its average.

        m ← β₁·m + (1 − β₁)·g
        s ← β₂·s + (1 − β₂)·(g − m)² + epsilon
        w ← w − α·m̂/(√ŝ + epsilon)

    It equals `optax.adabelief` with `eps` and `eps_root` both set to epsilon.

    Examples:
        >>> AdaBelief(weight_decay=0.01).get_config()["epsilon"]
        1e-16

    Args:
        learning_rate: α: a number, a schedule or a callable.
        beta_1: Decay of m.
        beta_2: Decay of s.
        epsilon: Added to s and to the denominator.
        **kwargs: Keras's base arguments, such as the decoupled `weight_decay`.

    References:
        Zhuang et al., "AdaBelief Optimizer", 2020.
    """

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-16,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, **kwargs)

    def _rule_name(self) -> str:
        return "AdaBelief"

    def _rule(self, *coefficients: Tensor) -> Rule:
        size, floor = coefficients

        def rule(g: Tensor, w: Tensor, m: Tensor, s: Tensor) -> tuple[Tensor, ...]:
            m = self._momentum(m, g)
            s = self._velocity(s, g - m, self.epsilon)
            return self._descend(w, m, s, size, floor), m, s

        return rule
