"""Shampoo's preconditioner: sums of G·Gᵀ and Gᵀ·G, and their inverse roots.

The order in which the state is created is part of the saved format.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import keras
import numpy as np

from keras_lrr.optimizers._backend import Memory, Tensor, Variable, backend
from keras_lrr.optimizers._matrix import blocks, roots
from keras_lrr.optimizers._matrix.layout import Batch, Side

# A size of block up to the first, of which there are at most the second, is not worth compiling.
_SMALL_SIZE, _FEW_BLOCKS = 128, 8


class Factor(NamedTuple):
    """L (axis 1) or R (axis 2) of a batch, with its root. Both are (blocks, size, size)."""

    side: Side
    axis: int
    statistics: Variable
    root: Variable


class ShampooPreconditioner:
    def __init__(self, epsilon: float) -> None:
        self._epsilon = epsilon
        self._factors: dict[Batch, list[Factor]] = {}
        self._all: list[Factor] = []

    def add(self, optimizer: keras.optimizers.Optimizer, batch: Batch) -> None:
        """Create the state of one more batch."""
        factors = []
        for axis, name in ((1, "left"), (2, "right")):
            state = [
                optimizer.add_variable(
                    batch.factor_shape(axis),
                    blocks.scaled_identities(scale),
                    batch.dtype,
                    name=f"{name}_{kind}_{len(self._factors)}",
                )
                for kind, scale in (("statistics", self._epsilon), ("root", 1.0))
            ]
            factors.append(Factor(batch.sides[axis - 1], axis, *state))
        self._factors[batch] = factors
        self._all += factors

    @property
    def statistics(self) -> list[Variable]:
        return [factor.statistics for factor in self._all]

    @property
    def roots(self) -> list[Variable]:
        return [factor.root for factor in self._all]

    def apply(self, memory: Memory, batch: Batch, g: Tensor) -> Tensor:
        """L̂·G·R̂."""
        for side, axis, _, root in self._factors[batch]:
            g = blocks.multiply(memory[root], g, side, axis)
        return g

    def forget(self, memory: Memory, batch: Batch, shares: np.ndarray) -> None:
        """Move each member's statistics its share of the way back to epsilon·I."""
        for side, _, statistics, _ in self._factors[batch]:
            share = backend.constant(np.repeat(shares, side.blocks)[:, None, None], batch.dtype)
            start = self._epsilon * blocks.identity(statistics)
            memory[statistics] = backend.blend(memory[statistics], start, share)

    def accumulate(self, memory: Memory, batch: Batch, g: Tensor) -> None:
        """L ← L + G·Gᵀ and R ← R + Gᵀ·G."""
        for side, axis, statistics, _ in self._factors[batch]:
            gram = blocks.gram(g, side, axis)
            memory[statistics] = backend.add_scaled(memory[statistics], gram, 1.0)

    def refresh(self, memory: Memory, squared: bool, failures: Variable) -> None:
        """Recompute every root, and count the blocks that failed."""
        for size, factors in self._by_size():
            statistics = [self._enlarged(memory[factor.statistics], size) for factor in factors]
            previous = [blocks.enlarged(memory[factor.root], size) for factor in factors]
            new, failed = roots.refresh(
                blocks.concatenate(statistics), blocks.concatenate(previous), self._epsilon, squared
            )
            memory.count(failures, failed)
            start = 0
            for factor in factors:
                count, own, _ = factor.root.shape
                memory[factor.root] = new[start : start + count, :own, :own]
                start += count

    def _enlarged(self, statistics: Tensor, size: int) -> Tensor:
        """Add rows and columns that stand apart from the real ones, and so keep their root."""
        if (own := statistics.shape[-1]) == size:
            return statistics
        extra = np.diag(self._epsilon * (np.arange(size) >= own))
        dtype = keras.backend.standardize_dtype(statistics.dtype)
        return blocks.enlarged(statistics, size) + backend.constant(extra, dtype)

    def _by_size(self) -> Iterator[tuple[int, list[Factor]]]:
        """Factors whose roots can be taken together: fewer calls to compile and to launch."""
        counts: Counter[int] = Counter()
        for factor in self._all:
            counts[factor.side.size] += factor.root.shape[0]
        small = [size for size in counts if 1 < size <= _SMALL_SIZE]
        shared = {size: max(small) for size in small if counts[size] <= _FEW_BLOCKS}
        # Joining them takes memory, which only a GPU repays on large blocks.
        most = 2**20 if backend.on_cpu() else 2**24
        waiting: dict[tuple[int, str], list[Factor]] = {}
        for factor in self._all:
            size = shared.get(factor.side.size, factor.side.size)
            group = waiting.setdefault((size, factor.root.dtype), [])
            if group and size**2 * sum(f.root.shape[0] for f in [*group, factor]) > most:
                yield size, group[:]
                group.clear()
            group.append(factor)
        yield from ((size, group) for (size, _), group in waiting.items())
