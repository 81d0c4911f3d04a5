"""A folder's `results.csv`, `report.md` and plots, made from its run records alone."""

from collections.abc import Sequence
from dataclasses import asdict

from keras_lrr.experiments import files, papers, plots, tables
from keras_lrr.experiments.folder import Folder
from keras_lrr.experiments.methods import METHODS
from keras_lrr.experiments.records import Record

_COLUMNS = (
    *("optimizer", "seed", "test_accuracy", "seconds", "test_loss", "validation_accuracy"),
    *("status", "data", "model", "schedule", "epochs", "batch_size", "learning_rate"),
    *("max_learning_rate", "weight_decay", "precision", "backend", "run"),
)
_LEGEND = (
    "Figures are the mean ± sample standard deviation over the finished runs, after the last "
    "epoch. A cell that has not been run is empty."
)


def write_results(folder: Folder) -> None:
    """Write `results.csv`, with a row for every run in the folder."""
    rows = [
        vars(record)
        | asdict(record.recipe)
        | {
            "run": record.name,
            "seconds": record.seconds,
            "validation_accuracy": record.validation_accuracy,
        }
        for record in folder.records()
    ]
    files.write_csv(folder.path / "results.csv", _COLUMNS, rows)


def write(folder: Folder) -> None:
    """Write the whole report: for a paper, every table that has a run in the folder."""
    write_results(folder)
    records = folder.records()
    cells = tables.by_cell(records)
    sections = []
    for experiment in papers.experiments().values():
        run = [cell for cell in experiment.cells if cell.name in cells]
        if experiment.study == records[0].study and run:
            sections += [f"## {tables.reproduction(experiment, records, whole=True)}"]
            for panel in dict.fromkeys(cell.panel for cell in run):
                groups = {cell.label: cells[cell.name] for cell in run if cell.panel == panel}
                sections += _plot(folder, f"curves-{experiment.name}-{panel}.png", groups)
            sections += ["### Recipes", tables.recipes(run)]
    if records[0].study == "tune":
        longest = max(run.recipe.epochs for run in records)
        groups = {name: runs for name, runs in cells.items() if runs[0].recipe.epochs == longest}
        sections = [f"## {tables.trials(records)}", *_plot(folder, "curves.png", groups)]
    elif not sections:
        groups = {METHODS[runs[0].recipe.optimizer].label: runs for runs in cells.values()}
        sections = [f"## {tables.comparison(records)}", *_plot(folder, "curves.png", groups)]
    text = "\n\n".join(["# Results", _LEGEND, *sections])
    files.write_text(folder.path / "report.md", text + "\n")


def _plot(folder: Folder, name: str, groups: dict[str, list[Record]]) -> Sequence[str]:
    """Draw the groups that have trained at all, and return the Markdown that shows them."""
    groups = {label: runs for label, runs in groups.items() if any(run.history for run in runs)}
    if not groups:
        return []
    recipe = next(iter(groups.values()))[0].recipe
    plots.draw(folder.path / name, f"{recipe.model} on {recipe.data}", groups)
    return [f"![Loss, accuracy, learning rate and time]({name})"]
