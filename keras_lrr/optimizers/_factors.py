"""Shampoo's factors and roots, and the products with them.

Variables with the same matrix share state and are multiplied as one batch. The limit on a
batch and the order of creation are part of the saved format.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_lrr.optimizers import _roots
from keras_lrr.optimizers._backend import Memory, Tensor, Variable, backend
from keras_lrr.optimizers._blocking import Side, as_blocks, as_matrix
from keras_lrr.optimizers._keras import state_dtype

xp = backend.xp

#: The most weights in a batch, which bounds the temporary memory of a step.
BATCH_WEIGHTS = 2**21


def _pad(x: Tensor, side: Side, axis: int) -> Tensor:
    # Zeros leave an overhanging block's extra rows apart from its real ones.
    if not side.overhang:
        return x
    extra = x[:, : side.overhang] if axis == 1 else x[:, :, : side.overhang]
    return xp.concatenate([x, xp.zeros_like(extra)], axis)


def _to_blocks(x: Tensor, side: Side, axis: int) -> Tensor:
    """Cut (batch, m, n) along `axis` into (batch · blocks, size, n) or (…, m, size)."""
    batch, m, n = x.shape
    x = _pad(x, side, axis)
    if axis == 1:
        return backend.reshape(x, (batch * side.blocks, side.size, n))
    if side.blocks == 1:
        return x
    x = xp.swapaxes(backend.reshape(x, (batch, m, side.blocks, side.size)), 1, 2)
    return backend.reshape(x, (batch * side.blocks, m, side.size))


def _from_blocks(x: Tensor, side: Side, axis: int) -> Tensor:
    blocks, m, n = x.shape
    batch, padded = blocks // side.blocks, side.blocks * side.size
    if axis == 1:
        x = backend.reshape(x, (batch, padded, n))
        return x[:, : side.length] if side.overhang else x
    if side.blocks == 1:
        return x
    x = xp.swapaxes(backend.reshape(x, (batch, side.blocks, m, n)), 1, 2)
    x = backend.reshape(x, (batch, m, padded))
    return x[:, :, : side.length] if side.overhang else x


class Factor(NamedTuple):
    """L (axis 1) or R (axis 2) of a batch, with its root. Both are (blocks, size, size)."""

    side: Side
    axis: int
    statistics: Variable
    root: Variable

    def accumulate(self, memory: Memory, g: Tensor) -> None:
        if self.side.size == 1:
            gram = backend.reshape(xp.sum(g * g, 3 - self.axis), self.statistics.shape)
        else:
            blocks = _to_blocks(g, self.side, self.axis)
            pair = (blocks, xp.swapaxes(blocks, 1, 2))
            gram = backend.exact_matmul(*(pair if self.axis == 1 else pair[::-1]))
        memory[self.statistics] = backend.add_scaled(memory[self.statistics], gram, 1.0)

    def precondition(self, memory: Memory, g: Tensor) -> Tensor:
        root = memory[self.root]
        if self.side.size == 1:
            shape = (self.side.length, 1) if self.axis == 1 else (1, self.side.length)
            return g * backend.reshape(root, (g.shape[0], *shape))
        blocks = _to_blocks(g, self.side, self.axis)
        product = backend.matmul(*((root, blocks) if self.axis == 1 else (blocks, root)))
        return _from_blocks(product, self.side, self.axis)


class Batch(NamedTuple):
    positions: list[int]
    matrix: tuple[int, int]
    dtype: str
    factors: list[Factor]


def _scaled_identity(scale: float) -> Any:
    return lambda shape, dtype: ops.zeros(shape, dtype) + scale * ops.eye(shape[1], dtype=dtype)


class Factors:
    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer,
        matrices: dict[int, Variable],
        block_size: int | None,
        epsilon: float,
    ) -> None:
        alike: dict[Any, list[int]] = {}
        for i, weight in matrices.items():
            alike.setdefault((as_matrix(weight.shape), state_dtype(weight)), []).append(i)
        self.batches: list[Batch] = []
        for (matrix, dtype), positions in alike.items():
            most = max(1, BATCH_WEIGHTS // math.prod(matrix))
            for start in range(0, len(positions), most):
                batch = Batch(positions[start : start + most], matrix, dtype, [])
                for axis, name in ((1, "left"), (2, "right")):
                    side = as_blocks(matrix[axis - 1], block_size)
                    shape = (len(batch.positions) * side.blocks, side.size, side.size)
                    state = [
                        optimizer.add_variable(
                            shape,
                            _scaled_identity(scale),
                            dtype,
                            name=f"{name}_{kind}_{len(self.batches)}",
                        )
                        for kind, scale in (("statistics", epsilon), ("root", 1.0))
                    ]
                    batch.factors.append(Factor(side, axis, *state))
                self.batches.append(batch)
        self.factors = [factor for batch in self.batches for factor in batch.factors]

    def refresh_roots(self, memory: Memory, epsilon: float, failures: Variable) -> None:
        """Recompute every root, and count the blocks that failed."""
        for factors in self._by_size():
            statistics = _concatenate([memory[factor.statistics] for factor in factors])
            previous = _concatenate([memory[factor.root] for factor in factors])
            roots, failed = _roots.refresh(statistics, previous, epsilon)
            memory.count(failures, failed)
            start = 0
            for factor in factors:
                memory[factor.root] = roots[start : start + factor.root.shape[0]]
                start += factor.root.shape[0]

    def _by_size(self) -> Iterator[list[Factor]]:
        """Factors whose roots can be taken together: fewer calls to compile and to launch."""
        # Joining them takes memory, which only a GPU repays on large blocks.
        most = 2**20 if backend.on_cpu() else 2**24
        waiting: dict[Any, list[Factor]] = {}
        for factor in self.factors:
            group = waiting.setdefault((factor.side.size, factor.root.dtype), [])
            if group and sum(math.prod(f.root.shape) for f in [*group, factor]) > most:
                yield group[:]
                group.clear()
            group.append(factor)
        yield from waiting.values()


def _concatenate(tensors: list[Tensor]) -> Tensor:
    return xp.concatenate(tensors) if len(tensors) > 1 else tensors[0]
