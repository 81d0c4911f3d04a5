"""From timed runs at several lengths to the time that reaches the target."""

import math
from statistics import fmean
from typing import NamedTuple

from benchmarks.accuracy.records import Record
from benchmarks.accuracy.workloads import Workload


class Rung(NamedTuple):
    """The seeds of one contender at one length."""

    steps: int
    seconds: float
    score: float
    runs: list[Record]


class Outcome(NamedTuple):
    #: "=" between two rungs, "≤" if the shortest run reached the target, ">" if none did.
    relation: str
    seconds: float
    steps: float
    #: The shortest that reached the target, or else the longest.
    rung: Rung


def rungs(runs: list[Record], workload: Workload) -> list[Rung]:
    """Return the means over seeds, from the shortest length on."""
    found = []
    for steps in sorted({run["steps"] for run in runs}):
        alike = [run for run in runs if run["steps"] == steps]
        score = fmean(workload.score(run["validation"]) for run in alike)
        found.append(Rung(steps, fmean(run["seconds"] for run in alike), score, alike))
    return found


def reach(ladder: list[Rung], goal: float) -> Outcome:
    """Interpolate between the two lengths that straddle the goal, in the logarithm of time."""
    first = next((i for i, rung in enumerate(ladder) if rung.score >= goal), None)
    if not first:
        relation, rung = (">", ladder[-1]) if first is None else ("≤", ladder[0])
        return Outcome(relation, rung.seconds, rung.steps, rung)
    short, long = ladder[first - 1 : first + 1]
    share = (goal - short.score) / (long.score - short.score) if math.isfinite(short.score) else 1
    seconds = short.seconds * (long.seconds / short.seconds) ** share
    return Outcome("=", seconds, short.steps * (long.steps / short.steps) ** share, long)
