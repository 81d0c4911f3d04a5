"""The options that several commands take."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from keras_lrr import data, models
from keras_lrr.experiments.config import recipe, registry
from keras_lrr.experiments.errors import require_known

OPTIMIZERS = ", ".join(registry.METHODS)
_MOST_SEEDS = 1000


def changes(args: argparse.Namespace) -> dict[str, Any]:
    """Return the recipe settings that the user gave."""
    given = {name: getattr(args, name, None) for name in recipe.FIELDS}
    if given["model"] is not None and not recipe.is_model_file(given["model"]):
        require_known("model", given["model"], [*models.NAMES, "FILE.keras"])
    given["options"] = given["options"] and dict(given["options"])
    return {name: value for name, value in given.items() if value is not None}


def add_optimizer_settings(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("optimizer").add_argument
    add("--learning-rate", type=float, metavar="X")
    add("--max-learning-rate", type=float, metavar="X", help="the peak of warmup-cosine")
    add("--weight-decay", type=float, metavar="X")
    add_option(add)


def add_option(add: Callable[..., Any]) -> None:
    add(
        "--option",
        dest="options",
        type=_option,
        action="append",
        metavar="NAME=VALUE",
        help="another argument of the optimizer or its schedule, such as block_size=288",
    )


def add_run_settings(
    parser: argparse.ArgumentParser, model: bool = True, dry_run: bool = True
) -> None:
    add = parser.add_argument_group("run").add_argument
    if model:
        add("--model", help=f"default mlp; a .keras file, or {', '.join(models.NAMES)}")
    if dry_run:
        add("--dry-run", action="store_true", help="list the runs, and touch no data")
    add("--data", help="digits, an .npz file, a folder of class folders or a TFDS name")
    add("--epochs", type=count, metavar="N", help="the schedule stretches to fit")
    add("--batch-size", type=count, metavar="N", help="over all devices together")
    add("--validation", type=float, metavar="X", help="images to hold out: a count or a fraction")
    add("--augmentation", help=", ".join(data.AUGMENTATIONS))
    add("--image-size", type=count, metavar="N", help="resize images to N x N")
    add(
        "--precision",
        help=f"{', '.join(recipe.PRECISIONS)}; default mixed_bfloat16 where a GPU has it",
    )
    add("--out", type=Path, metavar="DIR", help="default: under runs/, named after the settings")
    add = parser.add_argument_group("devices").add_argument
    add("--devices", type=count, metavar="N", help="default: every GPU")
    add("--coordinator", metavar="HOST:PORT", help="where process 0 listens (several machines)")
    add("--processes", type=count, metavar="N", help="how many processes take part")
    add("--process", type=int, metavar="I", help="which one this is, from 0")


def names(text: str) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in text.split(",")))


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, not {text!r}")
    return int(text)


def repeats(text: str) -> int:
    if (number := count(text)) > _MOST_SEEDS:
        raise argparse.ArgumentTypeError(f"must be at most {_MOST_SEEDS}, not {text}")
    return number


def _option(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"must be NAME=VALUE with a number, true, false or null, not {text!r}"
        ) from None
