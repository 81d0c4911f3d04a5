"""Runs as Markdown tables that also read well in a terminal."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict

import numpy as np

from keras_lrr._table import escaped, markdown, spread
from keras_lrr.experiments.config.papers import Cell, Experiment
from keras_lrr.experiments.config.recipe import Recipe
from keras_lrr.experiments.reporting import outcome
from keras_lrr.experiments.reporting.outcome import by_cell
from keras_lrr.experiments.storage.records import Record


def comparison(records: Sequence[Record]) -> str:
    """Return the table of `compare` and `train`: a row for each optimizer, over its seeds."""
    rows, baselines, cells = [], outcome.baseline(records), by_cell(records)
    race = f"Seconds to {baselines[0].label}'s best"
    # A metric with a figure for each class stays out of the table.
    last = {name: x for run in records for epoch in run.history[-1:] for name, x in epoch.items()}
    names = [name for name, x in last.items() if name.startswith("val_") and not np.ndim(x)]
    for runs in cells.values():
        recipe, done = runs[0].recipe, _finished(runs)
        row = {"Optimizer": runs[0].label}
        if runs[0].from_python:
            row |= {n: spread([run.history[-1].get(n) for run in done], "#.4g") for n in names}
        else:
            row |= {"Rate": _rate(recipe), "Decay": _setting(recipe.weight_decay)} | _scores(done)
        times = [outcome.seconds_to_baseline(run, baselines) for run in done]
        reached = f" ({len(times) - times.count(None)} of {len(times)})" if None in times else ""
        best = [point.epoch for point in map(outcome.best, done) if point]
        row["Best epoch"] = spread(best, ".3g") if len(cells) > 1 else ""
        row["Seconds"] = spread([run.seconds for run in done], ".1f")
        row[race] = (
            "" if len(cells) == 1 else spread(times, ".1f") + reached if any(times) else "never"
        )
        rows.append(row | {"Runs": str(len(done)), "Notes": "; ".join(_setbacks(runs))})
    table = markdown(rows, optional=("Validation %", "Best epoch", race, "Notes"))
    heading = escaped(f"{recipe.model} on {recipe.data}, epochs: {recipe.epochs}")
    return table if records[0].from_python else f"{heading}\n\n{table}"


def _scores(runs: Sequence[Record]) -> dict[str, str]:
    return {
        "Validation %": spread([run.validation_accuracy for run in runs], ".2f"),
        "Test accuracy %": spread([run.test_accuracy for run in runs], ".2f"),
        "Test loss": spread([run.test_loss for run in runs], ".3f"),
    }


def trials(records: Sequence[Record]) -> str:
    """Return the table of `tune`: the longest runs first, and the best first among them."""
    first, cells = records[0], by_cell(records).values()
    name, form = (first.monitor, "#.4g") if first.from_python else ("Validation %", ".2f")
    rows = [
        {
            "Optimizer": runs[0].label if first.from_python else "",
            "Rate": _rate(runs[0].recipe),
            "Decay": _setting(runs[0].recipe.weight_decay),
            "Epochs": str(runs[0].recipe.epochs),
            name: spread([point.value for point in map(outcome.final, runs) if point], form),
            "Seconds": spread([run.seconds for run in runs], ".1f"),
            "Notes": "; ".join(_setbacks(runs)),
        }
        for runs in sorted(cells, key=lambda runs: (-runs[0].recipe.epochs, -outcome.score(runs)))
    ]
    table = markdown(rows, optional=("Optimizer", "Notes"))
    heading = escaped(f"{first.label} for {first.recipe.model} on {first.recipe.data}")
    return table if first.from_python else f"{heading}\n\n{table}"


def reproduction(experiment: Experiment, records: Iterable[Record], *, whole: bool) -> str:
    """Return measured figures beside published ones: the `whole` table, or only what has run."""
    stored, rows = by_cell(records), []
    for cell in experiment.cells:
        runs = stored.get(cell.name, [])
        if not (runs or whole):
            continue
        scores = _scores(done := _finished(runs))
        rows.append(
            {
                "Data": cell.recipe.data,
                "Model": cell.recipe.model,
                "Schedule": cell.recipe.schedule,
                "Optimizer": cell.label,
                "Validation %": scores["Validation %"],
                "Test accuracy %": scores["Test accuracy %"],
                "Paper %": " ± ".join(f"{figure:.2f}" for figure in cell.accuracy),
                "Test loss": scores["Test loss"],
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
