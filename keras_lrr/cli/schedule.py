"""Plot learning-rate schedules."""

import argparse
from pathlib import Path

from keras_lrr.cli import options, study


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("schedules", nargs="+", metavar="SCHEDULE", help='such as "CosineAnnealing(0.01, 5000)"')
    add("--steps", type=options.count, metavar="N", help="default: the whole schedule")
    add("--out", type=Path, metavar="FILE", help="default: a PNG under runs/")


def run(args: argparse.Namespace) -> None:
    from keras_lrr.experiments.reporting import schedule_plot

    out = args.out or Path("runs", f"schedule-{study.digest([args.schedules, args.steps])}.png")
    schedule_plot.draw(args.schedules, args.steps, out)
    print(f"Wrote {out}")
