"""Shampoo's factors and roots, and the products with them.

Variables with the same matrix share state and are multiplied as one batch. The limit on a
batch and the order of creation are part of the saved format.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_lrr.optimizers import _roots
from keras_lrr.optimizers._backend import Memory, Tensor, Variable, backend
from keras_lrr.optimizers._blocking import Side, as_blocks, as_matrix
from keras_lrr.optimizers._keras import state_dtype

xp = backend.xp

#: The most weights in a batch, which bounds the temporary memory of a step.
BATCH_WEIGHTS = 2**21
# A size of block up to the first, of which there are at most the second, is not worth compiling.
_SMALL_SIZE, _FEW_BLOCKS = 128, 8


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

    def forget(self, memory: Memory, share: Tensor, epsilon: float) -> None:
        """Move the statistics towards epsilon·I by `share`: a number, or one for each block."""
        statistics = memory[self.statistics]
        start = epsilon * _roots.identity(statistics)
        memory[self.statistics] = backend.blend(statistics, start, share)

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
    #: The gradients' running mean, shaped (batch, m, n), if there is momentum.
    mean: Variable | None


# State starts in NumPy, because JAX would compile each operation for each shape.
def _zeros(shape: tuple[int, ...], dtype: str) -> Tensor:
    return ops.convert_to_tensor(np.zeros(shape, dtype), dtype)


def _scaled_identity(scale: float) -> Any:
    def initializer(shape: tuple[int, ...], dtype: str) -> Tensor:
        identity = np.eye(shape[1], dtype=dtype)
        return ops.convert_to_tensor(np.tile(scale * identity, (shape[0], 1, 1)), dtype)

    return initializer


class Factors:
    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer,
        matrices: dict[int, Variable],
        block_size: int | None,
        epsilon: float,
        momentum: bool,
    ) -> None:
        alike: dict[Any, list[int]] = {}
        for i, weight in matrices.items():
            alike.setdefault((as_matrix(weight.shape), state_dtype(weight)), []).append(i)
        self.batches: list[Batch] = []
        for (matrix, dtype), positions in alike.items():
            most = max(1, BATCH_WEIGHTS // math.prod(matrix))
            for start in range(0, len(positions), most):
                members, mean = positions[start : start + most], None
                if momentum:
                    shape, name = (len(members), *matrix), f"momentum_{len(self.batches)}"
                    mean = optimizer.add_variable(shape, _zeros, dtype, name=name)
                batch = Batch(members, matrix, dtype, [], mean)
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

    def refresh_roots(
        self, memory: Memory, epsilon: float, squared: bool, failures: Variable
    ) -> None:
        """Recompute every root, and count the blocks that failed."""
        for size, factors in self._by_size():
            statistics = [_enlarge(memory[factor.statistics], size, epsilon) for factor in factors]
            previous = [_enlarge(memory[factor.root], size, 0.0) for factor in factors]
            roots, failed = _roots.refresh(
                _concatenate(statistics), _concatenate(previous), epsilon, squared
            )
            memory.count(failures, failed)
            start = 0
            for factor in factors:
                blocks, own, _ = factor.root.shape
                memory[factor.root] = roots[start : start + blocks, :own, :own]
                start += blocks

    def _by_size(self) -> Iterator[tuple[int, list[Factor]]]:
        """Factors whose roots can be taken together: fewer calls to compile and to launch."""
        counts: Counter[int] = Counter()
        for factor in self.factors:
            counts[factor.side.size] += factor.root.shape[0]
        small = [size for size in counts if 1 < size <= _SMALL_SIZE]
        shared = {size: max(small) for size in small if counts[size] <= _FEW_BLOCKS}
        # Joining them takes memory, which only a GPU repays on large blocks.
        most = 2**20 if backend.on_cpu() else 2**24
        waiting: dict[tuple[int, str], list[Factor]] = {}
        for factor in self.factors:
            size = shared.get(factor.side.size, factor.side.size)
            group = waiting.setdefault((size, factor.root.dtype), [])
            if group and size**2 * sum(f.root.shape[0] for f in [*group, factor]) > most:
                yield size, group[:]
                group.clear()
            group.append(factor)
        yield from ((size, group) for (size, _), group in waiting.items())


def _enlarge(blocks: Tensor, size: int, diagonal: float) -> Tensor:
    """Add rows and columns that stand apart from the real ones, and so do not change their root."""
    count, own, _ = blocks.shape
    if own == size:
        return blocks
    dtype = keras.backend.standardize_dtype(blocks.dtype)
    frame = ops.zeros((count, size, size), dtype) + diagonal * ops.eye(size, dtype=dtype)
    return xp.concatenate([xp.concatenate([blocks, frame[:, :own, own:]], 2), frame[:, own:]], 1)


def _concatenate(tensors: list[Tensor]) -> Tensor:
    return xp.concatenate(tensors) if len(tensors) > 1 else tensors[0]
