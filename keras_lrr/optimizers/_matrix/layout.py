"""How a variable is seen as a matrix whose two sides are cut into blocks, and batched.

The layout decides the shapes of the state, so it is part of the saved format.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from keras_lrr.optimizers._backend import Variable
from keras_lrr.optimizers._core.variables import state_dtype

#: A longer side, such as a vocabulary, keeps only the diagonal of its Shampoo factor.
LONGEST_BLOCKED_SIDE = 8192


class Partition(NamedTuple):
    """`blocks` of `size` cover `length`; the last may overhang. Size 1 is a diagonal."""

    length: int
    blocks: int
    size: int

    @property
    def overhang(self) -> int:
        return self.blocks * self.size - self.length

    @property
    def is_diagonal(self) -> bool:
        return self.size == 1


#: The rows and the columns of a matrix.
Partitions = tuple[Partition, Partition]


class Batch(NamedTuple):
    """Variables with the same sides, which are stacked into one (batch, m, n) tensor."""

    #: Where the members stand among the optimizer's variables.
    positions: tuple[int, ...]
    sides: Partitions
    dtype: str

    @property
    def matrix(self) -> tuple[int, int]:
        return self.sides[0].length, self.sides[1].length

    def factor_shape(self, axis: int) -> tuple[int, int, int]:
        """The shape of all the members' blocks for the rows (axis 1) or the columns (axis 2)."""
        side = self.sides[axis - 1]
        return len(self.positions) * side.blocks, side.size, side.size


def members(batches: Sequence[Batch]) -> dict[Batch, slice]:
    """Return each batch's part of a vector that has an entry for each matrix, batch by batch."""
    ends = itertools.accumulate(len(batch.positions) for batch in batches)
    return {b: slice(end - len(b.positions), end) for b, end in zip(batches, ends, strict=True)}


def as_matrix(shape: Sequence[int]) -> tuple[int, int] | None:
    """Rows and columns, or None for a variable that follows the element-wise rule."""
    axes = [int(axis) for axis in shape if axis != 1]
    if len(axes) < 2 or 0 in axes:
        return None
    cuts = (2, 1) if len(axes) == 3 else (len(axes) - 1,)
    # All cuts have the same area, so the squarest has the shortest long side.
    return min(((math.prod(axes[:cut]), math.prod(axes[cut:])) for cut in cuts), key=max)


def as_diagonal(length: int) -> Partition:
    return Partition(length, length, 1)


def as_blocks(length: int, block_size: int | None) -> Partition:
    """The fewest blocks of at most `block_size`, as ShampooW cuts a side."""
    if block_size is None:
        return Partition(length, 1, length)
    if length > LONGEST_BLOCKED_SIDE:
        return as_diagonal(length)
    count = math.ceil(length / block_size)
    return Partition(length, count, math.ceil(length / count))


def as_even_blocks(length: int, block_size: int) -> Partition:
    """Blocks of at most `block_size`, and up to a quarter less if that saves padding the side."""
    fewest = math.ceil(length / block_size)
    counts = range(fewest, 4 * length // (3 * block_size) + 1)
    count = next((count for count in counts if length % count == 0), fewest)
    return Partition(length, count, math.ceil(length / count))


def into_batches(
    matrices: dict[int, Variable],
    sides_of: Callable[[Variable], Partitions | None],
    most_weights: int,
) -> list[Batch]:
    """Group the matrices, with at most `most_weights` in a batch of more than one."""
    alike: dict[tuple[Partitions, str], list[int]] = {}
    for i, weight in matrices.items():
        if sides := sides_of(weight):
            alike.setdefault((sides, state_dtype(weight)), []).append(i)
    batches = []
    for (sides, dtype), positions in alike.items():
        most = max(1, most_weights // (sides[0].length * sides[1].length))
        for start in range(0, len(positions), most):
            batches.append(Batch(tuple(positions[start : start + most]), sides, dtype))
    return batches
