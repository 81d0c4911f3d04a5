"""Plots of runs: their curves, their quality against time, and a search's trials."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_lrr.experiments.config import optimizers
from keras_lrr.experiments.errors import require_extra
from keras_lrr.experiments.reporting import outcome
from keras_lrr.experiments.storage import files
from keras_lrr.experiments.storage.records import Record

Axes = Any

SIZE = {"figsize": (8, 4.5), "layout": "constrained"}
_RATE_SAMPLES = 200


def new_figure(**arguments: Any) -> Any:
    return require_extra("matplotlib.figure", "A plot").Figure(**arguments)


def save(figure: Any, path: Path, dpi: int = 90) -> None:
    with files.unless_open(path), files.replacing(path) as draft:
        figure.savefig(draft, dpi=dpi)


def _plain(text: str) -> str:
    """Keep matplotlib from reading a user's text as a formula."""
    return text.replace("$", r"\$")


def against_time(axes: Axes, records: Sequence[Record], legend: bool = True) -> None:
    """Draw each run's quality against its seconds, with a line at the baseline's best."""
    lines = {}
    for index, runs in enumerate(outcome.by_cell(records).values()):
        for points in filter(None, map(outcome.curve, runs)):
            _, seconds, values = zip(*points, strict=True)
            style = {"marker": "." if len(points) <= 30 else None, "alpha": len(runs) ** -0.3}
            [lines[runs[0].label]] = axes.plot(seconds, values, color=f"C{index}", **style)
    if lines:
        _zoom(axes, skipped=0.25)
    baselines = outcome.baseline(records)
    if goals := [point.value for point in map(outcome.best, baselines) if point]:
        line = axes.axhline(np.mean(goals), color="grey", linestyle=":")
        lines[f"{baselines[0].label}'s best"] = line
    axes.set(xlabel="Seconds, with compiling", ylabel=_plain(outcome.quality_name(records[0])))
    axes.set_xlim(left=0)
    axes.grid(visible=True, alpha=0.3)
    if legend:
        axes.legend(lines.values(), list(map(_plain, lines)))


def draw_time(path: Path, records: Sequence[Record]) -> None:
    figure = new_figure(**SIZE)
    against_time(figure.subplots(), records)
    save(figure, path)


def draw_trials(path: Path, records: Sequence[Record]) -> None:
    """Draw each run's quality against its rate and against its decay."""
    figure = new_figure(figsize=(10, 4.5), layout="constrained")
    by_rate, by_decay = figure.subplots(1, 2, sharey=True)
    groups: dict[str, list[tuple[float, ...]]] = {}
    for run in records:
        if point := outcome.final(run):
            row = run.recipe.peak_rate, run.recipe.weight_decay or 0, point.value
            groups.setdefault(f"{run.label}, epochs: {run.recipe.epochs}", []).append(row)
    for rows in groups.values():
        rates, decays, values = zip(*rows, strict=True)
        by_rate.scatter(rates, values)
        by_decay.scatter(decays, values)
    name = _plain(outcome.quality_name(records[0]))
    by_rate.set(xlabel="Peak learning rate", ylabel=name, xscale="log" if groups else "linear")
    decaying = groups and all(row[1] for rows in groups.values() for row in rows)
    by_decay.set(xlabel="Weight decay", xscale="log" if decaying else "linear")
    by_rate.legend(by_rate.collections, list(map(_plain, groups)))
    save(figure, path)


def draw(path: Path, title: str, groups: Mapping[str, Sequence[Record]]) -> None:
    """Draw one line per labelled group: the mean over its seeds, in a band from least to most."""
    groups = {label: _furthest(runs) for label, runs in groups.items()}
    held_out = "Validation" if next(iter(groups.values()))[0].dataset["validation"] else "Test"
    figure = new_figure(figsize=(13, 7.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    loss, held_loss, accuracy, rate, time, gpu = figure.subplots(2, 3).flat
    for index, (label, runs) in enumerate(groups.items()):
        colour = f"C{index}"
        epochs = np.arange(1, len(runs[0].history) + 1)
        _band(loss, epochs, _column(runs, "loss"), colour, label)
        _band(held_loss, epochs, _column(runs, "held_out_loss"), colour)
        _band(accuracy, epochs, _column(runs, "held_out_accuracy"), colour)
        _band(rate, *_rates(runs[0]), colour)
        seconds = _column(runs, "seconds")
        time.barh(-index, seconds.sum(1).mean(), color=colour, alpha=0.6)
        time.text(0, -index, f"  {label}", va="center")
        _band(gpu, seconds.cumsum(1).mean(0), _column(runs, "gpu_percent"), colour)
    loss.set(title="Training loss", xlabel="Epoch")
    held_loss.set(title=f"{held_out} loss", xlabel="Epoch")
    accuracy.set(title=f"{held_out} accuracy, %", xlabel="Epoch")
    rate.set(title="Learning rate", xlabel="Epoch")
    for axes in (loss, held_loss, rate):
        if any((line.get_ydata() > 0).any() for line in axes.lines):
            axes.set_yscale("log")
    _zoom(accuracy)
    time.set(title="Time", xlabel="Seconds", yticks=[])
    gpu.set(title="GPU use, %", xlabel="Seconds", ylim=(0, 102))
    if not any(np.isfinite(line.get_ydata()).any() for line in gpu.lines):
        gpu.clear()
        gpu.set_axis_off()
    gpu.legend(*loss.get_legend_handles_labels(), loc="best" if gpu.axison else "center")
    save(figure, path, dpi=80)


def _furthest(runs: Sequence[Record]) -> list[Record]:
    """Leave out the seeds that diverged or stopped before the others."""
    reach = [(run.status == "finished", len(run.history)) for run in runs]
    return [run for run, own in zip(runs, reach, strict=True) if own == max(reach)]


def _column(runs: Sequence[Record], name: str) -> np.ndarray:
    return np.array([[epoch[name] for epoch in run.history] for run in runs], float)


def _rates(run: Record) -> tuple[np.ndarray, np.ndarray]:
    """Sample the schedule itself: one value an epoch would miss a short run's warm-up."""
    schedule = optimizers.build_schedule(run.recipe, run.steps_per_epoch)
    last = len(run.history) * run.steps_per_epoch - 1
    steps = np.unique(np.linspace(0, last, _RATE_SAMPLES, dtype="int32"))
    return (steps + 1) / run.steps_per_epoch, keras.ops.convert_to_numpy(schedule(steps))[None]


def _band(axes: Axes, x: np.ndarray, y: np.ndarray, colour: str, label: str | None = None) -> None:
    axes.plot(x, y.mean(0), color=colour, label=label, marker="." if len(x) <= 10 else None)
    if len(y) > 1:
        axes.fill_between(x, y.min(0), y.max(0), color=colour, alpha=0.15, linewidth=0)
    axes.grid(visible=True, alpha=0.3)


def _zoom(axes: Axes, skipped: float = 0.1) -> None:
    """Let the start of a long run leave the frame, so that the ends can be told apart."""
    curves = [np.asarray(line.get_ydata()) for line in axes.lines]
    later = np.concatenate([curve[int(len(curve) * skipped) :] for curve in curves])
    later = later[np.isfinite(later)]
    if len(later) and (margin := 0.1 * np.ptp(later)):
        axes.set_ylim(later.min() - margin, later.max() + margin)
