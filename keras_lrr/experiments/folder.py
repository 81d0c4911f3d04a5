"""A results folder: one study's runs, and the report that is made from them."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from keras_lrr.experiments import records
from keras_lrr.experiments.errors import ExperimentError
from keras_lrr.experiments.records import Record

_REPORT_FILES = ("results.csv", "report.md", "curves*.png")
# Outside the papers a folder is one comparison, so its cells must agree in all of these.
_TASK = ("data", "model", "batch_size", "augmentation", "precision", "backend")
_COMMON = {
    "compare": (*_TASK, "epochs"),
    "train": (*_TASK, "epochs"),
    "tune": (*_TASK, "optimizer", "options"),
}


class Folder:
    """The runs under `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def place(self, record: Record) -> Path:
        """Return the folder of one run."""
        return self.path / "runs" / record.name

    def records(self) -> list[Record]:
        """Return the stored runs, by cell and seed."""
        stored = [records.read(file.parent) for file in self.path.glob("runs/*/run.json")]
        return sorted(stored, key=lambda record: (record.cell, record.recipe.seed))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out. The system releases the lock if this one is killed."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise ExperimentError(
                f"Another process is writing to {self.path}. Wait, or choose another --out."
            ) from None
        with lock:
            yield

    def admit(self, planned: Sequence[Record]) -> list[Record]:
        """Return `planned` with stored runs in place of their plans, if they belong together."""
        stored = self.records()
        if not stored:
            for pattern in _REPORT_FILES:
                for file in self.path.glob(pattern):
                    raise ExperimentError(f"{file} would be overwritten. Choose another --out.")
        for old in stored:
            planned = [record.following(old) for record in planned]
        for new in {record.cell: record for record in [*stored, *planned]}.values():
            for old in stored:
                if conflict := _conflict(old, new):
                    raise ExperimentError(
                        f"{self.place(old)} was run with {conflict}. Choose another --out."
                    )
        by_name = {record.name: record for record in stored}
        return [by_name.get(record.name, record) for record in planned]


def _conflict(old: Record, new: Record) -> str:
    if old.study != new.study:
        return records.differences({"study": old.study}, {"study": new.study})
    if old.cell == new.cell:
        return records.differences(old.settings, new.settings)
    settings = new.settings
    common = {name: settings[name] for name in _COMMON.get(new.study, ())}
    return records.differences(old.settings, common)
