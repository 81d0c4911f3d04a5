"""Diamond prices: the table of 53,940 stones that ggplot2 and plotnine ship."""

import csv
from pathlib import Path

import numpy as np

_GRADES = ("cut", "color", "clarity")
_MEASURES = ("carat", "depth", "table", "x", "y", "z")
_HELD_OUT = 5000


def splits(folder: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    """Training, validation and test pairs of standardised features and log price."""
    with (folder / "diamonds.csv").open(encoding="utf-8-sig", newline="") as file:
        # 23 stones have a side of 0 or over 30 mm. One such typing error would decide the score.
        rows = [r for r in csv.DictReader(file) if all(0 < float(r[side]) < 30 for side in "xyz")]
    columns = [[float(row[name]) for row in rows] for name in _MEASURES]
    for name in _GRADES:
        grades = np.array([row[name] for row in rows])
        columns += [grades == grade for grade in np.unique(grades)]
    table = np.column_stack([*columns, np.log([float(row["price"]) for row in rows])])
    table = np.random.default_rng(0).permutation(table)
    test, validation, train = np.split(table, [_HELD_OUT, 2 * _HELD_OUT])
    scaled = [(part - train.mean(0)) / train.std(0) for part in (train, validation, test)]
    return [(part[:, :-1].astype("float32"), part[:, -1:].astype("float32")) for part in scaled]
