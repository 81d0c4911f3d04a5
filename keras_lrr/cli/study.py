"""What the commands that train share: their folder, their devices and their runner."""

import argparse
import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_lrr.cli import options
from keras_lrr.experiments.config.recipe import Recipe
from keras_lrr.experiments.errors import ExperimentError

if TYPE_CHECKING:
    from keras_lrr.experiments.runner import Runner
    from keras_lrr.experiments.storage.records import Record


def digest(settings: Any) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:6]


def runner(args: argparse.Namespace, study: str) -> "Runner":
    """Return the study's runner, and set `args.out` if the user has not."""
    import keras

    from keras_lrr.experiments.runner import Runner
    from keras_lrr.experiments.training import devices
    from keras_lrr.experiments.training.image_task import image_tasks

    job = (args.coordinator, args.processes, args.process)
    if job != (None, None, None) and (None in job or args.devices):
        raise ExperimentError(
            "Give --coordinator, --processes and --process together, and without --devices."
        )
    used = devices.find(args.devices) if None in job else devices.join(*job)
    # The folder is named after the settings, so that the same command finds its runs again.
    settings = {name: value for name, value in options.changes(args).items() if name != "seed"}
    args.out = args.out or Path("runs", f"{study}-{digest([keras.backend.backend(), settings])}")
    return Runner(study, image_tasks(used, print), used, args.out)


def carry_out(
    args: argparse.Namespace, study: str, plan: list[tuple[str, Recipe]], table: Any = None
) -> list["Record"]:
    """Train the plan and print `table(records)`, or with --dry-run only list the runs."""
    from keras_lrr.experiments.reporting import tables

    if args.dry_run:
        print(f"{tables.plan(plan)}\n\nRuns: {len(plan)}")
        return []
    with runner(args, study) as engine:
        records = engine.run(plan)
        engine.report()
    print(f"\n{(table or tables.comparison)(records)}")
    if not args.process:
        print(f"\nResults and plots are in {args.out}")
    return records
