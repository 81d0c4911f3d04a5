"""Train one recipe and save the model."""

import argparse

from keras_lrr.cli import options, study
from keras_lrr.experiments.config import recipe, registry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--optimizer", default="shampoow", help=f"default shampoow; {options.OPTIMIZERS}")
    add("--seed", type=int, help="default 0")
    add("--schedule", help=f"by default the optimizer's own; {', '.join(recipe.SCHEDULES)}")
    add("--step-epochs", type=float, metavar="X", help="default 30%% of the run")
    add("--warmup-epochs", type=float, metavar="X", help="default 5%% for cosine")
    options.add_optimizer_settings(parser)
    options.add_run_settings(parser)


def run(args: argparse.Namespace) -> None:
    plan = [(args.optimizer, registry.default_recipe(**options.changes(args)))]
    study.carry_out(args, "train", plan)
