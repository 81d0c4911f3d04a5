"""AdaGradW."""

from typing import Any, ClassVar

import keras

from keras_lrr import _checks
from keras_lrr.optimizers._backend import Tensor, backend
from keras_lrr.optimizers._core.optimizer import RuleOptimizer
from keras_lrr.optimizers._core.settings import Check
from keras_lrr.optimizers._core.step import Rule, Step


class Rescheduled(RuleOptimizer):
    """The AdaGrad rule and its two switches, which ShampooW shares."""

    _skips_zeros = True
    _arguments: ClassVar[dict[str, Check]] = {"reschedule": _checks.flag, "decoupled": _checks.flag}

    def __init__(self, reschedule: bool, decoupled: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.reschedule, self.decoupled = reschedule, decoupled

    def _gain(self, t: Tensor) -> Tensor:
        return backend.scalars.sqrt(t) if self.reschedule else 1.0

    def _rule(self, *coefficients: Tensor) -> Rule:
        size, start = coefficients

        def rule(g: Tensor, w: Tensor, h: Tensor) -> tuple[Tensor, ...]:
            # h is below its starting value only if it has been reset to zero.
            h = backend.raise_to(h, start)
            if backend.ran_adagrad_kernel(g, w, h, size):
                return w, h
            h = backend.add_product(h, g, g)
            return backend.add_product(w, g, backend.rsqrt(h), size), h

        return rule


@keras.saving.register_keras_serializable(package="keras_lrr")
class AdaGradW(Rescheduled):
    """AdaGrad with its built-in 1/√t decay undone, and with decoupled weight decay.

        h ← h + g²
        w ← w − α·(√t · g/√h + λ·w)

    It keeps one word of state a weight, half of AdamW's. Give it a schedule, as you would AdamW.

    Examples:
        >>> w = keras.Variable([1.0, 1.0])
        >>> AdaGradW(0.5, weight_decay=0).apply([keras.ops.array([4.0, -4.0])], [w])
        >>> [round(float(x), 4) for x in w.numpy()]
        [0.5, 1.5]

    Args:
        learning_rate: α: a number, a schedule or a callable.
        weight_decay: λ: a number, a variable, a schedule or None.
        epsilon: The starting value of h. The denominator has no epsilon.
        reschedule: False drops √t.
        decoupled: False adds λ·w to the gradient instead, after any clipping.
        **kwargs: Keras's base arguments, such as `clipnorm` and `use_ema`.

    References:
        "Learning Rate Re-scheduling for AdaGrad", ICLR 2024 submission.
    """

    _arguments: ClassVar[dict[str, Check]] = {"epsilon": _checks.epsilon, **Rescheduled._arguments}
    _fixed_by_build = (*Rescheduled._fixed_by_build, "epsilon")

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        weight_decay: Any = 0.004,
        epsilon: float = 1e-10,
        reschedule: bool = True,
        decoupled: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            reschedule, decoupled, learning_rate=learning_rate, weight_decay=weight_decay, **kwargs
        )
        self.epsilon = epsilon

    def _slots(self) -> dict[str, float]:
        return {"squares": self.epsilon}

    def _rule_name(self) -> str:
        return "AdaGradW"

    def _coefficients(self, step: Step, t: Tensor, rate: Tensor) -> tuple[Tensor, ...]:
        return -rate * self._gain(t), backend.needed_at_first(self.epsilon, t)
