"""A folder's `results.csv`, `report.md` and plots, made from its run records alone."""

from collections.abc import Sequence
from dataclasses import asdict

from keras_lrr._table import escaped
from keras_lrr.experiments.config import papers
from keras_lrr.experiments.reporting import outcome, plots, results, tables
from keras_lrr.experiments.storage import files
from keras_lrr.experiments.storage.folder import Folder
from keras_lrr.experiments.storage.records import Record

_COLUMNS = (
    *("optimizer", "seed", "test_accuracy", "seconds", "test_loss", "validation_accuracy"),
    *("status", "data", "model", "schedule", "epochs", "batch_size", "learning_rate"),
    *("max_learning_rate", "weight_decay", "precision", "backend", "run"),
)
_SETTINGS = ("status", "epochs", "learning_rate", "max_learning_rate", "weight_decay", "run")
_LEGEND = (
    "Figures are the mean ± sample standard deviation over the finished runs, after the last "
    "epoch. A cell that has not been run is empty."
)


def write_results(folder: Folder) -> None:
    """Write `results.csv`, with a row for every run in the folder."""
    records, path = folder.records(), folder.path / "results.csv"
    rows = [
        vars(record)
        | asdict(record.recipe)
        | {"run": record.name, "seconds": record.seconds}
        | {"validation_accuracy": record.validation_accuracy}
        for record in records
    ]
    columns: Sequence[str] = _COLUMNS
    if records[0].from_python:
        baselines = [] if records[0].is_trial else outcome.baseline(records)
        own = [results.row(record, baselines) for record in records]
        columns = list(dict.fromkeys([*(name for row in own for name in row), *_SETTINGS]))
        rows = [row | figures for row, figures in zip(rows, own, strict=True)]
    with files.unless_open(path):
        files.write_csv(path, columns, rows)


def write(folder: Folder) -> None:
    """Write the whole report: for a paper, every table that has a run in the folder."""
    write_results(folder)
    records = folder.records()
    cells = outcome.by_cell(records)
    sections = []
    for experiment in papers.experiments().values():
        run = [cell for cell in experiment.cells if cell.name in cells]
        if experiment.study == records[0].study and run:
            sections += [f"## {tables.reproduction(experiment, records, whole=True)}"]
            for panel in dict.fromkeys(cell.panel for cell in run):
                groups = {cell.label: cells[cell.name] for cell in run if cell.panel == panel}
                sections += _plot(folder, f"curves-{experiment.name}-{panel}.png", groups)
            sections += ["### Recipes", tables.recipes(run)]
    sections = sections or _study(folder, records)
    with files.unless_open(path := folder.path / "report.md"):
        files.write_text(path, "\n\n".join(["# Results", _LEGEND, *sections]) + "\n")


def _study(folder: Folder, records: list[Record]) -> list[str]:
    """Return the sections of a study that is not a paper's."""
    cells, first = outcome.by_cell(records), records[0]
    table = tables.trials(records) if first.is_trial else tables.comparison(records)
    sections = [table if first.from_python else f"## {table}"]
    if first.is_trial:
        plots.draw_trials(folder.path / "trials.png", records)
        sections += ["![Quality against rate and decay](trials.png)"]
        # More lines than colours cannot be told apart.
        ranked = sorted(
            cells.values(), key=lambda runs: (runs[0].recipe.epochs, outcome.score(runs))
        )
        longest = [
            runs for runs in ranked[-10:] if runs[0].recipe.epochs == ranked[-1][0].recipe.epochs
        ]
        groups = {runs[0].cell: runs for runs in longest}
    else:
        plots.draw_time(folder.path / "time.png", records)
        sections += [escaped(outcome.verdict(records))] * (len(cells) > 1)
        sections += ["![Quality against seconds](time.png)"]
        groups = {runs[0].label: runs for runs in cells.values()}
    return sections if first.from_python else [*sections, *_plot(folder, "curves.png", groups)]


def _plot(folder: Folder, name: str, groups: dict[str, list[Record]]) -> Sequence[str]:
    """Draw the groups that have trained at all, and return the Markdown that shows them."""
    groups = {label: runs for label, runs in groups.items() if any(run.history for run in runs)}
    if not groups:
        return []
    recipe = next(iter(groups.values()))[0].recipe
    plots.draw(folder.path / name, f"{recipe.model} on {recipe.data}", groups)
    return [f"![Loss, accuracy, learning rate and time]({name})"]
