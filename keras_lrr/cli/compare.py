"""Train several optimizers on one task."""

import argparse

from keras_lrr.cli import options, study
from keras_lrr.experiments.config import registry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = ",".join(registry.COMPARED)
    text = f"default {default}; from {options.OPTIMIZERS}"
    parser.add_argument(
        "--optimizers", type=options.names, default=default, metavar="A,B", help=text
    )
    parser.add_argument("--seeds", type=options.repeats, default=1, metavar="N", help="default 1")
    options.add_run_settings(parser)


def run(args: argparse.Namespace) -> None:
    from keras_lrr.experiments.reporting import outcome

    plan = [
        (name, registry.default_recipe(name, **options.changes(args), seed=seed))
        for seed in range(args.seeds)
        for name in args.optimizers
    ]
    if (records := study.carry_out(args, "compare", plan)) and len(args.optimizers) > 1:
        print(f"\n{outcome.verdict(records)}")
