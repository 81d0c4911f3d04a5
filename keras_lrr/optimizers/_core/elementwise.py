"""State and updates for the variables that follow an element-wise rule.

A step's time follows the number of tensors more than their size, so small variables share
packed state. The constants and the order of creation are part of the saved format.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from keras_lrr.optimizers._backend import Rows, Tensor, Variable, backend
from keras_lrr.optimizers._core.step import Rule, Step
from keras_lrr.optimizers._core.variables import filled, state_dtype

#: The most variables in a pack.
PACK_MEMBERS = 64

#: Gives the rule's coefficients in one type, each a scalar or a vector over all the weights.
Coefficients = Callable[[str], tuple[Tensor, ...]]
RuleMaker = Callable[..., Rule]


class Pack(NamedTuple):
    positions: list[int]
    dtype: str
    slots: list[Variable]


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
        self._dtypes = sorted(set(map(state_dtype, weights.values())))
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
            and _has_few_rows(step.gradients.get(pack.positions[0]), pack.slots[0])
            and (step.decoupled or pack.positions[0] not in step.decaying)
        ]
        kept = {pack.positions[0] for pack in sparse}
        for i, gradient in step.gradients.items():
            if i not in kept:
                step.gradients[i] = backend.dense(gradient, step.weights[i].shape)
        return sparse

    def rules(
        self, step: Step, coefficients: Coefficients, make_rule: RuleMaker, packs: list[Pack]
    ) -> list[Rule]:
        """Return the rule, without weight decay, of each of these large variables."""
        return [
            make_rule(*step.state.rows(coefficients(pack.dtype), pack.positions)[0])
            for pack in packs
        ]

    def update(self, step: Step, coefficients: Coefficients, make_rule: RuleMaker) -> None:
        """Update the variables with dense gradients, and decay those with sparse ones."""
        state, dtypes = step.state, self._dtypes
        vectors = {dtype: coefficients(dtype) for dtype in dtypes}
        rates = {dtype: backend.scalar(step.rate, dtype) for dtype in dtypes}

        def decayed(rule: Rule, positions: list[int], dtype: str) -> Rule:
            return step.with_decay(rule, step.strength(positions, dtype), rates[dtype])

        # Variables of one type that all decay, or all do not, may be able to share a rule.
        alike: dict[tuple[str, bool], dict[int, Pack]] = {}
        for pack in self.large:
            [i], dtype, _ = pack
            if isinstance(gradient := step.gradients.get(i), Rows):
                if i in step.decaying:
                    state.update(decayed(lambda _, w: (w,), [i], dtype), [step.weights[i]], None)
            elif gradient is not None:
                alike.setdefault((dtype, i in step.decaying), {})[i] = pack
        for (dtype, _), packs in alike.items():
            groups = state.sharing_a_rule(step.counter, list(packs), joined=False)
            rows = state.rows(vectors[dtype], [group[0] for group in groups])
            for group, own in zip(groups, rows, strict=True):
                jobs = [([step.weights[i], *packs[i].slots], step.gradients[i]) for i in group]
                state.update_all(decayed(make_rule(*own), group[:1], dtype), jobs)
        for pack in self.packs:
            if present := [i for i in pack.positions if i in step.gradients]:
                for group in state.sharing_a_rule(step.counter, present, joined=True):
                    own = state.spread(vectors[pack.dtype], group, [self.sizes[i] for i in group])
                    self._update_pack(
                        step, decayed(make_rule(*own), group, pack.dtype), pack, group
                    )

    def _update_pack(self, step: Step, rule: Rule, pack: Pack, present: list[int]) -> None:
        state, weights = step.state, [step.weights[i] for i in present]
        gradient = backend.join([step.gradients[i] for i in present])
        weight = backend.join([state[variable] for variable in weights])
        slots = [state[variable] for variable in pack.slots]
        if len(present) == len(pack.positions):
            weight, *slots = rule(gradient, weight, *slots)
        else:
            parts = [self._split(x, pack.positions) for x in slots]
            taken = [backend.join([part[i] for i in present]) for part in parts]
            weight, *taken = rule(gradient, weight, *taken)
            slots = [
                backend.join(list((part | self._split(x, present)).values()))
                for part, x in zip(parts, taken, strict=True)
            ]
        state.scatter(weights, weight)
        for variable, value in zip(pack.slots, slots, strict=True):
            state[variable] = value

    def _split(self, flat: Tensor, positions: list[int]) -> dict[int, Tensor]:
        parts, start = {}, 0
        for i in positions:
            parts[i] = flat[start : start + self.sizes[i]]
            start += self.sizes[i]
        return parts
