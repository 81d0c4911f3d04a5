"""What `compare` returns in Python."""

import itertools
import os
from collections.abc import Sequence
from typing import Any

from keras_lrr._table import escaped
from keras_lrr.experiments.errors import require_extra
from keras_lrr.experiments.reporting import outcome, plots, tables
from keras_lrr.experiments.storage.records import Record

_TIMINGS = ("epoch", "seconds", "gpu_percent", "training_seconds")


def row(record: Record, baselines: Sequence[Record]) -> dict[str, Any]:
    best, last = outcome.best(record), record.history[-1]
    return {
        "optimizer": record.label,
        "seed": record.recipe.seed,
        "seconds": record.seconds,
        "diverged": record.status == "diverged",
        "best_epoch": best and best.epoch,
        "seconds_to_baseline": outcome.seconds_to_baseline(record, baselines),
    } | {name: value for name, value in last.items() if name not in _TIMINGS}


def _curve(record: Record) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for epoch in record.history for name in epoch)
    curve = {n: [epoch.get(n) for epoch in record.history] for n in names if n not in _TIMINGS[2:]}
    return curve | {"seconds": list(itertools.accumulate(curve["seconds"]))}


class Table(list[dict[str, Any]]):
    """A list with a dictionary for each run. It prints as a summary over the seeds.

    | Key | Holds |
    |---|---|
    | `optimizer`, `seed` | Which run it is |
    | `seconds` | Its wall time, with compiling and validation |
    | `diverged` | Whether its loss stopped being finite, which ends a run |
    | `best_epoch` | The epoch, from 1, with the best value of `monitor` |
    | `seconds_to_baseline` | When it first matched the baseline's best for its seed, or None |
    | `loss`, `val_loss`, … | Keras's figures for the last epoch |
    | `curve` | A list for each figure, with `epoch` and the `seconds` since the start |

    Args:
        records: The runs. `compare` passes them.
    """

    def __init__(self, records: Sequence[Record] = ()) -> None:
        self.records = list(records)
        baselines = outcome.baseline(records) if records else []
        super().__init__(row(record, baselines) | {"curve": _curve(record)} for record in records)

    @property
    def verdict(self) -> str:
        """One sentence that says which optimizer reached the baseline's best, and how soon."""
        return outcome.verdict(self.records)

    def __str__(self) -> str:
        return f"{tables.comparison(self.records)}\n\n{self.verdict}" if self else ""

    __repr__ = __str__

    def _repr_markdown_(self) -> str:
        return f"{tables.comparison(self.records)}\n\n{escaped(self.verdict)}" if self else ""

    def to_pandas(self, curves: bool = False) -> Any:
        """Return a `pandas.DataFrame`.

        Args:
            curves: Whether to give a row for each epoch of each run, instead of one for each run.
        """
        frame = require_extra("pandas", "`to_pandas`").DataFrame
        if not curves:
            return frame(self).drop(columns="curve")
        return frame(
            {key: run[key] for key in ("optimizer", "seed")}
            | dict(zip(run["curve"], epoch, strict=True))
            for run in self
            for epoch in zip(*run["curve"].values(), strict=True)
        )

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw quality against seconds, and return the matplotlib figure.

        Args:
            path: A file to save it to. Without one, a notebook shows it, and in a script
                `matplotlib.pyplot.show()` does.
        """
        if path is None:
            figure = require_extra("matplotlib.pyplot", "A plot").figure(**plots.SIZE)
        else:
            figure = plots.new_figure(**plots.SIZE)
        plots.against_time(figure.subplots(), self.records)
        if path is not None:
            figure.savefig(path)
        return figure
