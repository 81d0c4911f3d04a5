"""Search the rate and the decay on a validation split."""

import argparse

from keras_lrr.cli import options, study
from keras_lrr.experiments.config import registry
from keras_lrr.experiments.errors import ExperimentError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--optimizer", default="shampoow", help=f"default shampoow; {options.OPTIMIZERS}")
    add("--trials", type=options.count, default=12, metavar="N", help="default 12")
    add("--full-runs", action="store_true", help="give every trial all the epochs")
    options.add_option(add)
    options.add_run_settings(parser, dry_run=False)
    parser.set_defaults(validation=0.1)


def run(args: argparse.Namespace) -> None:
    from keras_lrr.experiments import search
    from keras_lrr.experiments.config import optimizers
    from keras_lrr.experiments.reporting import tables

    start = registry.default_recipe(**options.changes(args))
    if not start.validation:
        raise ExperimentError("tune chooses on a validation split, so --validation cannot be 0.")
    with study.runner(args, "tune") as runner:
        runs, best = search.search(runner, start, args.trials, args.full_runs)
        runner.report()
    print(f"\n{tables.trials(runs)}\n\nResults and plots are in {args.out}")
    if not best:
        raise ExperimentError("Every trial diverged. Check the data and any --option.")
    recipe, steps = best[0].recipe, best[0].steps_per_epoch
    print(f"The best, for {recipe.epochs} epochs of {steps} batches of {recipe.batch_size}:")
    print(f"\noptimizer = {optimizers.as_python(recipe, steps)}")
