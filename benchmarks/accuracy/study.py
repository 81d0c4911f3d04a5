"""The protocol: which contenders meet on a workload, and the records of their runs."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import keras

from benchmarks.accuracy import race, records, tuning
from benchmarks.accuracy.contenders import CONTENDERS, OURS
from benchmarks.accuracy.search import Point
from benchmarks.accuracy.workloads import WORKLOADS, Splits

#: AdamW's default rate divided and multiplied by three, and the usual rates for fine-tuning.
_OTHER_RATES = [f"{OURS}@3.3e-4", f"{OURS}@3e-3"]
_FINE_TUNING_RATES = [f"{name}@{rate}" for rate in ("2e-5", "1e-4") for name in ("adamw", OURS)]


def available() -> list[str]:
    """The contenders that run on this backend."""
    return [name for name in CONTENDERS if name != "soap" or keras.backend.backend() == "torch"]


@dataclass(frozen=True)
class Study:
    """One workload's runs. Each is made once, and after that read from `file`."""

    workload: str
    folder: Path
    file: Path

    @functools.cached_property
    def _splits(self) -> Splits:
        return WORKLOADS[self.workload].load(self.folder)

    def tune(self) -> Point:
        work = functools.partial(tuning.tune, self.workload, self.folder, self.file)
        return race.reply(race.in_a_process(lambda pipe: pipe.send(work())))

    def time(self, names: Sequence[str], seed: int) -> None:
        self._race("time", names, seed)

    def rates(self) -> None:
        """Train with rates that are not the default."""
        names = _FINE_TUNING_RATES if self.workload == "fine-tuning" else _OTHER_RATES
        self._race("rates", names, seed=1)

    def _race(self, stage: str, names: Sequence[str], seed: int) -> None:
        task = WORKLOADS[self.workload]
        cores = len(os.sched_getaffinity(0))
        hardware = "GPU" if task.gpu else f"{cores} {'core' if cores == 1 else 'cores'}"
        setup = f"{keras.backend.backend()}, {hardware}"
        key = {"stage": stage, "workload": self.workload, "setup": setup, "seed": seed}
        if records.find(self.file, **key):
            return
        # The first turn passes from one contender to the next with the seed.
        order = [*names[seed % len(names) :], *names[: seed % len(names)]]
        curves = race.run(task, self._splits, order, self.tune(), seed)
        records.add(self.file, *(key | {"contender": n, "curve": curves[n]} for n in names))
        ends = (f"{n} {curves[n][-1].validation} in {curves[n][-1].seconds:.0f} s" for n in names)
        print(f"{self.workload}, {setup}, seed {seed}:", "; ".join(ends), flush=True)
