"""From the recorded curves to the time at which AutoShampoo reaches a baseline's quality."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean
from typing import NamedTuple

from benchmarks.accuracy.contenders import OURS, PEERS
from benchmarks.accuracy.workloads import WORKLOADS, Workload
from keras_lrr.experiments.reporting import outcome
from keras_lrr.experiments.storage.records import Record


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
    return early * (late / early) ** ((goal - low) / (high - low))


@dataclass
class Outcome:
    """The runs of one workload on one setup."""

    workload: str
    runs: list[Record]

    @property
    def task(self) -> Workload:
        return WORKLOADS[self.workload]

    def of(self, label: str) -> list[Record]:
        return [run for run in self.runs if run.label == label]

    def finals(self, label: str, split: str) -> list[float]:
        return [run.history[-1][split] for run in self.of(label)]

    def seconds(self, label: str) -> float:
        return fmean(run.seconds for run in self.of(label))

    def share(self, baseline: str, split: str = "validation") -> Share:
        """Only the seeds in which the two took turns count."""
        seeds = {run.recipe.seed for run in self.of(baseline)}
        ours = [run for run in self.of(OURS) if run.recipe.seed in seeds]
        curve = [
            (
                fmean(p.seconds for p in points),
                outcome.signed(ours[0], fmean(p.value for p in points)),
            )
            for points in zip(*(outcome.curve(run, split) for run in ours), strict=False)
        ]
        goal = outcome.signed(ours[0], fmean(self.finals(baseline, split)))
        seconds = reach(curve, goal if math.isfinite(goal) else -math.inf)
        return Share((seconds or curve[-1][0]) / self.seconds(baseline), seconds is not None)

    def hardest_peer(self) -> str | None:
        """Return the peer against which AutoShampoo does worst on the validation split."""

        def difficulty(peer: str) -> tuple[bool, float]:
            share = self.share(peer)
            return not share.reached, share.value

        return max(filter(self.of, PEERS), key=difficulty, default=None)

    def start_up(self, label: str) -> float:
        return fmean(run.first_step_seconds or 0 for run in self.of(label))

    def step_seconds(self, label: str) -> float:
        return (self.seconds(label) - self.start_up(label)) / (self.task.steps - 1)
