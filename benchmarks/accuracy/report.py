"""The tables of docs/time-to-accuracy.md, made from the records."""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from benchmarks import pages
from benchmarks.accuracy import contenders, outcome, plot, records
from benchmarks.accuracy.contenders import CONTENDERS, OURS
from benchmarks.accuracy.outcome import Outcome
from benchmarks.accuracy.records import Record
from benchmarks.accuracy.workloads import HELD_OUT, WORKLOADS
from keras_lrr._table import markdown, spread

Row = dict[str, str]
_FORMS = {"accuracy": ".2f", "loss": ".3f", "mse": "#.3g"}


def _title(workload: str) -> str:
    return WORKLOADS[workload].title + (" (held out)" if workload in HELD_OUT else "")


def _table(rows: list[Row]) -> str:
    names = dict.fromkeys((name for row in rows for name in row), "")
    return markdown([names | row for row in rows], optional=list(names)) + "\n" if rows else ""


def _for_each_setup(runs: list[Record], rows: Callable[[list[Outcome]], list[Row]]) -> str:
    setups = outcome.by_setup(runs).items()
    return "\n".join(f"**{setup}**\n\n{_table(rows(outcomes))}" for setup, outcomes in setups)


def _time_rows(outcomes: list[Outcome]) -> list[Row]:
    rows, shares = [], {}
    for each in outcomes:
        if not (each.seeds(OURS) and each.seeds("adamw")):
            continue
        row = {"Workload": _title(each.workload), "Seeds": str(len(each.seeds(OURS)))}
        row["AdamW(), s"] = f"{fmean(each.finals('adamw', 'seconds')):.0f}"
        baselines = {"AdamW()": "adamw", "Tuned": "tuned", "Peer": each.hardest_peer()}
        for column, name in baselines.items():
            if name and each.seeds(name):
                pair = [each.share(name, split) for split in ("validation", "test")]
                shares.setdefault(column, []).append(pair)
                row[column] = "{} ({})".format(*pair)
        if peer := baselines["Peer"]:
            row["Which peer"] = CONTENDERS[peer].label.removesuffix("()")
        row["Start-up, s"] = f"{each.start_up(OURS) - each.start_up('adamw'):+.1f}"
        row["Step"] = f"{each.step_seconds(OURS) / each.step_seconds('adamw'):.2f}"
        rows.append(row)
    means = {
        column: "{} ({})".format(*map(outcome.mean_share, zip(*pairs, strict=True)))
        for column, pairs in shares.items()
    }
    return [*rows, {"Workload": "Geometric mean"} | means]


def _quality(each: Outcome, name: str) -> str:
    form = _FORMS[each.task.metric]
    test = format(fmean(each.finals(name, "test")), form)
    return f"{spread(each.finals(name, 'validation'), form)} ({test})"


def _quality_rows(outcomes: list[Outcome]) -> list[Row]:
    names = [OURS, *(name for name in CONTENDERS if name != OURS)]
    return [
        {"Workload": _title(each.workload)}
        | {CONTENDERS[name].label: _quality(each, name) for name in filter(each.seeds, names)}
        for each in outcomes
    ]


def times(runs: list[Record]) -> str:
    return _for_each_setup(runs, _time_rows)


def _rates(runs: list[Record]) -> str:
    rows = []
    for setup, outcomes in outcome.by_setup(runs, "rates").items():
        for each in outcomes:
            beside = {"stage": "time", "setup": setup, "workload": each.workload, "seed": 1}
            defaults = [run for run in runs if beside.items() <= run.items()]
            both = Outcome(each.workload, defaults + each.runs)
            names = filter(both.seeds, ["adamw", OURS, *(run["contender"] for run in each.runs)])
            cells = {contenders.named(name).label: _quality(both, name) for name in names}
            rows.append({"Workload": _title(each.workload), "Setup": setup} | cells)
    # Fine-tuning has rates of its own, and so a table of its own.
    kinds = dict.fromkeys(tuple(row) for row in rows)
    return "\n".join(_table([row for row in rows if tuple(row) == kind]) for kind in kinds)


def _settings(runs: list[Record]) -> str:
    rows = []
    for name, task in WORKLOADS.items():
        if trials := [run for run in runs if (run["stage"], run["workload"]) == ("tune", name)]:
            point = max(trials, key=lambda run: task.score(run["validation"]))["point"]
            decay = point["shrinkage"] / point["rate"] / task.steps
            row = {"Workload": task.title, "Batch": task.batch_size, "Steps": f"{task.steps:,}"}
            row |= {"Trials": len(trials), "Rate": point["rate"], "Decay": f"{decay:.2g}"}
            row |= {"β₁": point.get("beta_1", 0.9)}
            rows.append({column: str(value) for column, value in row.items()})
    return _table(rows)


def write(file: Path, docs: Path) -> None:
    """Fill the page's tables, and plot the first setup."""
    runs, page = records.find(file), docs / "time-to-accuracy.md"
    pages.fill(page, times(runs), "times")
    pages.fill(page, _for_each_setup(runs, _quality_rows), "quality")
    pages.fill(page, _rates(runs), "rates")
    pages.fill(page, _settings(runs), "settings")
    for setup, outcomes in list(outcome.by_setup(runs).items())[:1]:
        plot.draw(outcomes, setup, docs / "time-to-accuracy.png")
