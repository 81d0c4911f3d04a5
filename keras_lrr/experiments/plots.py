"""The curves of a group of runs as one PNG."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from keras_lrr.experiments import files, methods
from keras_lrr.experiments.records import Record

_RATE_SAMPLES = 200


def draw(path: Path, title: str, groups: Mapping[str, Sequence[Record]]) -> None:
    """Draw one line per labelled group: the mean over its seeds, in a band from least to most."""
    groups = {label: _furthest(runs) for label, runs in groups.items()}
    held_out = "Validation" if next(iter(groups.values()))[0].dataset["validation"] else "Test"
    figure = Figure(figsize=(13, 7.5), layout="constrained")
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
    with files.replacing(path) as draft:
        figure.savefig(draft, dpi=80)


def _furthest(runs: Sequence[Record]) -> list[Record]:
    """Leave out the seeds that diverged or stopped before the others."""
    reach = [(run.status == "finished", len(run.history)) for run in runs]
    return [run for run, own in zip(runs, reach, strict=True) if own == max(reach)]


def _column(runs: Sequence[Record], name: str) -> np.ndarray:
    return np.array([[epoch[name] for epoch in run.history] for run in runs], float)


def _rates(run: Record) -> tuple[np.ndarray, np.ndarray]:
    """Sample the schedule itself: one value an epoch would miss a short run's warm-up."""
    schedule = methods.build_schedule(run.recipe, run.steps_per_epoch)
    last = len(run.history) * run.steps_per_epoch - 1
    steps = np.unique(np.linspace(0, last, _RATE_SAMPLES, dtype=int))
    return (steps + 1) / run.steps_per_epoch, np.array([[float(schedule(int(s))) for s in steps]])


def _band(axes: Axes, x: np.ndarray, y: np.ndarray, colour: str, label: str | None = None) -> None:
    axes.plot(x, y.mean(0), color=colour, label=label, marker="." if len(x) <= 10 else None)
    if len(y) > 1:
        axes.fill_between(x, y.min(0), y.max(0), color=colour, alpha=0.15, linewidth=0)
    axes.grid(visible=True, alpha=0.3)


def _zoom(axes: Axes) -> None:
    """Let the first tenth of a long run leave the frame, so that the ends can be told apart."""
    curves = [np.asarray(line.get_ydata()) for line in axes.lines]
    later = np.concatenate([curve[len(curve) // 10 :] for curve in curves])
    later = later[np.isfinite(later)]
    if len(later) and (margin := 0.1 * np.ptp(later)):
        axes.set_ylim(later.min() - margin, later.max() + margin)
