"""The table that a matrix optimizer's `summary()` prints."""

from collections.abc import Iterable

from keras_lrr._table import markdown
from keras_lrr.optimizers._backend import Variable
from keras_lrr.optimizers._core.variables import label
from keras_lrr.optimizers._matrix.layout import Partition, Partitions

_COLUMNS = ("Variable", "Shape", "Matrix", "Row blocks", "Column blocks", "State, bytes")


def _blocks(side: Partition) -> str:
    return "diagonal" if side.is_diagonal else f"{side.blocks} of {side.size}"


def table(entries: Iterable[tuple[Variable, Partitions | None, int]]) -> str:
    """Each entry is a variable, its sides if it is a matrix, and the bytes of its state."""
    cells, total = [], 0
    for variable, sides, size in entries:
        matrix = " x ".join(str(side.length) for side in sides or ()) or "element-wise"
        blocks = list(map(_blocks, sides)) if sides else ["", ""]
        cells.append([label(variable), str(tuple(variable.shape)), matrix, *blocks, f"{size:,}"])
        total += size
    cells.append(["Total", "", "", "", "", f"{total:,}"])
    return markdown([dict(zip(_COLUMNS, row, strict=True)) for row in cells])
