"""The stored form of a run: `run.json` and `history.csv` in a folder of its own.

Later releases must open what this one writes, so a change of meaning needs a new `FORMAT`.
"""

import csv
import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from keras_lrr.experiments import files
from keras_lrr.experiments.errors import ExperimentError
from keras_lrr.experiments.recipe import FIELDS, Recipe

FORMAT = 1
HISTORY_COLUMNS = (
    "epoch",
    "loss",
    "accuracy",
    "held_out_loss",
    "held_out_accuracy",
    "learning_rate",
    "seconds",
    "gpu_percent",
)

Epoch = dict[str, Any]


@dataclass(kw_only=True)
class Record:
    """One run: what was asked, where it ran and what came of it.

    Attributes:
        study: What the run belongs to: "compare", "train", "tune" or the key of a paper.
        cell: Its place in that study. Runs of one cell differ only in their seed.
        recipe: With nothing left open, and with the data set's name in place of its path.
        dataset: The data's fingerprint, input shape, classes and split sizes.
        model_fingerprint: Of the content, if the model is a file.
        guided: The settings and options that the tuning guide chose, if that is known.
        status: "unfinished", "finished" or "diverged".
        machines: Versions and hardware, with a further entry if it resumed on others.
    """

    study: str
    cell: str
    recipe: Recipe
    dataset: dict[str, Any]
    model_fingerprint: str | None = None
    guided: list[str] | None = None
    backend: str
    status: str = "unfinished"
    test_accuracy: float | None = None
    test_loss: float | None = None
    machines: list[dict[str, Any]] = field(default_factory=list)
    history: list[Epoch] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The name of the run's folder."""
        return f"{self.cell}-seed{self.recipe.seed}"

    @property
    def settings(self) -> dict[str, Any]:
        """Everything but the seed that must agree for two runs to be repeats."""
        settings = asdict(self.recipe) | {"data": self.dataset["fingerprint"]}
        del settings["seed"]
        if self.model_fingerprint:
            settings["model"] = self.model_fingerprint
        return settings | {"backend": self.backend}

    @property
    def steps_per_epoch(self) -> int:
        """The whole batches in the training split."""
        return self.dataset["train"] // self.recipe.batch_size

    @property
    def seconds(self) -> float:
        """The wall time of all epochs so far, with their compilation and evaluation."""
        return round(sum(epoch["seconds"] for epoch in self.history), 2)

    @property
    def validation_accuracy(self) -> float | None:
        """The accuracy on the validation split, if there is one, of a finished run."""
        known = self.status == "finished" and self.dataset["validation"]
        return self.history[-1]["held_out_accuracy"] if known else None

    def following(self, earlier: "Record") -> "Record":
        """Return this plan with an earlier run's values for what both left to the guide.

        A folder so keeps its settings when a release changes the guide.
        """
        if (self.study, self.cell) != (earlier.study, earlier.cell):
            return self
        names = set(self.guided or ())
        if earlier.guided is not None:
            names &= set(earlier.guided)
        values = {name: getattr(earlier.recipe, name) for name in names.intersection(FIELDS)}
        options = {name: x for name, x in self.recipe.options.items() if name not in names}
        options |= {name: x for name, x in earlier.recipe.options.items() if name in names}
        return replace(self, recipe=replace(self.recipe, options=options, **values))

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Record":
        """Undo `dataclasses.asdict`."""
        fields = fields | {"recipe": Recipe(**fields["recipe"])}
        return cls(**fields)

    def write(self, folder: Path) -> None:
        """Store the run. The status goes last, so it never claims more than the history holds."""
        folder.mkdir(parents=True, exist_ok=True)
        files.write_csv(folder / "history.csv", HISTORY_COLUMNS, self.history)
        fields = {"format": FORMAT} | asdict(self)
        del fields["history"]
        files.write_text(folder / "run.json", json.dumps(fields, indent=1) + "\n")


def read(folder: Path) -> Record:
    """Open a run's folder."""
    try:
        fields = json.loads((folder / "run.json").read_bytes())
        if (version := fields.pop("format")) != FORMAT:
            raise ValueError(f"it has format {version}, and this release reads format {FORMAT}")
        with (folder / "history.csv").open(newline="", encoding="utf-8-sig") as file:
            history = [_numbers(row) for row in csv.DictReader(file)]
        return Record.from_dict(fields | {"history": history})
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise ExperimentError(
            f"Cannot read the run in {folder}: {error}. Move it away, or choose another --out."
        ) from None


def _numbers(row: dict[str, str]) -> Epoch:
    if not row.keys() >= set(HISTORY_COLUMNS):
        raise ValueError(f"history.csv must start with the line {','.join(HISTORY_COLUMNS)}")
    values = {name: float(row[name]) if row[name] else None for name in HISTORY_COLUMNS}
    return values | {"epoch": int(row["epoch"])}


def differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    """Describe how two runs' settings differ. The text is empty if they do not."""
    return "; ".join(f"{key} {old[key]}, not {new[key]}" for key in new if old[key] != new[key])
