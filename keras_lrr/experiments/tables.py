"""Runs as Markdown tables that also read well in a terminal."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from keras_lrr._table import markdown, spread
from keras_lrr.experiments.methods import METHODS
from keras_lrr.experiments.papers import Cell, Experiment
from keras_lrr.experiments.recipe import Recipe
from keras_lrr.experiments.records import Record


def by_cell(records: Iterable[Record]) -> dict[str, list[Record]]:
    """Group runs that differ only in their seed."""
    cells: dict[str, list[Record]] = {}
    for record in records:
        cells.setdefault(record.cell, []).append(record)
    return cells


def comparison(records: Sequence[Record]) -> str:
    """Return the table of `compare` and `train`, under a line with the settings in common."""
    rows = []
    for runs in by_cell(records).values():
        recipe, done = runs[0].recipe, _finished(runs)
        rows.append(
            {
                "Optimizer": METHODS[recipe.optimizer].label,
                "Rate": _rate(recipe),
                "Decay": _setting(recipe.weight_decay),
                "Validation %": spread([run.validation_accuracy for run in done], ".2f"),
                "Test accuracy %": spread([run.test_accuracy for run in done], ".2f"),
                "Test loss": spread([run.test_loss for run in done], ".3f"),
                "Seconds": spread([run.seconds for run in done], ".1f"),
                "Runs": str(len(done)),
                "Notes": "; ".join(_setbacks(runs)),
            }
        )
    heading = f"{recipe.model} on {recipe.data}, epochs: {recipe.epochs}"
    return f"{heading}\n\n{markdown(rows, optional=('Validation %', 'Notes'))}"


def trials(records: Sequence[Record]) -> str:
    """Return the table of `tune`: the longest runs first, and the best first among them."""
    ranked = sorted(records, key=lambda run: (-run.recipe.epochs, -(run.validation_accuracy or 0)))
    rows = [
        {
            "Rate": _rate(run.recipe),
            "Decay": _setting(run.recipe.weight_decay),
            "Epochs": str(run.recipe.epochs),
            "Validation %": spread([run.validation_accuracy], ".2f"),
            "Seconds": f"{run.seconds:.1f}",
            "Notes": "" if run.status == "finished" else run.status,
        }
        for run in ranked
    ]
    recipe = ranked[0].recipe
    heading = f"{METHODS[recipe.optimizer].label} for {recipe.model} on {recipe.data}"
    return f"{heading}\n\n{markdown(rows, optional=('Notes',))}"


def reproduction(experiment: Experiment, records: Iterable[Record], *, whole: bool) -> str:
    """Return measured figures beside published ones: the `whole` table, or only what has run."""
    stored, rows = by_cell(records), []
    for cell in experiment.cells:
        runs = stored.get(cell.name, [])
        if not (runs or whole):
            continue
        done = _finished(runs)
        rows.append(
            {
                "Data": cell.recipe.data,
                "Model": cell.recipe.model,
                "Schedule": cell.recipe.schedule,
                "Optimizer": cell.label,
                "Validation %": spread([run.validation_accuracy for run in done], ".2f"),
                "Test accuracy %": spread([run.test_accuracy for run in done], ".2f"),
                "Paper %": " ± ".join(f"{figure:.2f}" for figure in cell.accuracy),
                "Test loss": spread([run.test_loss for run in done], ".3f"),
                "Paper loss": "" if cell.loss is None else f"{cell.loss:.3f}",
                "Runs": f"{len(done)} of {max(len(runs), experiment.repeats)}" if runs else "",
                "Notes": "; ".join(_departures(cell, runs[0]) + _setbacks(runs)) if runs else "",
            }
        )
    table = markdown(rows, optional=("Validation %", "Paper %", "Paper loss", "Notes"))
    return f"{experiment.name}: {experiment.title}\n\n{table}"


def recipes(cells: Iterable[Cell]) -> str:
    """Return each cell's settings, with what the paper states apart from what we chose."""
    rows = []
    for cell in cells:
        shown = {
            name: f"{name}={value}"
            for name, value in asdict(cell.recipe).items()
            if name not in ("seed", *_unused(cell.recipe)) and value not in (None, {})
        }
        stated = [text for name, text in shown.items() if name in cell.stated]
        chosen = [text for name, text in shown.items() if name not in cell.stated]
        rows.append({"Cell": cell.name, "Stated": ", ".join(stated), "Chosen": ", ".join(chosen)})
    return markdown(rows)


def plan(runs: Iterable[tuple[str, Recipe]]) -> str:
    """Return what `--dry-run` lists."""
    return markdown(
        [
            {
                "Run": f"{cell}-seed{recipe.seed}",
                "Data": recipe.data,
                "Epochs": str(recipe.epochs),
                "Batch": str(recipe.batch_size),
                "Schedule": recipe.schedule,
                "Rate": _rate(recipe),
                "Decay": _setting(recipe.weight_decay),
            }
            for cell, recipe in runs
        ]
    )


def _unused(recipe: Recipe) -> tuple[str, ...]:
    own_warmup = recipe.schedule == "warmup-cosine" and not recipe.warmup_epochs
    return ("final_fraction",) * (recipe.schedule != "cosine") + ("warmup_epochs",) * own_warmup


def _departures(cell: Cell, run: Record) -> list[str]:
    """Say how a run differs from the recipe that stands for the paper."""
    notes, epochs, size = [], run.recipe.epochs, run.dataset
    if epochs != cell.recipe.epochs:
        change = "shortened" if epochs < cell.recipe.epochs else "lengthened"
        notes.append(f"{change}: {epochs} epochs, not {cell.recipe.epochs}")
    actual = {key: size[key] for key in cell.size} | {"train": size["train"] + size["validation"]}
    if actual != cell.size or run.recipe.data != cell.recipe.data:
        notes.append(f"other data: {run.recipe.data}")
    expected = asdict(cell.recipe.override(epochs=epochs))
    return notes + [
        f"{name}={value}"
        for name, value in asdict(run.recipe).items()
        if name not in ("data", "precision", "seed") and value != expected[name]
    ]


def _setbacks(runs: Iterable[Record]) -> list[str]:
    counts = Counter(run.status for run in runs if run.status != "finished")
    return [f"{count} {status}" for status, count in counts.items()]


def _finished(runs: Iterable[Record]) -> list[Record]:
    return [run for run in runs if run.status == "finished"]


def _rate(recipe: Recipe) -> str:
    waves = recipe.schedule == "warmup-cosine" and recipe.learning_rate is not None
    return f"{_setting(recipe.learning_rate)} to " * waves + _setting(recipe.peak_rate)


def _setting(value: float | None) -> str:
    return "the default" if value is None else f"{value:g}"
