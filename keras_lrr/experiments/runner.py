"""Carrying out runs: the one path behind the command, the Python functions and the benchmarks."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

from keras_lrr.experiments.config.recipe import Recipe
from keras_lrr.experiments.errors import ExperimentError, require_extra
from keras_lrr.experiments.reporting import outcome, report
from keras_lrr.experiments.reporting.progress import Progress
from keras_lrr.experiments.storage.folder import Folder
from keras_lrr.experiments.storage.records import Record, differences
from keras_lrr.experiments.training import loop
from keras_lrr.experiments.training.devices import Devices
from keras_lrr.experiments.training.task import Task

#: A run's cell and its recipe.
Plan = Sequence[tuple[str, Recipe]]


class Runner(contextlib.ExitStack):
    """Trains a study's runs. It holds the folder `out` from its first run until it is closed.

    Attributes:
        trainer: The training loop. A search replaces it with one that reuses its model.
    """

    def __init__(
        self,
        study: str,
        task_of: Callable[[Recipe], Task],
        devices: Devices,
        out: Path | None,
        verbose: bool = True,
    ) -> None:
        super().__init__()
        for module in ("filelock", "matplotlib.figure", "psutil") if out else ():
            require_extra(module, "A results folder")
        self._study, self._task_of, self._devices, self._verbose = study, task_of, devices, verbose
        self._folder, self._is_open = Folder(out) if out else None, False
        self.trainer = loop.Trainer()

    def planned(self, cell: str, recipe: Recipe) -> Record:
        """Fill in what the recipe leaves to the data and the hardware, and check the rest."""
        return self._task_of(recipe).plan(self._study, cell, recipe)

    def run(self, plan: Plan, title: str | None = None) -> list[Record]:
        """Train each run that the folder does not hold yet.

        The data, the models, the optimizers' arguments and the folder are all checked first.
        """
        runs, folder = [self.planned(cell, recipe) for cell, recipe in plan], self._folder
        if folder:
            admitted = self._devices.ask_leader(
                lambda: list(map(asdict, self._admit(folder, runs)))
            )
            runs = _agreed(list(map(Record.from_dict, admitted)), runs)
        waiting = {run.cell for run in runs if run.status == "unfinished"}
        if self._study.endswith("compare") and len(waiting) > 1 and self._devices.processes == 1:
            loop.warm_up()
        for number, (record, (_, recipe)) in enumerate(zip(runs, plan, strict=True), 1):
            progress = Progress(
                f"[{title or f'{number}/{len(runs)}'}] {record.name}", self._verbose
            )
            if record.status != "unfinished":
                progress.show(f"kept from before, {outcome.of_run(record)}", stays=True)
                continue
            progress.show("starting", patience=0)
            place = folder.place(record) if folder else None
            self.trainer.train(record, self._task_of(recipe), place, progress.show)
            progress.show(outcome.of_run(record), stays=True)
            if folder and self._devices.leads:
                folder.add(record)
                # A search has many short runs, so its table waits for the end.
                if not record.is_trial:
                    report.write_results(folder)
        return runs

    def report(self) -> None:
        """Write the tables and plots of the whole folder."""
        if self._folder and self._devices.leads:
            report.write(self._folder)

    def _admit(self, folder: Folder, runs: list[Record]) -> list[Record]:
        if not self._is_open:
            self.enter_context(folder.opened())
            self._is_open = True
        return folder.admit(runs)


def _agreed(theirs: list[Record], runs: list[Record]) -> list[Record]:
    """Return the leading process's runs, which the others must have planned alike."""
    if [record.name for record in theirs] != [record.name for record in runs]:
        raise ExperimentError("Process 0 has other runs. Give every process the same command.")
    for leading, own in zip(theirs, runs, strict=True):
        if conflict := differences(leading.settings, own.following(leading).settings):
            raise ExperimentError(f"Process 0 has {conflict}. Give every process the same.")
    return theirs
