"""The protocol: tune, set the target, then find the shortest run that reaches it."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import keras
import psutil

from benchmarks.accuracy import contenders, records, search, trial
from benchmarks.accuracy.contenders import CONTENDERS, Setting
from benchmarks.accuracy.records import Record
from benchmarks.accuracy.search import Point
from benchmarks.accuracy.workloads import WORKLOADS

TRIALS, TARGET_TRIALS, LENGTH_TRIALS = 8, 12, 4
SEEDS = (1, 2, 3)
#: The lengths to try, as fractions of the target's run.
RUNGS = (0.125, 0.175, 0.25, 0.35, 0.5, 0.7, 1.0, 1.4)
LENGTHS = (0.25, 2.0)
CHANGES = {
    "shampoow-fast": [
        {"momentum": 0},
        {"statistics_decay": 1},
        {"squared": False},
        {"statistics_interval": 10, "root_interval": 500},
        {"block_size": 32},
        {"block_size": 1152},
    ],
    "shampoow": [{"block_size": 128}],
}
_FACTORS = {"rate": 2.0, "shrinkage": 3.0}


@dataclass(frozen=True)
class Study:
    """One workload's runs. Each is made once, and after that read from `file`."""

    workload: str
    folder: Path
    file: Path

    def tune(self, contender: str) -> Point:
        """Search rate and shrinkage at half the target's length, with seed 0."""
        start = {"rate": CONTENDERS[contender].rate, "shrinkage": 1.0}
        return self._search("tune", contender, 0.5, start, _FACTORS, TRIALS)

    def target(self, contender: str = "adamw") -> Point:
        """Search on at the full length, with both betas too."""
        start = self.tune(contender) | {"1-beta_1": 0.1, "1-beta_2": 0.01}
        factors = _FACTORS | {"1-beta_1": 2.0, "1-beta_2": 4.0}
        return self._search("tune", contender, 1.0, start, factors, TARGET_TRIALS)

    def lengths(self, contender: str) -> None:
        """Search the shrinkage again for a shorter and a longer run."""
        for length in LENGTHS:
            factors = {"shrinkage": _FACTORS["shrinkage"]}
            self._search("lengths", contender, length, self.tune(contender), factors, LENGTH_TRIALS)

    def time(self, contender: str) -> None:
        """Shorten or lengthen the run until two neighbouring lengths straddle the target."""
        goal, allowed = self._repeat("adamw", self.target(), 1.0)
        if contender == "adamw":
            return
        point = self.tune(contender)
        # Where to start saves runs, and does not change which two straddle.
        ahead = self._tuned_score(contender) > self._tuned_score("adamw")
        rung, direction = RUNGS.index(0.5 if ahead else 1.0), 0
        while 0 <= rung < len(RUNGS):
            # The same rate and decay at every length.
            stretched = point | {"shrinkage": round(point["shrinkage"] * RUNGS[rung] / 0.5, 6)}
            score, seconds = self._repeat(contender, stretched, RUNGS[rung])
            move = -1 if score >= goal else 1
            if move == -direction or (move == 1 and seconds > allowed):
                return
            rung, direction = rung + move, move

    def changes(self, contender: str) -> None:
        """Change one thing about a tuned ShampooW at a time."""
        for options in [{}, *CHANGES[contender]]:
            self._run("changes", contender, self.tune(contender), 0.5, SEEDS[0], options)

    def guide(self, contender: str) -> None:
        """Set the guide's settings, an empty point, beside the tuned ones."""
        for seed in SEEDS:
            for point in ({}, self.tune(contender)):
                self._run("guide", contender, point, 0.5, seed)

    def _repeat(self, contender: str, point: Point, length: float) -> tuple[float, float]:
        runs = [self._run("time", contender, point, length, seed) for seed in SEEDS]
        return fmean(map(self._score, runs)), fmean(run["seconds"] for run in runs)

    def _tuned_score(self, contender: str) -> float:
        return self._score(self._run("tune", contender, self.tune(contender), 0.5, seed=0))

    def _score(self, run: Record) -> float:
        return WORKLOADS[self.workload].score(run["validation"])

    def _search(
        self, stage: str, contender: str, length: float, start: Point, factors: Point, trials: int
    ) -> Point:
        def score(point: Point) -> float:
            return self._score(self._run(stage, contender, point, length, seed=0))

        return search.maximise(score, start, factors, trials)

    def _run(
        self,
        stage: str,
        contender: str,
        point: Point,
        length: float,
        seed: int,
        options: dict[str, Any] | None = None,
    ) -> Record:
        task = WORKLOADS[self.workload]
        steps = round(length * task.steps)
        key = {"stage": stage, "workload": self.workload, "contender": contender}
        key |= {"point": point, "steps": steps, "seed": seed}
        key |= {} if options is None else {"options": options}
        key |= {"setup": _setup(task.gpu)} if stage == "time" else {}
        for record in records.find(self.file, **key):
            return record

        def make(weights: int) -> Any:
            setting = Setting(point, steps, task.gpu, options or {}, weights)
            return (
                CONTENDERS[contender].make(setting)
                if point
                else contenders.guided(contender, setting)
            )

        record = key | trial.run(self.folder, self.workload, make, steps, seed, tested=seed > 0)
        records.add(self.file, record)
        print(*record.values(), flush=True)
        return record


def _setup(gpu: bool) -> str:
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    hardware = "GPU" if gpu else f"{cores} {'core' if cores == 1 else 'cores'}"
    return f"{keras.backend.backend()}, {hardware}"
