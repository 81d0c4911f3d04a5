"""Shampoo's preconditioner: sums of G·Gᵀ and Gᵀ·G, and their inverse roots.

The order in which the state is created is part of the saved format.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_lrr.optimizers._backend import State, Tensor, Variable, backend, xp
from keras_lrr.optimizers._core.variables import filled
from keras_lrr.optimizers._matrix import blocks, layout, roots, vanishing
from keras_lrr.optimizers._matrix.layout import Batch, Partition

#: By default, epsilon is this fraction of a factor's mean eigenvalue, without and with `squared`.
#: Square roots magnify small eigenvalues far more than fourth roots do.
_RELATIVE_EPSILON = {False: 1e-4, True: 3e-2}
# A size of block up to the first, of which there are at most the second, is not worth compiling.
_SMALL_SIZE, _FEW_BLOCKS = 128, 8


class Factor(NamedTuple):
    """L (axis 1) or R (axis 2) of a batch, with its root. Both are (blocks, size, size)."""

    side: Partition
    axis: int
    statistics: Variable
    root: Variable
    #: For each block, the number of its matrix among all the optimizer's matrices.
    owners: np.ndarray


class ShampooPreconditioner:
    """Its vectors have an entry for each matrix, batch by batch.

    Attributes:
        usual_sizes: The root mean square of each gradient, averaged over the statistics steps.
        faded: 1 − φ at the last statistics step, which is 0 unless the gradient had vanished.
    """

    def __init__(self, optimizer: Any, batches: list[Batch]) -> None:
        self._given_epsilon, self._decay = optimizer.epsilon, optimizer.statistics_decay
        self._squared, self._failures = optimizer.squared, optimizer.failed_roots
        self.positions = np.array([i for batch in batches for i in batch.positions], "int32")
        self.members = layout.members(batches)
        self.dtype = max((batch.dtype for batch in batches), default="float32")
        add = functools.partial(optimizer._add_after_format_1, dtype=self.dtype)
        # The trace of L, which is also that of R, without epsilon.
        self._traces = add(self.positions.shape, filled(0), name="traces")
        self.usual_sizes = add(self.positions.shape, filled(0), name="usual_sizes")
        self.faded = add(self.positions.shape, filled(0), name="faded")
        self._held_epsilon = add((), filled(optimizer.epsilon or 0), name="absolute_epsilon")
        self._factors: dict[Batch, list[Factor]] = {}

    def add(self, optimizer: Any, batch: Batch) -> None:
        """Create the factors of one more batch."""
        # With a relative epsilon there is no scale yet, so a root of zero holds the weights still.
        starts = {"statistics": self._given_epsilon or 0, "root": 1 if self._given_epsilon else 0}
        matrices, factors = np.arange(len(self.positions), dtype="int32")[self.members[batch]], []
        for axis, name in ((1, "left"), (2, "right")):
            statistics, root = (
                optimizer.add_matrix_state(
                    batch.factor_shape(axis),
                    blocks.scaled_identities(scale),
                    f"{name}_{kind}_{len(self._factors)}",
                    [batch],
                )
                for kind, scale in starts.items()
            )
            side = batch.sides[axis - 1]
            factors.append(Factor(side, axis, statistics, root, np.repeat(matrices, side.blocks)))
        self._factors[batch] = factors

    def epsilon(self, state: State) -> Tensor:
        """Return the absolute epsilon, or 0. State that was loaded may bring one of its own."""
        if self._given_epsilon:
            return backend.constant(np.array(self._given_epsilon), self.dtype)
        return state[self._held_epsilon]

    def apply(self, state: State, batch: Batch, g: Tensor) -> Tensor:
        """Return L̂·G·R̂."""
        for factor in self._factors[batch]:
            g = blocks.multiply(state[factor.root], g, factor.side, factor.axis)
        return g

    def refresh(
        self,
        state: State,
        gradients: Mapping[Batch, Callable[[], Tensor]],
        t: Tensor,
        statistics_due: Tensor,
        roots_due: Tensor,
        interval: int,
    ) -> None:
        """Gather statistics and take roots for the matrices that are due. `t` counts updates."""
        factors = [factor for batch in gradients for factor in self._factors[batch]]
        unscaled = (state[self._traces] == 0) & (self.epsilon(state) == 0)
        gather = functools.partial(self._gather, state, gradients, t, statistics_due, interval)
        state.when(backend.scalars.any(statistics_due), gather, self._statistics(factors))
        # A matrix whose gradients were all zero until now needs its first roots at once.
        due = backend.cast(roots_due, "bool") | (unscaled & (state[self._traces] != 0))
        take_roots = functools.partial(self._take_roots, state, factors, due, t[0])
        state.once_for_all(lambda: state.when(xp.any(due), take_roots, self._roots(factors)))

    def used_by_refresh(self, batches: list[Batch]) -> tuple[list[Variable], list[Variable]]:
        """Return the variables that `refresh` only reads, and those that it assigns to."""
        factors = [factor for batch in batches for factor in self._factors[batch]]
        return [self._held_epsilon], self._statistics(factors) + self._roots(factors)

    def _statistics(self, factors: list[Factor]) -> list[Variable]:
        return [self._traces, self.usual_sizes, self.faded, *(f.statistics for f in factors)]

    def _roots(self, factors: list[Factor]) -> list[Variable]:
        return [self._failures, *(factor.root for factor in factors)]

    def _gather(
        self,
        state: State,
        gradients: Mapping[Batch, Callable[[], Tensor]],
        t: Tensor,
        due: Tensor,
        interval: int,
    ) -> None:
        """L ← d·L + (1 − d)·epsilon·I + G·Gᵀ, and R alike."""
        forgets = self._decay < 1 or not backend.surely_false(t == 1)
        count, (t, due) = t[0], (backend.cast(x, self.dtype) for x in (t, due))
        # Forgetting everything at t = 1 also starts state that has been reset to zero.
        forget = due * xp.where(t == 1, 1.0, xp.ones_like(t) * (1 - self._decay))

        def add_grams(batch: Batch, g: Tensor) -> None:
            for side, axis, statistics, _, owners in self._factors[batch]:
                old = state[statistics]
                if forgets:
                    share = _of_blocks(forget, owners, batch.dtype)
                    old *= 1 - share
                    start = share * backend.cast(self.epsilon(state), batch.dtype)
                    old = backend.add_to_diagonals(old, start)
                added = _of_blocks(due, owners, batch.dtype)
                state[statistics] = blocks.add_gram(old, g, side, axis, added)

        squares, elements = [], []
        for batch in self.members:
            shape = (len(batch.positions),)
            elements += [math.prod(batch.matrix)] * shape[0]
            if batch not in gradients:
                squares.append(backend.zeros(shape, self.dtype))
                continue
            g, writes = gradients[batch](), [factor.statistics for factor in self._factors[batch]]
            state.sequentially(functools.partial(add_grams, batch, g), writes, count)
            square = backend.reshape(backend.squared_norms(g, (1, 2)), shape)
            squares.append(backend.cast(square, self.dtype))
        square = due * blocks.concatenate(squares)
        state[self._traces] = (1 - forget) * state[self._traces] + square
        size = backend.sqrt(
            backend.finite_part(square / backend.constant(np.array(elements), self.dtype))
        )
        usual = vanishing.usual_size(
            state[self.usual_sizes], size, due * xp.clip(interval / t, 0.0, 1.0)
        )
        state[self.usual_sizes] = usual
        state[self.faded] = backend.blend(
            state[self.faded], 1 - vanishing.activity(usual, size), due
        )

    def _take_roots(self, state: State, factors: list[Factor], due: Tensor, count: Tensor) -> None:
        # The factors hold an absolute epsilon already. A relative one is added here.
        absolute, relative = (
            self.epsilon(state),
            _RELATIVE_EPSILON[self._squared] * state[self._traces],
        )
        relative = xp.where(due & (absolute == 0), relative, xp.zeros_like(relative))
        absolute = absolute * backend.cast(due, self.dtype)
        refresh = functools.partial(roots.refresh, squared=self._squared)

        def renew(size: int, group: list[Factor]) -> None:
            dtype, owners = group[0].root.dtype, np.concatenate([f.owners for f in group])
            sides = np.repeat([f.side for f in group], [len(f.owners) for f in group], 0)
            lengths, _, sizes = sides.T[:, :, None, None]
            held = _of_blocks(absolute, owners, dtype)
            added = _of_blocks(relative, owners, dtype) / backend.constant(lengths, dtype)
            previous, statistics = (
                blocks.concatenate([blocks.enlarged(state[v], size) for v in variables])
                for variables in zip(*((f.root, f.statistics) for f in group), strict=True)
            )
            # The rows that enlarge a block stand apart from its real ones.
            diagonal = added + held * backend.constant(np.arange(size) >= sizes, dtype)
            new, failed = state.shared(refresh, previous, statistics, diagonal, held + added)
            state.count(self._failures, failed)
            blocks.assign_pooled(state, [factor.root for factor in group], new)

        for size, group in self._by_size(factors):
            state.sequentially(functools.partial(renew, size, group), self._roots(group), count)

    def _by_size(self, factors: list[Factor]) -> Iterator[tuple[int, list[Factor]]]:
        """Group the factors whose roots can be taken in one call, which saves compiling."""
        counts: Counter[int] = Counter()
        for factor in factors:
            counts[factor.side.size] += factor.root.shape[0]
        small = [size for size in counts if 1 < size <= _SMALL_SIZE]
        shared = {size: max(small) for size in small if counts[size] <= _FEW_BLOCKS}
        # Joining them takes state, which only a GPU repays on large blocks.
        most = 2**20 if backend.on_cpu() else 2**24
        waiting: dict[tuple[int, str], list[Factor]] = {}
        for factor in factors:
            size = shared.get(factor.side.size, factor.side.size)
            group = waiting.setdefault((size, factor.root.dtype), [])
            if group and size**2 * sum(f.root.shape[0] for f in [*group, factor]) > most:
                yield size, group[:]
                group.clear()
            group.append(factor)
        yield from ((size, group) for (size, _), group in waiting.items())


def _of_blocks(vector: Tensor, owners: np.ndarray, dtype: str) -> Tensor:
    return backend.reshape(backend.cast(backend.take(vector, owners), dtype), (-1, 1, 1))
