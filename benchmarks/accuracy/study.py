"""The protocol: which contenders meet on a workload, and where their records are kept."""

import csv
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import keras

from benchmarks import processes
from benchmarks.accuracy import contenders, race
from benchmarks.accuracy.workloads import WORKLOADS, Splits
from keras_lrr.experiments import tune
from keras_lrr.experiments.storage import records
from keras_lrr.experiments.storage.records import Record

#: The runs, in a results folder for each setup, stage and workload.
RECORDS = Path(__file__).with_name("records")
#: The trials of AdamW's settings. A workload's best comes first.
TUNED = Path(__file__).with_name("tuned.csv")
# AdamW's default rate divided and multiplied by three, and the usual rates for fine-tuning.
_OTHER_RATES = ["AutoShampoo(3.3e-4)", "AutoShampoo(3e-3)"]
_LOW_RATES = [f"{name}({rate})" for rate in ("2e-5", "1e-4") for name in ("AdamW", "AutoShampoo")]


def trials(workload: str) -> list[dict[str, str]]:
    with TUNED.open(newline="", encoding="utf-8") as file:
        return [row for row in csv.DictReader(file) if row["workload"] == workload]


def stored(folder: Path) -> list[Record]:
    return [records.read(file.parent) for file in sorted(folder.glob("runs/*/run.json"))]


@dataclass(frozen=True)
class Study:
    """One workload's runs. Each is made once, and after that read from `root`."""

    workload: str
    data: Path
    root: Path

    @functools.cached_property
    def _splits(self) -> Splits:
        return WORKLOADS[self.workload].load(self.data)

    def _folder(self, stage: str) -> Path:
        hardware = "gpu" if WORKLOADS[self.workload].gpu else f"{len(os.sched_getaffinity(0))}-core"
        return self.root / f"{keras.backend.backend()}-{hardware}" / stage / self.workload

    def tuned(self) -> dict[str, float]:
        """Return AdamW's best settings, from the recorded trials or else from a new search."""
        if recorded := trials(self.workload):
            return {name: float(recorded[0][name]) for name in ("rate", "decay", "beta_1")}
        return processes.call(self._search)

    def _search(self) -> dict[str, float]:
        task, (rate, decay) = WORKLOADS[self.workload], WORKLOADS[self.workload].start
        best = tune(
            task.model,
            self._splits.batches(task.batch_size, task.steps + 1, seed=0),
            validation_data=self._splits.validation,
            optimizers={"AdamW": lambda steps: contenders.tuned_adamw(steps, rate, decay)},
            full_runs=True,
            epochs=race.EPOCHS,
            steps_per_epoch=task.steps // race.EPOCHS,
            monitor="val_accuracy" if task.metric == "accuracy" else "val_loss",
            out=self._folder("tune"),
            loss=task.loss(),
            metrics=["accuracy"] * (task.metric == "accuracy"),
            shuffle=False,
            validation_freq=race.EPOCHS,
        )
        found = best.get_config()
        return {
            "rate": found["learning_rate"]["config"]["learning_rate"],
            "decay": best.weight_decay,
        }

    def time(self, labels: Sequence[str], seed: int) -> None:
        self._race("time", labels, seed)

    def rates(self) -> None:
        """Train with rates that are not the default."""
        self._race("rates", _LOW_RATES if self.workload == "fine-tuning" else _OTHER_RATES, seed=1)

    def _race(self, stage: str, labels: Sequence[str], seed: int) -> None:
        folder = self._folder(stage)
        if any(record.recipe.seed == seed for record in stored(folder)):
            return
        # The first turn passes from one contender to the next with the seed.
        order = [*labels[seed % len(labels) :], *labels[: seed % len(labels)]]
        for record in race.run(WORKLOADS[self.workload], self._splits, order, self.tuned(), seed):
            # The wall time of an epoch includes the other contenders' turns.
            history = [epoch | {"seconds": epoch["training_seconds"]} for epoch in record.history]
            (record := replace(record, history=history)).write(folder / "runs" / record.name)
            quality = record.history[-1]["validation"]
            print(
                f"{self.workload}, seed {seed}, {record.label}: {quality} in {record.seconds:.0f} s"
            )
