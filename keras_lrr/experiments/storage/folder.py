"""A results folder: one study's runs, and the report that is made from them."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from keras_lrr.experiments.errors import ExperimentError, require_extra
from keras_lrr.experiments.storage import records
from keras_lrr.experiments.storage.records import Record

_REPORT_FILES = ("results.csv", "report.md", "curves*.png", "time.png", "trials.png")
# Outside the papers a folder is one comparison, so its cells must agree in all of these.
_TASK = ("data", "model", "batch_size", "augmentation", "precision", "backend")
_COMMON = {
    **dict.fromkeys(("compare", "train", "python-compare"), (*_TASK, "epochs")),
    "tune": (*_TASK, "optimizer", "options"),
    "python-tune": _TASK,
}


class Folder:
    """The runs under `path`. They are read once, and after that kept in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._runs: dict[str, Record] = {}
        self._cells: dict[str, Record] = {}

    def place(self, record: Record) -> Path:
        """Return the folder of one run."""
        return self.path / "runs" / record.name

    def records(self) -> list[Record]:
        """Return the runs, by cell and seed."""
        return sorted(self._runs.values(), key=lambda record: (record.cell, record.recipe.seed))

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Read the runs, and keep other processes out until this one is done or is killed."""
        filelock = require_extra("filelock", "A results folder")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise ExperimentError(
                f"Another process is writing to {self.path}. Wait, or choose another folder."
            ) from None
        with lock:
            for file in sorted(self.path.glob("runs/*/run.json")):
                self._check(record := records.read(file.parent))
                self.add(record)
            for pattern in () if self._runs else _REPORT_FILES:
                for file in self.path.glob(pattern):
                    raise ExperimentError(
                        f"{file} would be overwritten. Choose another results folder."
                    )
            yield

    def add(self, record: Record) -> None:
        self._runs[record.name] = self._cells[record.cell] = record

    def admit(self, planned: Sequence[Record]) -> list[Record]:
        """Return `planned` with stored runs in place of their plans, if they belong together."""
        admitted = []
        for record in planned:
            for earlier in self._comparable(record):
                record = record.following(earlier)
            self._check(record)
            admitted.append(self._runs.get(record.name, record))
        return admitted

    def _comparable(self, record: Record) -> list[Record]:
        """The runs agree with each other, so one of this cell and any one other stand for all."""
        found = next(iter(self._runs.values()), None), self._cells.get(record.cell)
        return [earlier for earlier in found if earlier]

    def _check(self, new: Record) -> None:
        for old in self._comparable(new):
            settings = {"study": new.study} | new.settings
            names = settings if old.cell == new.cell else ("study", *_COMMON.get(new.study, ()))
            before = {"study": old.study} | old.settings
            if conflict := records.differences(before, {name: settings[name] for name in names}):
                raise ExperimentError(
                    f"{self.place(old)} was run with {conflict}. Choose another results folder."
                )
