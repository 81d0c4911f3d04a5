"""From the recorded curves to the time at which AutoShampoo reaches a baseline's quality."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean
from typing import NamedTuple

from benchmarks.accuracy.contenders import OURS, PEERS
from benchmarks.accuracy.race import Checkpoint
from benchmarks.accuracy.records import Record
from benchmarks.accuracy.workloads import WORKLOADS, Workload


class Share(NamedTuple):
    """AutoShampoo's time as a share of a baseline's."""

    value: float
    #: False if the quality was never reached. The value is then that of the whole run.
    reached: bool = True

    def __str__(self) -> str:
        return f"{self.value:.2f}" if self.reached else f"> {self.value:.2f}"


def mean_share(shares: Sequence[Share]) -> Share:
    """The geometric mean, which is a lower bound if any share is."""
    return Share(geometric_mean(s.value for s in shares), all(s.reached for s in shares))


def reach(curve: Sequence[tuple[float, float]], goal: float) -> float | None:
    """The seconds at which a curve of (seconds, score) first reaches `goal`, if it does."""
    first = next((i for i, (_, score) in enumerate(curve) if score >= goal), None)
    if not first:
        return None if first is None else curve[0][0]
    (early, low), (late, high) = curve[first - 1 : first + 1]
    part = (goal - low) / (high - low) if math.isfinite(low) else 1
    return early * (late / early) ** part


@dataclass
class Outcome:
    """The runs of one workload on one setup."""

    workload: str
    runs: list[Record]

    @property
    def task(self) -> Workload:
        return WORKLOADS[self.workload]

    def seeds(self, contender: str) -> set[int]:
        return {run["seed"] for run in self.runs if run["contender"] == contender}

    def curves(self, contender: str, seeds: set[int] | None = None) -> list[list[Checkpoint]]:
        runs = [run for run in self.runs if run["contender"] == contender]
        chosen = [run for run in runs if seeds is None or run["seed"] in seeds]
        return [[Checkpoint(*point) for point in run["curve"]] for run in chosen]

    def finals(self, contender: str, field: str) -> list[float]:
        """Each seed's last value of a checkpoint's field."""
        return [getattr(curve[-1], field) for curve in self.curves(contender)]

    def mean_curve(
        self, contender: str, split: str, seeds: set[int] | None = None
    ) -> list[tuple[float, float]]:
        """Seconds and quality, averaged over seeds, at the checkpoints that all of them scored."""
        return [
            (fmean(point.seconds for point in points), fmean(getattr(p, split) for p in points))
            for points in zip(*self.curves(contender, seeds), strict=False)
            if all(getattr(point, split) is not None for point in points)
        ]

    def share(self, baseline: str, split: str = "validation") -> Share:
        """Only the seeds in which the two took turns count."""
        ours = self.mean_curve(OURS, split, self.seeds(baseline))
        goal, allowed = (fmean(self.finals(baseline, field)) for field in (split, "seconds"))
        score = self.task.score
        seconds = reach([(at, score(quality)) for at, quality in ours], score(goal))
        return Share((seconds or ours[-1][0]) / allowed, seconds is not None)

    def hardest_peer(self) -> str | None:
        """The peer against which AutoShampoo does worst on the validation split."""

        def difficulty(peer: str) -> tuple[bool, float]:
            share = self.share(peer)
            return not share.reached, share.value

        return max(filter(self.seeds, PEERS), key=difficulty, default=None)

    def start_up(self, contender: str) -> float:
        return fmean(curve[0].seconds for curve in self.curves(contender))

    def step_seconds(self, contender: str) -> float:
        ends = [(curve[0], curve[-1]) for curve in self.curves(contender)]
        return fmean((last.seconds - first.seconds) / (last.step - 1) for first, last in ends)


def by_setup(runs: list[Record], stage: str = "time") -> dict[str, list[Outcome]]:
    """The outcomes of each setup, with TensorFlow's first, and workloads in their usual order."""
    runs = [run for run in runs if run["stage"] == stage]
    setups = sorted({run["setup"] for run in runs}, key=lambda s: ("tensorflow" not in s, s))
    return {
        setup: [
            Outcome(workload, found)
            for workload in WORKLOADS
            if (found := [r for r in runs if (r["setup"], r["workload"]) == (setup, workload)])
        ]
        for setup in setups
    }
