"""State and updates for the variables that follow an element-wise rule.

A step's time follows the number of tensors more than their size, so small variables share
packed state. The constants and the order of creation are part of the saved format.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_lrr.optimizers._backend import Rows, Tensor, Variable, backend
from keras_lrr.optimizers._core.keras_hooks import state_dtype
from keras_lrr.optimizers._core.step import Rule, Step

#: The most variables in a pack.
PACK_MEMBERS = 64

RuleMaker = Callable[[Tensor, Tensor], Rule]


class Pack(NamedTuple):
    positions: list[int]
    dtype: str
    state: list[Variable]


def filled(value: float) -> Callable[..., Tensor]:
    """An initializer for state. It uses NumPy, since JAX would compile for each shape."""

    def initializer(shape: tuple[int, ...], dtype: str) -> Tensor:
        return keras.ops.convert_to_tensor(np.full(shape, value, dtype), dtype)

    return initializer


def _has_few_rows(gradient: Any, table: Variable) -> bool:
    # A row costs about eight times as much alone as in a dense pass.
    return isinstance(gradient, Rows) and 8 * (gradient.indices.shape[0] or 0) < table.shape[0]


class Elementwise:
    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer,
        weights: dict[int, Variable],
        slots: dict[str, float],
        largest_packed: float,
    ) -> None:
        initial = {name: filled(value) for name, value in slots.items()}
        self.sizes = {i: math.prod(weight.shape) for i, weight in weights.items()}
        self.large: list[Pack] = []
        self.packs: list[Pack] = []
        small: dict[str, list[int]] = {}
        for i, weight in weights.items():
            if self.sizes[i] <= largest_packed:
                small.setdefault(state_dtype(weight), []).append(i)
                continue
            state = [optimizer.add_variable_from_reference(weight, *s) for s in initial.items()]
            self.large.append(Pack([i], state_dtype(weight), state))
        for dtype, positions in small.items():
            for start in range(0, len(positions), PACK_MEMBERS):
                members = positions[start : start + PACK_MEMBERS]
                shape = (sum(self.sizes[i] for i in members),)
                state = [
                    optimizer.add_variable(shape, value, dtype, name=f"{name}_{len(self.packs)}")
                    for name, value in initial.items()
                ]
                self.packs.append(Pack(members, dtype, state))

    def split_off_sparse(self, step: Step, allowed: bool) -> list[Pack]:
        """The variables to update row by row. Every other gradient is made dense."""
        sparse = [
            pack
            for pack in self.large
            if allowed
            and _has_few_rows(step.gradients.get(pack.positions[0]), pack.state[0])
            and (step.decoupled or pack.positions[0] not in step.decaying)
        ]
        kept = {pack.positions[0] for pack in sparse}
        for i, gradient in step.gradients.items():
            if i not in kept:
                step.gradients[i] = backend.dense(gradient, step.weights[i].shape)
        return sparse

    def update_rows(self, step: Step, make_rule: RuleMaker, sparse: list[Pack]) -> None:
        for [i], dtype, state in sparse:
            rule = make_rule(*step.scalars(dtype))
            step.memory.update_rows(rule, [step.weights[i], *state], step.gradients[i])

    def update(self, step: Step, make_rule: RuleMaker) -> None:
        """Update the variables with dense gradients, and decay those with sparse ones."""

        @functools.cache
        def plain(dtype: str) -> tuple[Rule, Tensor]:
            t, rate = step.scalars(dtype)
            return make_rule(t, rate), rate

        def rule_for(positions: list[int], dtype: str) -> Rule:
            rule, rate = plain(dtype)
            return step.with_decay(rule, step.strength(positions, dtype), rate)

        # By type and by whether they decay, which is all that their rules differ in.
        alike: dict[tuple[str, bool], list[Pack]] = {}
        for pack in self.large:
            [i], dtype, _ = pack
            if isinstance(gradient := step.gradients.get(i), Rows):
                if (strength := step.strength([i], dtype)) is not None:
                    decay = step.with_decay(lambda _, w: (w,), strength, plain(dtype)[1])
                    step.memory.update(decay, [step.weights[i]], None)
            elif gradient is not None:
                alike.setdefault((dtype, i in step.decaying), []).append(pack)
        for (dtype, _), group in alike.items():
            jobs = [([step.weights[i], *state], step.gradients[i]) for [i], _, state in group]
            step.memory.update_all(rule_for(group[0].positions, dtype), jobs)
        for pack in self.packs:
            if present := [i for i in pack.positions if i in step.gradients]:
                self._update_pack(step, rule_for(present, pack.dtype), pack, present)

    def _update_pack(self, step: Step, rule: Rule, pack: Pack, present: list[int]) -> None:
        memory, weights = step.memory, [step.weights[i] for i in present]
        gradient = backend.join([step.gradients[i] for i in present])
        weight = backend.join([memory[variable] for variable in weights])
        state = [memory[variable] for variable in pack.state]
        if len(present) == len(pack.positions):
            weight, *state = rule(gradient, weight, *state)
        else:
            parts = [self._split(x, pack.positions) for x in state]
            taken = [backend.join([part[i] for i in present]) for part in parts]
            weight, *taken = rule(gradient, weight, *taken)
            state = [
                backend.join(list((part | self._split(x, present)).values()))
                for part, x in zip(parts, taken, strict=True)
            ]
        memory.scatter(weights, weight)
        for variable, value in zip(pack.state, state, strict=True):
            memory[variable] = value

    def _split(self, flat: Tensor, positions: list[int]) -> dict[int, Tensor]:
        parts, start = {}, 0
        for i in positions:
            parts[i] = flat[start : start + self.sizes[i]]
            start += self.sizes[i]
        return parts
