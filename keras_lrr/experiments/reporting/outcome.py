"""What a comparison comes to: each run's best, and how soon it reached the baseline's."""

import itertools
import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from keras_lrr.experiments.storage.records import Record


class Point(NamedTuple):
    epoch: int
    #: From the start of the run, with compiling.
    seconds: float
    value: float


def curve(record: Record, column: str | None = None) -> list[Point]:
    """Return the epochs at which a column, by default the monitored one, has a finite value."""
    times = itertools.accumulate(epoch["seconds"] for epoch in record.history)
    values = (epoch.get(column or record.monitor) for epoch in record.history)
    points = enumerate(zip(times, values, strict=True), 1)
    return [Point(n, at, x) for n, (at, x) in points if x is not None and math.isfinite(x)]


def signed(record: Record, value: float) -> float:
    """Return a monitored value with its sign set so that more is better."""
    return value if record.maximise else -value


def best(record: Record) -> Point | None:
    return max(curve(record), key=lambda point: signed(record, point.value), default=None)


def final(record: Record) -> Point | None:
    """Return a finished run's last point, or its best if a callback stopped it early."""
    if record.status != "finished" or not (points := curve(record)):
        return None
    return points[-1] if len(record.history) == record.recipe.epochs else best(record)


def score(runs: Sequence[Record]) -> float:
    """Return the mean final quality of a trial's runs. More is better."""
    scores = []
    for run in runs:
        if (point := final(run)) is None:
            return -math.inf
        # The loss parts the ties in accuracy that a small split gives.
        loss = min(run.history[-1].get("held_out_loss") or 0, 9)
        scores.append(signed(run, point.value) - 1e-4 * loss)
    return fmean(scores) if scores else -math.inf


def by_cell(records: Iterable[Record]) -> dict[str, list[Record]]:
    """Group runs that differ only in their seed."""
    cells: dict[str, list[Record]] = {}
    for record in records:
        cells.setdefault(record.cell, []).append(record)
    return cells


def baseline(records: Sequence[Record]) -> list[Record]:
    """Return AdamW's runs, or without it those of the first optimizer."""
    cells = by_cell(records).values()
    return max(cells, key=lambda runs: "adamw" in (runs[0].recipe.optimizer, runs[0].label.lower()))


def goal(record: Record, baselines: Sequence[Record]) -> Point | None:
    """Return the best point of the baseline's run with the same seed."""
    same = (run for run in baselines if run.recipe.seed == record.recipe.seed)
    return next((best(run) for run in same if run.status != "unfinished"), None)


def seconds_to_baseline(record: Record, baselines: Sequence[Record]) -> float | None:
    """Return when the run first did as well as the baseline's best, if it did."""
    if (wanted := goal(record, baselines)) is None:
        return None
    good = (p for p in curve(record) if signed(record, p.value) >= signed(record, wanted.value))
    return next((round(point.seconds, 4) for point in good), None)


def quality_name(record: Record) -> str:
    if record.from_python:
        return record.monitor
    return "validation accuracy" if record.dataset["validation"] else "test accuracy"


def of_run(record: Record) -> str:
    """Say how one run ended."""
    if record.status == "diverged":
        return f"diverged in epoch {len(record.history)}"
    if record.test_accuracy is not None:
        return f"test accuracy {record.test_accuracy:.2f}% in {record.seconds:.1f} s"
    point, unit = final(record), "" if record.from_python else "%"
    quality = f"{quality_name(record)} {point.value:.4g}{unit}" if point else "done"
    return f"{quality} in {record.seconds:.1f} s"


def verdict(records: Sequence[Record]) -> str:
    """Answer in one sentence: which optimizer reached the baseline's best, and how soon?"""
    baselines = baseline(records)
    name, shares = baselines[0].label, dict[str, list[float]]()
    for run in records:
        is_rival = run.cell != baselines[0].cell and run.status != "unfinished"
        if is_rival and (wanted := goal(run, baselines)):
            seconds = seconds_to_baseline(run, baselines)
            share = math.inf if seconds is None else seconds / wanted.seconds
            shares.setdefault(run.label, []).append(share)
    if not shares:
        return f"There is no finished pair of runs to compare with {name}."
    values = [point.value for point in map(best, baselines) if point]
    unit = "" if records[0].from_python else "%"
    target = f"{name}'s best {quality_name(records[0])} ({fmean(values):.4g}{unit})"
    label, own = min(
        shares.items(), key=lambda item: (item[1].count(math.inf), fmean(item[1]), min(item[1]))
    )
    low, high, reached = min(own), max(own), len(own) - own.count(math.inf)
    if not reached:
        return f"No other optimizer reached {target}."
    if reached < len(own):
        return (
            f"The seeds' spread is too wide to tell: {label} reached {target} with {reached} of "
            f"{len(own)} seeds."
        )
    if low < 1 < high:
        return (
            f"The seeds' spread is too wide to tell: {label} reached {target} in anything from "
            f"{low:.0%} to {high:.0%} of {name}'s time."
        )
    spread = f"from {low:.0%} to {high:.0%} over {len(own)} seeds"
    spread = spread if len(own) > 1 else "with one seed, which cannot show the spread"
    return f"{label} reached {target} in {fmean(own):.0%} of {name}'s time, {spread}."
