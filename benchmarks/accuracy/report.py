"""The study's tables and plot, made from its records alone."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks import pages
from benchmarks.accuracy import outcome, records
from benchmarks.accuracy.contenders import CONTENDERS
from benchmarks.accuracy.records import Record
from benchmarks.accuracy.workloads import WORKLOADS
from keras_lrr._table import markdown, spread

Row = dict[str, str]
#: By workload, then by contender.
Ladders = dict[str, dict[str, list[outcome.Rung]]]


def _grouped(runs: Iterable[Record], *names: str) -> dict[tuple[Any, ...], list[Record]]:
    """Group runs by the named fields, in the order of the workloads and the contenders."""
    order = [*WORKLOADS, *CONTENDERS]
    groups: dict[tuple[Any, ...], list[Record]] = {}
    for run in sorted(
        runs, key=lambda r: (order.index(r["workload"]), order.index(r["contender"]))
    ):
        groups.setdefault(tuple(run[name] for name in names), []).append(run)
    return groups


def _quality(runs: list[Record], split: str = "validation") -> str:
    metric = WORKLOADS[runs[0]["workload"]].metric
    return spread([run[split][metric] for run in runs], ".3f" if metric == "loss" else ".2f")


def _names(run: Record) -> Row:
    workload, contender = WORKLOADS[run["workload"]], CONTENDERS[run["contender"]]
    return {"Workload": workload.title, "Optimizer": contender.label}


def _best(runs: list[Record]) -> Record:
    return max(runs, key=lambda run: WORKLOADS[run["workload"]].score(run["validation"]))


def _ladders(runs: list[Record]) -> Ladders:
    ladders: Ladders = {}
    for (workload, contender), alike in _grouped(runs, "workload", "contender").items():
        ladders.setdefault(workload, {})[contender] = outcome.rungs(alike, WORKLOADS[workload])
    return ladders


def _outcomes(ladders: dict[str, list[outcome.Rung]]) -> dict[str, outcome.Outcome]:
    goal = ladders["adamw"][-1].score
    return {name: outcome.reach(ladder, goal) for name, ladder in ladders.items()}


def _share(result: outcome.Outcome, base: outcome.Outcome, of: str = "seconds") -> str:
    sign = "" if result.relation == "=" or result is base else f"{result.relation} "
    return f"{sign}{getattr(result, of) / getattr(base, of):.2f}"


def _times(ladders: Ladders) -> list[Row]:
    rows = []
    for outcomes in map(_outcomes, ladders.values()):
        for result in outcomes.values():
            runs = result.rung.runs
            rows.append(
                _names(runs[0])
                | {
                    "Time / AdamW's": f"**{_share(result, outcomes['adamw'])}**",
                    "Steps / AdamW's": _share(result, outcomes["adamw"], "steps"),
                    "Run: steps": str(result.rung.steps),
                    "Seconds": spread([run["seconds"] for run in runs], ".1f"),
                    "Start-up": f"{sum(run['start_up'] for run in runs) / len(runs):.1f}",
                    "Validation": _quality(runs),
                    "Test": _quality(runs, "test"),
                }
            )
    return rows


def _settings(runs: list[Record], *, by_length: bool = False) -> list[Row]:
    rows = []
    groups = _grouped(runs, "workload", "contender", "steps").values()
    for trials in (
        sorted(groups, key=lambda g: (g[0]["workload"], g[0]["steps"])) if by_length else groups
    ):
        best = _best(trials)
        point, steps = best["point"], best["steps"]
        betas = [f"{1 - point[name]:.4g}" for name in ("1-beta_1", "1-beta_2") if name in point]
        rows.append(
            _names(best)
            | {
                "Steps": str(steps),
                "Trials": str(len(trials)),
                "Rate": f"{point['rate']:.2g}",
                "Shrinkage": f"{point['shrinkage']:.2g}",
                "Rate × decay": f"{point['shrinkage'] / steps:.1e}",
                "Betas": ", ".join(betas),
                "Validation": _quality([best]),
            }
        )
    return rows


def _changes(runs: list[Record]) -> list[Row]:
    rows: dict[tuple[str, str], Row] = {}
    titles = [WORKLOADS[name].title for [name] in _grouped(runs, "workload")]
    for group in _grouped(runs, "workload", "contender").values():
        for run in group:
            change = ", ".join(f"`{name}={value}`" for name, value in run["options"].items())
            title, label = _names(run).values()
            start = {"Optimizer": label, "Change": change or "none"} | dict.fromkeys(titles, "")
            rows.setdefault((label, change), start)[title] = (
                f"{_quality([run])} in {run['seconds']:.0f} s"
            )
    return list(rows.values())


def _guide(runs: list[Record]) -> list[Row]:
    rows = []
    for group in _grouped(runs, "workload", "contender").values():
        guided, tuned = ([run for run in group if bool(run["point"]) is x] for x in (False, True))
        if guided and tuned:
            rows.append(
                _names(group[0]) | {"By the guide": _quality(guided), "Tuned": _quality(tuned)}
            )
    return rows


def _draw(ladders: Ladders, setup: str, path: Path) -> None:
    figure = Figure(figsize=(1.5 + 3.2 * len(ladders), 3.3), layout="constrained")
    figure.suptitle(f"Time to match tuned AdamW, as a share of its own ({setup}; less is better)")
    panels = figure.subplots(1, len(ladders), sharey=True, squeeze=False)[0]
    for axes, (workload, contenders) in zip(panels, ladders.items(), strict=True):
        outcomes = _outcomes(contenders)
        for name, result in outcomes.items():
            share, missed = result.seconds / outcomes["adamw"].seconds, result.relation == ">"
            colour = "C1" if name.startswith("shampoow") else "C0"
            style = {"fill": False, "hatch": "///"} if missed else {"facecolor": colour}
            label, length = CONTENDERS[name].label, min(share, 1.6)
            axes.barh(label, length, edgecolor=colour, **style)
            axes.text(length + 0.03, label, _share(result, outcomes["adamw"]), va="center")
        axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
        axes.set(title=WORKLOADS[workload].title, xlim=(0, 2.05), xticks=[0, 0.5, 1, 1.5])
    panels[0].invert_yaxis()
    figure.supxlabel("Hatched: the longest run tried had not matched it", fontsize="small")
    figure.savefig(path, dpi=90)


def write(file: Path, docs: Path) -> None:
    """Fill the tables of time-to-accuracy.md and tuning.md, and draw the broadest setup."""
    runs = records.find(file)
    stages = {stage: group for [stage], group in _grouped(runs, "stage").items()}
    setups = _grouped(stages.get("time", []), "setup")
    ranked = sorted(setups.items(), key=lambda pair: -len(pair[1]))
    timed = {setup: _ladders(group) for [setup], group in ranked}
    tuned, lengths = stages.get("tune", []), stages.get("lengths", [])
    searched = {(run["workload"], run["contender"]) for run in lengths}
    lengths = lengths + [run for run in tuned if (run["workload"], run["contender"]) in searched]

    def table(rows: list[Row]) -> str:
        return markdown(rows, optional=("Betas",)) + "\n" if rows else ""

    times = [f"### {setup}\n\n{table(_times(ladders))}" for setup, ladders in timed.items()]
    study, guide = docs / "time-to-accuracy.md", docs / "tuning.md"
    pages.fill(study, "\n".join(times), "times")
    pages.fill(study, table(_changes(stages.get("changes", []))), "changes")
    pages.fill(study, table(_settings(tuned)), "settings")
    pages.fill(guide, table(_settings(lengths, by_length=True)), "lengths")
    pages.fill(guide, table(_guide(stages.get("guide", []))), "guide")
    for setup, ladders in list(timed.items())[:1]:
        _draw(ladders, setup, docs / "time-to-accuracy.png")
