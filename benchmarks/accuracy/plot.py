"""Validation quality against seconds, with a panel for each workload."""

import math
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.accuracy.contenders import CONTENDERS, OURS
from benchmarks.accuracy.outcome import Outcome

_COLOURS = {"adamw": "tab:blue", "tuned": "black", OURS: "tab:red"}
_METRICS = {"accuracy": "Accuracy, %", "loss": "Loss", "mse": "Mean squared error"}
_COLUMNS = 3


def draw(outcomes: list[Outcome], title: str, file: Path) -> None:
    rows = math.ceil(len(outcomes) / _COLUMNS)
    figure = Figure((10, 2.3 * rows + 0.6), layout="constrained")
    for number, outcome in enumerate(outcomes, 1):
        axes = figure.add_subplot(rows, _COLUMNS, number)
        shown = []
        for name in filter(outcome.seeds, _COLOURS):
            seconds, quality = zip(*outcome.mean_curve(name, "validation"), strict=True)
            axes.plot(seconds, quality, ".-", color=_COLOURS[name], label=CONTENDERS[name].label)
            if name != OURS:
                axes.axhline(quality[-1], color=_COLOURS[name], linestyle=":", linewidth=0.8)
            # The first points would flatten the part of the curves that decides the race.
            shown += filter(math.isfinite, quality[len(quality) // 2 :])
        margin = 0.1 * (max(shown) - min(shown)) or 1
        axes.set(title=outcome.task.title, xlabel="Seconds", ylabel=_METRICS[outcome.task.metric])
        axes.set(xlim=(0, None), ylim=(min(shown) - margin, max(shown) + margin))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(f"Validation quality against training time, with compiling ({title})")
    figure.savefig(file, dpi=90)
