"""Markdown tables that also read well in a terminal."""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np


def spread(values: Iterable[float | None], form: str) -> str:
    """Give the mean of the known values, and ± their standard deviation if there are several."""
    known = [value for value in values if value is not None]
    figures = [np.mean(known), np.std(known, ddof=1)] if len(known) > 1 else known
    return " ± ".join(format(figure, form) for figure in figures)


def escaped(text: str) -> str:
    """Keep a name of the user's from being read as Markdown or HTML."""
    return re.sub(r"([|<`*\\]|(?<=])\()", r"\\\1", " ".join(text.splitlines()))


def markdown(rows: Sequence[Mapping[str, str]], optional: Sequence[str] = ()) -> str:
    """Align the rows, leaving out `optional` columns that are empty."""
    names = [name for name in rows[0] if name not in optional or any(row[name] for row in rows)]
    lines = [list(map(escaped, names)), *([escaped(row[name]) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
