"""The size of Shampoo's state, worked out from shapes alone, and the table that shows it."""

import math
from collections.abc import Sequence

from keras_lrr._table import markdown
from keras_lrr.optimizers._backend import Variable
from keras_lrr.optimizers._blocking import Side, as_blocks, as_matrix
from keras_lrr.optimizers._keras import label, state_dtype


def _sides(variable: Variable, block_size: int | None) -> list[Side]:
    return [as_blocks(length, block_size) for length in as_matrix(variable.shape) or ()]


def state_bytes(variable: Variable, block_size: int | None, momentum: bool = False) -> int:
    """Factors, roots and any momentum for a matrix, and one word an element for the rest."""
    sides = _sides(variable, block_size)
    words = 2 * sum(side.blocks * side.size**2 for side in sides)
    if momentum or not sides:
        words += math.prod(variable.shape)
    return words * (8 if state_dtype(variable) == "float64" else 4)


def _blocks(side: Side) -> str:
    return "diagonal" if side.size == 1 else f"{side.blocks} of {side.size}"


def table(variables: Sequence[Variable], block_size: int | None, momentum: bool) -> str:
    cells, total = [], 0
    for variable in variables:
        sides, size = _sides(variable, block_size), state_bytes(variable, block_size, momentum)
        matrix = " x ".join(str(side.length) for side in sides) or "element-wise"
        blocks = list(map(_blocks, sides)) or ["", ""]
        cells.append([label(variable), str(tuple(variable.shape)), matrix, *blocks, f"{size:,}"])
        total += size
    cells.append(["Total", "", "", "", "", f"{total:,}"])
    names = ("Variable", "Shape", "Matrix", "Row blocks", "Column blocks", "State, bytes")
    return markdown([dict(zip(names, row, strict=True)) for row in cells])
