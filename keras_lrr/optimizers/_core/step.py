"""One real update: its gradients and scalars, and weight decay."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_lrr.optimizers._backend import State, Tensor, Variable, backend

#: Maps (gradient, weight, *state) to (weight, *state), element by element.
Rule = Callable[..., tuple[Tensor, ...]]


@dataclasses.dataclass
class Step:
    state: State
    weights: list[Variable]
    #: By position in `weights`. A variable without a gradient is left alone.
    gradients: dict[int, Any]
    #: The variable that counts each weight's updates.
    counter: Variable
    #: Keras's count of the earlier updates, which users may set in order to place a schedule.
    iterations: Tensor
    rate: Tensor
    decay: Tensor
    #: The positions that decay.
    decaying: frozenset[int]
    decoupled: bool

    def updates(self) -> Tensor:
        """Return t, which counts this update too, for each weight. Use it with `backend.scalars`.

        The counts are integers, since float32 stops counting at 2²⁴.
        """
        return self.state.counts(self.counter, self.iterations) + 1

    def given(self, positions: Iterable[int]) -> np.ndarray:
        """Return for each of these variables whether this step has a gradient for it."""
        return np.array([i in self.gradients for i in positions], bool)

    def count(self) -> None:
        """Count this update for the variables that had a gradient."""
        everyone = len(self.gradients) == len(self.weights)
        steps = 1 if everyone else self.given(range(len(self.weights)))
        self.state.advance(self.counter, self.iterations, steps)

    def on_host(
        self,
        action: Callable[..., None],
        inputs: Sequence[Tensor],
        positions: Iterable[int],
        reads: list[Variable],
        writes: list[Variable],
    ) -> None:
        """Call `action(step, *inputs)`, through `State.on_host` where that pays.

        Of the step's tensors, it may use only the decay and the gradients at `positions`.
        """
        if not backend.shares_memory_with_host():
            return action(self, *inputs)

        def call(state: State, gradients: dict[int, Any], decay: Tensor, *inputs: Tensor) -> None:
            action(
                dataclasses.replace(self, state=state, gradients=gradients, decay=decay), *inputs
            )

        gradients = {i: self.gradients[i] for i in map(int, positions) if i in self.gradients}
        self.state.on_host(call, (gradients, self.decay, *inputs), reads, writes)

    def strength(self, positions: Sequence[int], dtype: str) -> Tensor | None:
        """Return λ for these variables joined in one vector, or None if none of them decays."""
        decays = [i in self.decaying for i in positions]
        if not any(decays):
            return None
        strength = backend.scalar(self.decay, dtype)
        if all(decays):
            return strength
        sizes = [math.prod(self.weights[i].shape) for i in positions]
        return strength * ops.convert_to_tensor(np.repeat(np.array(decays, dtype), sizes), dtype)

    def with_decay(self, rule: Rule, strength: Tensor | None, rate: Tensor) -> Rule:
        """Return `rule` with weight decay in the same pass."""
        if strength is None:
            return rule
        if not self.decoupled:
            return lambda g, w, *state: rule(g + strength * w, w, *state)
        shrink = -rate * strength
        return lambda g, w, *state: rule(g, backend.add_scaled(w, w, shrink), *state)
