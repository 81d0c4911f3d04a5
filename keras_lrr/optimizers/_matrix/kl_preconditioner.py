"""AutoShampoo's preconditioner: Shampoo factors estimated by KL minimisation.

Each side's factor is the mean Gram matrix of the gradient after the other side has whitened it.
The blocks of all batches share one array, so the graph that turns them does not grow with the
model. State that is all zeros is a fresh start. Its order of creation is part of the saved format.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_lrr.optimizers._backend import State, Tensor, Variable, backend, xp
from keras_lrr.optimizers._core.variables import filled
from keras_lrr.optimizers._matrix import blocks, eigenbasis, layout
from keras_lrr.optimizers._matrix.layout import Batch, Partition, Partitions

#: The most rows in a block. Smaller blocks are padded to it in the shared array.
BLOCK_SIZE = 64
#: The share that a new sample gets in a block's statistics, and in a diagonal's.
_BLOCK_SHARE, _DIAGONAL_SHARE = 0.05, 0.002
#: What is added to the eigenvalues, whose mean is 1, once there are many samples.
_DAMPING = 3e-4


class Factor(NamedTuple):
    side: Partition
    axis: int
    #: The inverse square roots of a side's blocks, or the statistics of a diagonal.
    values: Variable


class Penalty(NamedTuple):
    """The term μ·W, which is added to the gradient."""

    w: Tensor
    mu: Tensor


def words(sides: Partitions) -> int:
    """Return how many numbers of state one matrix needs."""
    block = 1 + 2 * BLOCK_SIZE**2
    return sum(s.length if s.is_diagonal else s.blocks * (block + s.size**2) for s in sides)


def _damping(samples: Tensor) -> Tensor:
    return 1 / (samples * samples) + _DAMPING


def _root(state: State, factor: Factor, t: Tensor) -> Tensor:
    values = state[factor.values]
    if not factor.side.is_diagonal:
        return values
    return backend.rsqrt(backend.reshape(values, (-1, factor.side.length, 1)) + _damping(t))


def _whiten(state: State, factor: Factor, g: Tensor, t: Tensor) -> Tensor:
    return blocks.multiply(_root(state, factor, t), g, factor.side, factor.axis)


def _turned(bases: Tensor, statistics: Tensor, taken: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Return the bases, turned if the block has `taken` its k-th sample, and their roots."""
    bases = xp.where(taken, eigenbasis.rotate(bases, statistics), bases)
    return bases, eigenbasis.inverse_square_root(bases, statistics, _damping(k))


class KLPreconditioner:
    """Serves batches of one type. Its vectors have an entry for each matrix, batch by batch."""

    def __init__(self, optimizer: Any, batches: list[Batch]) -> None:
        self._dtype = dtype = batches[0].dtype

        def zeros(name: str, *shape: int, of: list[Batch] = batches) -> Variable:
            return optimizer.add_matrix_state(shape, filled(0), f"{name}_{dtype}", of)

        self._factors: dict[Batch, list[Factor]] = {}
        self.members = layout.members(batches)
        for number, batch in enumerate(batches):
            # The rows' product comes second, since its result needs no transposing. A diagonal
            # learns from the output of the other side, so it comes last of all.
            factors = [
                Factor(
                    batch.sides[axis - 1], axis, zeros(name, *batch.factor_shape(axis), of=[batch])
                )
                for axis, name in ((2, f"right_{number}"), (1, f"left_{number}"))
            ]
            self._factors[batch] = sorted(factors, key=lambda factor: factor.side.is_diagonal)
        # For each block: its matrix, a number for that matrix's side, and the side's length.
        owners: list[tuple[int, int, int]] = []
        for batch, (side, _, _) in self._blocked():
            for matrix in range(self.members[batch].start, self.members[batch].stop):
                owners += [(matrix, len(owners), side.length)] * side.blocks
        self._matrix_of, self._side_of, self._length_of = np.array(owners, "int32").reshape(-1, 3).T
        self._samples = zeros("samples", len(owners))
        self._statistics = zeros("statistics", len(owners), BLOCK_SIZE, BLOCK_SIZE)
        self._bases = zeros("bases", len(owners), BLOCK_SIZE, BLOCK_SIZE)

    def refreshed(self) -> list[Variable]:
        """Return the variables that `refresh` assigns to."""
        roots = [factor.values for _, factor in self._blocked()]
        return [self._samples, self._statistics, self._bases, *roots] if roots else []

    def diagonals(self, batch: Batch) -> list[Variable]:
        """Return the variables that `apply` assigns to."""
        return [factor.values for factor in self._factors[batch] if factor.side.is_diagonal]

    def apply(
        self,
        state: State,
        batch: Batch,
        g: Tensor,
        t: Tensor,
        weight: Tensor,
        penalty: Penalty | None,
    ) -> Tensor:
        """Return A·(G·B + μ·W) for each member's update number `t`, shaped (batch, 1, 1).

        A diagonal is cheap, and a row of an embedding may be seen only now and then. So its
        statistics take in every gradient, with this `weight` from 0 to 1. Consumes `g`.
        """
        last = self._factors[batch][-1]
        if penalty and last.axis == 2:
            # B is a diagonal that comes last, so the penalty is divided by it beforehand.
            penalty = Penalty(penalty.w, penalty.mu / blocks.transposed(_root(state, last, t)))
        for factor in self._factors[batch]:
            if penalty and factor.axis == 1:
                g = backend.add_scaled(g, *penalty)
            if factor.side.is_diagonal:
                squares = backend.squared_norms(g, (3 - factor.axis,))
                old = backend.reshape(state[factor.values], squares.shape)
                change = squares / xp.mean(squares, factor.axis, keepdims=True) - old
                share = weight * backend.at_least(1 / t, _DIAGONAL_SHARE)
                new = old + backend.finite_part(share * change)
                state[factor.values] = backend.reshape(new, factor.values.shape)
            g = _whiten(state, factor, g, t)
        return g

    def refresh(
        self, state: State, gradient_of: Callable[[Batch], Tensor], t: Tensor, due: Tensor
    ) -> None:
        """Add a sample to the blocks of the matrices that are `due`, and renew their roots."""
        t, due = backend.cast(t, self._dtype), backend.cast(due, "bool")
        grams = blocks.concatenate(list(self._grams(state, gradient_of, t)))
        eye = blocks.identity(grams)
        traces = backend.group_sums(xp.sum(grams * eye, (1, 2)), self._side_of)
        scale = backend.constant(self._length_of, self._dtype) / traces
        # A gradient that is zero or not finite leaves its blocks as they were. The first update
        # takes no sample either: it only replaces the roots' zeros with a scaled identity.
        taken = backend.take(due & (t > 1), self._matrix_of) & xp.isfinite(scale) & (scale > 0)
        before = state[self._samples]
        samples = xp.where(taken, before + 1, before)
        scale, taken, before, k = (
            backend.reshape(x, (-1, 1, 1))
            for x in (scale, taken, before, backend.at_least(samples, 1.0))
        )
        old = state[self._statistics]
        share = backend.at_least(1 / k, _BLOCK_SHARE)
        statistics = xp.where(taken, old + share * (scale * grams - old), old)
        bases = xp.where(before > 0, state[self._bases], eye)
        bases, roots = state.shared(_turned, bases, statistics, taken, k)
        state[self._samples], state[self._statistics] = samples, statistics
        state[self._bases] = bases
        blocks.assign_pooled(state, [factor.values for _, factor in self._blocked()], roots)

    def _grams(
        self, state: State, gradient_of: Callable[[Batch], Tensor], t: Tensor
    ) -> Iterator[Tensor]:
        """For each side with blocks, yield the Gram matrices of G·B or (A·G)ᵀ, at one size."""
        for batch, factors in self._factors.items():
            g = gradient_of(batch)
            for own, other in zip(factors, reversed(factors), strict=True):
                if not own.side.is_diagonal:
                    whitened = _whiten(state, other, g, t[self.members[batch], None, None])
                    yield blocks.enlarged(blocks.gram(whitened, own.side, own.axis), BLOCK_SIZE)

    def _blocked(self) -> list[tuple[Batch, Factor]]:
        return [(b, f) for b, each in self._factors.items() for f in each if not f.side.is_diagonal]
