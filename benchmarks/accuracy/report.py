"""The study's tables and plot."""

import math
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from benchmarks import pages
from benchmarks.accuracy import study
from benchmarks.accuracy.contenders import ADAMW, ALL, OURS, TUNED
from benchmarks.accuracy.outcome import Outcome, Share, mean_share
from benchmarks.accuracy.workloads import HELD_OUT, WORKLOADS
from keras_lrr._table import markdown, spread
from keras_lrr.experiments.reporting import plots

Row = dict[str, str]

_FORMS = {"accuracy": ".2f", "loss": ".3f", "mse": ".3g"}
_METRICS = {"accuracy": "Accuracy, %", "loss": "Loss", "mse": "Mean squared error"}


def _setups(root: Path) -> dict[str, list[Outcome]]:
    """Return each setup's outcomes, with those of earlier releases last."""
    folders = sorted(root.glob("*"), key=lambda path: ("before" in path.name, path.name))
    return {
        folder.name.replace("-", ", ", 1).replace("-", " "): [
            Outcome(name, runs + study.stored(folder / "rates" / name))
            for name in WORKLOADS
            if (runs := study.stored(folder / "time" / name))
        ]
        for folder in folders
    }


def _tables(root: Path, rows_of: Callable[[list[Outcome]], list[Row]]) -> str:
    parts = []
    for setup, outcomes in _setups(root).items():
        if rows := rows_of(outcomes):
            columns = dict.fromkeys((name for row in rows for name in row), "")
            parts.append(f"**{setup}**\n\n{markdown([columns | row for row in rows])}\n")
    return "\n".join(parts)


def _title(each: Outcome) -> Row:
    return {"Workload": each.task.title + " (held out)" * (each.workload in HELD_OUT)}


def _time_rows(outcomes: list[Outcome]) -> list[Row]:
    rows, shares = [], dict[str, list[list[Share]]]()
    for each in (each for each in outcomes if each.of(OURS) and each.of(ADAMW)):
        row = _title(each) | {"Seeds": str(len(each.of(OURS)))}
        row["AdamW(), s"] = f"{each.seconds(ADAMW):.0f}"
        for column, label in {ADAMW: ADAMW, "Tuned": TUNED, "Peer": each.hardest_peer()}.items():
            if label and each.of(label):
                pair = [each.share(label, split) for split in ("validation", "test")]
                shares.setdefault(column, []).append(pair)
                row[column] = "{} ({})".format(*pair)
        if peer := each.hardest_peer():
            row["Which peer"] = peer.removesuffix("()")
        row["Start-up, s"] = f"{each.start_up(OURS) - each.start_up(ADAMW):+.1f}"
        rows.append(row | {"Step": f"{each.step_seconds(OURS) / each.step_seconds(ADAMW):.2f}"})
    means = {
        column: "{} ({})".format(*map(mean_share, zip(*pairs, strict=True)))
        for column, pairs in shares.items()
    }
    return [*rows, {"Workload": "Geometric mean"} | means]


def _qualities(each: Outcome, labels: list[str]) -> Row:
    form = _FORMS[each.task.metric]
    return _title(each) | {
        label: f"{spread(each.finals(label, 'validation'), form)} "
        f"({fmean(each.finals(label, 'test')):{form}})"
        for label in labels
    }


def _quality_rows(outcomes: list[Outcome]) -> list[Row]:
    return [_qualities(each, list(filter(each.of, ALL))) for each in outcomes]


def _rate_rows(outcomes: list[Outcome]) -> list[Row]:
    others = [sorted({run.label for run in each.runs}.difference(ALL)) for each in outcomes]
    return [_qualities(*pair) for pair in zip(outcomes, others, strict=True) if pair[1]]


def _settings() -> str:
    rows = [
        {"Workload": task.title, "Batch": str(task.batch_size), "Steps": f"{task.steps:,}"}
        | {"Trials": str(len(trials)), "Rate": trials[0]["rate"]}
        | {"Decay": f"{float(trials[0]['decay']):.2g}", "β₁": trials[0]["beta_1"]}
        for name, task in WORKLOADS.items()
        if (trials := study.trials(name))
    ]
    return markdown(rows) + "\n"


def times(root: Path) -> str:
    return _tables(root, _time_rows)


def write(root: Path, docs: Path) -> None:
    """Fill the page's tables, and plot the first setup."""
    page = docs / "time-to-accuracy.md"
    pages.fill(page, times(root), "times")
    pages.fill(page, _tables(root, _quality_rows), "quality")
    pages.fill(page, _tables(root, _rate_rows), "rates")
    pages.fill(page, _settings(), "settings")
    for setup, outcomes in list(_setups(root).items())[:1]:
        rows = math.ceil(len(outcomes) / 3)
        figure = plots.new_figure(figsize=(10, 2.3 * rows + 0.6), layout="constrained")
        figure.suptitle(f"Validation quality against training time, a line for each seed ({setup})")
        for number, each in enumerate(outcomes, 1):
            runs = [run for label in (ADAMW, OURS, TUNED) for run in each.of(label)]
            axes = figure.add_subplot(rows, 3, number)
            # The transformer's curves leave room for the legend.
            plots.against_time(axes, runs, legend=number == min(2, len(outcomes)))
            axes.set(title=each.task.title, ylabel=_METRICS[each.task.metric])
        plots.save(figure, docs / "time-to-accuracy.png")
