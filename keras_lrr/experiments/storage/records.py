"""The stored form of a run: `run.json` and `history.csv` in a folder of its own.

Later releases must open what this one writes, so a change of meaning needs a new `FORMAT`.
"""

import csv
import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from keras_lrr.experiments.config.recipe import FIELDS, Recipe
from keras_lrr.experiments.config.registry import METHODS
from keras_lrr.experiments.errors import ExperimentError
from keras_lrr.experiments.storage import files

FORMAT = 2
#: The columns of the command's runs. A run from Python has Keras's names for its figures.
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
_FORMAT_1_EPSILON = 1e-4

Epoch = dict[str, Any]


@dataclass(kw_only=True)
class Record:
    """One run: what was asked, where it ran and what came of it.

    Attributes:
        study: What the run belongs to: "compare", "train", "tune", the key of a paper,
            "python-compare" or "python-tune".
        cell: Its place in that study. Runs of one cell differ only in their seed.
        recipe: With nothing left open, and with the data set's name in place of its path.
        dataset: The data's fingerprint, input shape, classes and split sizes.
        model_fingerprint: Of the content, if the model is a file.
        guided: The settings and options that the tuning guide chose, if that is known.
        label: The optimizer's name in tables and plots.
        monitor: The column of the history that measures quality.
        maximise: Whether more of it is better.
        class_names: The classes, in the order of the model's outputs.
        preprocessing: What `keras_lrr.data.preprocess` needs to prepare the model's inputs.
        outputs: "logits" or "probabilities".
        first_step_seconds: The time to the end of the first step, which is mostly compiling.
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
    label: str
    monitor: str = "held_out_accuracy"
    maximise: bool = True
    class_names: list[str] | None = None
    preprocessing: dict[str, Any] | None = None
    outputs: str | None = None
    first_step_seconds: float | None = None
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
        return self.dataset.get("steps") or self.dataset["train"] // self.recipe.batch_size

    @property
    def from_python(self) -> bool:
        return self.study.startswith("python")

    @property
    def is_trial(self) -> bool:
        return self.study.endswith("tune")

    @property
    def seconds(self) -> float:
        """The wall time of all epochs so far, with their compilation and evaluation."""
        return round(sum(epoch["seconds"] for epoch in self.history), 3)

    @property
    def validation_accuracy(self) -> float | None:
        """The accuracy on the validation split, if there is one, of a finished run."""
        known = self.status == "finished" and self.dataset.get("validation")
        return self.history[-1]["held_out_accuracy"] if known else None

    def following(self, earlier: "Record") -> "Record":
        """Return this plan with an earlier run's values for what both left to the guide.

        A folder so keeps its settings when a release changes the guide.
        """
        if self.study != earlier.study or (self.cell != earlier.cell and self.study != "tune"):
            return self
        names = set(self.guided or ())
        if earlier.guided is not None:
            names &= set(earlier.guided)
        # Format 1 had another default for this option.
        if earlier.recipe.options.get("epsilon") == _FORMAT_1_EPSILON:
            names |= {"epsilon"} - self.recipe.options.keys()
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
        columns = dict.fromkeys(name for epoch in self.history for name in epoch)
        files.write_csv(folder / "history.csv", list(columns or HISTORY_COLUMNS), self.history)
        fields = {"format": FORMAT} | asdict(replace(self, history=[]))
        del fields["history"]
        fields["epochs_done"] = len(self.history)
        files.write_text(folder / "run.json", json.dumps(fields, indent=1) + "\n")


def read(folder: Path) -> Record:
    """Open a run's folder."""
    file = folder / "run.json"
    try:
        fields = json.loads(file.read_bytes())
        if (version := fields.pop("format")) not in (1, FORMAT):
            raise ValueError(f"it has format {version!r}, and this release reads up to {FORMAT}")
        fields = _from_format_1(fields) if version == 1 else fields
        epochs = fields.pop("epochs_done")
        record, file = Record.from_dict(fields), folder / "history.csv"
        record.history = _history(
            file, epochs, ("epoch",) if record.from_python else HISTORY_COLUMNS
        )
    except (AttributeError, KeyError, OSError, TypeError, ValueError, csv.Error) as error:
        raise ExperimentError(
            f"Cannot read the run in {file}: {error}. Restore the file, move its folder away, or "
            "choose another results folder."
        ) from None
    return record


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    recipe = fields["recipe"]
    method = METHODS[recipe["optimizer"]]
    if method.path.startswith("keras_lrr.Shampoo"):
        recipe["options"].setdefault("epsilon", _FORMAT_1_EPSILON)
    epochs = recipe["epochs"] if fields["status"] == "finished" else 1
    return fields | {"label": method.label, "epochs_done": epochs}


def _history(path: Path, epochs: int, columns: tuple[str, ...]) -> list[Epoch]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        header, *rows = [row for row in csv.reader(file) if "".join(row).strip()] or [[]]
    own = {name: name for name in (*HISTORY_COLUMNS, "training_seconds")}
    names = [own.get(name.strip().lower(), name.strip()) for name in header]
    if not set(names) >= set(columns):
        raise ValueError(f"it must start with the line {','.join(columns)}, with commas")
    if len(rows) < epochs or any(len(row) < len(names) for row in rows):
        raise ValueError(f"it is cut short, and the run has {epochs} epochs")
    # Only a run from Python has other columns. In the command's, they are the user's notes.
    kept = own if columns == HISTORY_COLUMNS else set(filter(None, names))
    history = [
        {
            name: _number(text.strip())
            for name, text in zip(names, row, strict=False)
            if name in kept
        }
        for row in rows
    ]
    if [row["epoch"] for row in history] != list(range(1, len(rows) + 1)):
        raise ValueError("its epochs are not 1, 2, 3 and so on")
    return [row | {"epoch": number} for number, row in enumerate(history, 1)]


def _number(text: str) -> Any:
    # A metric with a figure for each class is a list.
    return json.loads(text) if text.startswith("[") else float(text) if text else None


def differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    """Describe how two runs' settings differ. The text is empty if they do not."""
    return "; ".join(f"{key} {old[key]}, not {new[key]}" for key in new if old[key] != new[key])
