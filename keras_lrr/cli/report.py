"""Make a folder's tables and plots again from its runs."""

import argparse
from pathlib import Path

from keras_lrr.experiments.errors import ExperimentError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path)


def run(args: argparse.Namespace) -> None:
    from keras_lrr.experiments.reporting import report
    from keras_lrr.experiments.storage.folder import Folder

    if not any(args.folder.glob("runs/*/run.json")):
        raise ExperimentError(f"{args.folder} holds no runs. Give the --out of an earlier command.")
    folder = Folder(args.folder)
    with folder.opened():
        report.write(folder)
    print(f"Wrote {args.folder / 'report.md'}")
