"""What the Adam family shares: two moving averages and their bias corrections."""

import math
from typing import Any, ClassVar

from keras_lrr import _checks
from keras_lrr.optimizers._backend import Tensor, backend
from keras_lrr.optimizers._core.optimizer import RuleOptimizer
from keras_lrr.optimizers._core.settings import Check
from keras_lrr.optimizers._core.step import Step


def correction(beta: float, t: Tensor) -> Tensor:
    """1 − βᵗ, without the cancellation that costs float32 four digits at β = 0.999."""
    return -backend.scalars.expm1(t * math.log(beta)) if beta else 1.0


class MomentOptimizer(RuleOptimizer):
    _arguments: ClassVar[dict[str, Check]] = {
        "beta_1": _checks.beta,
        "beta_2": _checks.beta,
        "epsilon": _checks.epsilon,
    }

    def __init__(
        self, learning_rate: Any, beta_1: float, beta_2: float, epsilon: float, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon

    def _slots(self) -> dict[str, float]:
        return {"momentum": 0.0, "velocity": 0.0}

    def _momentum(self, m: Tensor, g: Tensor) -> Tensor:
        return backend.blend(m, g, 1 - self.beta_1)

    def _velocity(self, v: Tensor, x: Tensor, offset: float = 0.0) -> Tensor:
        v *= self.beta_2
        if offset:
            # Added last, it makes XLA copy v instead of updating it in place.
            v += offset
        return backend.add_product(v, x, x, 1 - self.beta_2)

    def _descend(self, w: Tensor, m: Tensor, v: Tensor, size: Tensor, floor: Tensor) -> Tensor:
        """w + size·m/(√v + floor)."""
        denominator = backend.sqrt(v)
        denominator += floor
        return backend.add_quotient(w, m, denominator, size)

    def _coefficients(self, step: Step, t: Tensor, rate: Tensor) -> tuple[Tensor, ...]:
        """Return the size and floor for α·m̂/(√v̂ + ε), so that no tensor needs correcting."""
        root = correction(self.beta_2, t) ** 0.5
        return -rate * root / correction(self.beta_1, t), self.epsilon * root
