"""The papers' experiments, read from the TOML files beside this one."""

import functools
import tomllib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

from keras_lrr.experiments.config.recipe import Recipe
from keras_lrr.experiments.errors import ExperimentError, require_known

#: The papers. Their recipes state every setting, so the tuning guide has no say.
STUDIES = ("lrr", "wuc")


@dataclass(frozen=True)
class Cell:
    """One entry of a paper's table.

    Attributes:
        name: The same in every table that has this entry, so they share its runs.
        panel: What the cells that are drawn together have in common.
        stated: The settings that the paper gives. The rest of `recipe` is our choice.
        size: The real data set's input shape, classes and numbers of images.
        accuracy: The published mean, then the standard deviation if given. It may be empty.
    """

    name: str
    label: str
    panel: str
    recipe: Recipe
    stated: frozenset[str]
    size: dict[str, Any]
    accuracy: tuple[float, ...]
    loss: float | None


@dataclass(frozen=True)
class Experiment:
    """A table or figure. `study` names its paper, and `repeats` is the number of seeds."""

    name: str
    study: str
    title: str
    repeats: int
    cells: tuple[Cell, ...]

    def plan(
        self, filters: Mapping[str, Collection[str]], seeds: int | None, changes: dict[str, Any]
    ) -> list[tuple[str, Recipe]]:
        """Return the runs that pass the filters, every cell's first seed before any second."""
        cells = list(self.cells)
        for setting, wanted in filters.items():
            known = dict.fromkeys(getattr(cell.recipe, setting) for cell in self.cells)
            for name in wanted:
                require_known(f"{setting} in {self.name}:", name, known)
            cells = [cell for cell in cells if getattr(cell.recipe, setting) in wanted]
        if not cells:
            raise ExperimentError(f"No run of {self.name} passes all filters. Try --dry-run alone.")
        sources = dict.fromkeys(cell.recipe.data for cell in cells)
        if "data" in changes and len(sources) > 1:
            raise ExperimentError(
                f"--data stands in for one data set. Add --datasets with: {' or '.join(sources)}."
            )
        return [
            (cell.name, _changed(cell, changes).override(seed=seed))
            for seed in range(seeds or self.repeats)
            for cell in cells
        ]


def _changed(cell: Cell, changes: dict[str, Any]) -> Recipe:
    if "data" in changes:
        # Other data may be smaller than the paper's validation split, so keep its proportion.
        changes = {"validation": cell.recipe.validation / cell.size["train"]} | changes
    return cell.recipe.override(**changes)


@functools.cache
def experiments() -> dict[str, Experiment]:
    """Return every experiment by name."""
    found = {}
    for study in STUDIES:
        paper = tomllib.loads((resources.files(__name__) / f"{study}.toml").read_text("utf-8"))
        for name, entry in paper["experiments"].items():
            cells = tuple(cell for table in entry["tables"] for cell in _cells(paper, table))
            repeats = (entry.get("stated") or entry["chosen"])["repeats"]
            found[name] = Experiment(name, study, entry["title"], repeats, cells)
    return found


def _cells(paper: dict[str, Any], table: dict[str, Any]) -> Iterator[Cell]:
    for index, column in enumerate(table["columns"]):
        for row, figures in table["accuracy"].items():
            used = {*table["parts"], column, row}
            names = [name for name in paper["parts"] if name in used]
            parts = [part for name, part in paper["parts"].items() if set(name.split("+")) <= used]
            recipe, stated = _merged([paper["common"], *parts])
            yield Cell(
                name="-".join(names),
                label=paper["parts"][row]["label"],
                panel="-".join(name for name in names if name != row),
                recipe=recipe,
                stated=stated,
                size=next(part["size"] for part in parts if "size" in part),
                accuracy=tuple(figures[index]),
                loss=table["loss"][row][index] if "loss" in table else None,
            )


def _merged(parts: list[dict[str, Any]]) -> tuple[Recipe, frozenset[str]]:
    settings: dict[str, Any] = {}
    stated: set[str] = set()
    for part in parts:
        given, chosen = part.get("stated", {}), part.get("chosen", {})
        options = settings.get("options", {}) | given.get("options", {}) | chosen.get("options", {})
        settings |= given | chosen | {"options": options}
        stated = (stated | set(given)) - set(chosen)
    if "decay_factor" in settings:
        settings["weight_decay"] = round(settings["weight_decay"] * settings.pop("decay_factor"), 9)
    return Recipe(**settings), frozenset(stated)
