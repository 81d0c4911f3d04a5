"""One real update: its gradients and scalars, and weight decay."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_lrr.optimizers._backend import Memory, Tensor, Variable, backend

#: Maps (gradient, weight, *state) to (weight, *state), element by element.
Rule = Callable[..., tuple[Tensor, ...]]


@dataclasses.dataclass
class Step:
    memory: Memory
    weights: list[Variable]
    #: By position in `weights`. A variable without a gradient is left alone.
    gradients: dict[int, Any]
    #: Real updates, counted from 1. An integer, since float32 stops counting at 2²⁴.
    t: Tensor
    rate: Tensor
    decay: Tensor
    #: The positions that decay.
    decaying: frozenset[int]
    decoupled: bool

    def scalars(self, dtype: str) -> tuple[Tensor, Tensor]:
        """The update's number and its rate, as floats."""
        return backend.scalar(self.t, dtype), backend.scalar(self.rate, dtype)

    def strength(self, positions: Sequence[int], dtype: str) -> Tensor | None:
        """λ for these variables joined in one vector, or None if none of them decays."""
        decays = [i in self.decaying for i in positions]
        if not any(decays):
            return None
        strength = backend.scalar(self.decay, dtype)
        if all(decays):
            return strength
        sizes = [math.prod(self.weights[i].shape) for i in positions]
        return strength * ops.convert_to_tensor(np.repeat(np.array(decays, dtype), sizes), dtype)

    def with_decay(self, rule: Rule, strength: Tensor | None, rate: Tensor) -> Rule:
        """`rule` with weight decay in the same pass."""
        if strength is None:
            return rule
        if not self.decoupled:
            return lambda g, w, *state: rule(g + strength * w, w, *state)
        shrink = -rate * strength
        return lambda g, w, *state: rule(g, backend.add_scaled(w, w, shrink), *state)
