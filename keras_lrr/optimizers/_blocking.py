"""How Shampoo sees a variable: as a matrix whose two sides are cut into blocks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

#: A longer side, such as a vocabulary, keeps only the diagonal of its factor.
LONGEST_BLOCKED_SIDE = 8192


class Side(NamedTuple):
    """`blocks` of `size` cover `length`; the last may overhang. Size 1 is a diagonal."""

    length: int
    blocks: int
    size: int

    @property
    def overhang(self) -> int:
        return self.blocks * self.size - self.length


def as_matrix(shape: Sequence[int]) -> tuple[int, int] | None:
    """Rows and columns, or None for a variable that follows the element-wise rule."""
    axes = [int(axis) for axis in shape if axis != 1]
    if len(axes) < 2 or 0 in axes:
        return None
    cuts = (2, 1) if len(axes) == 3 else (len(axes) - 1,)
    # All cuts have the same area, so the squarest has the shortest long side.
    return min(((math.prod(axes[:cut]), math.prod(axes[cut:])) for cut in cuts), key=max)


def as_blocks(length: int, block_size: int | None) -> Side:
    if block_size is None:
        return Side(length, 1, length)
    if length > LONGEST_BLOCKED_SIDE:
        return Side(length, length, 1)
    count = math.ceil(length / block_size)
    return Side(length, count, math.ceil(length / count))
