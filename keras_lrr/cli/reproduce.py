"""Run an experiment from one of the papers."""

import argparse
import functools

from keras_lrr.cli import options, study
from keras_lrr.experiments.config import papers
from keras_lrr.experiments.errors import require_known

_FILTERS = {
    "datasets": "data",
    "models": "model",
    "optimizers": "optimizer",
    "schedules": "schedule",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", help=", ".join(papers.experiments()))
    for flag in _FILTERS:
        add(f"--{flag}", type=options.names, metavar="A,B", help="run only these")
    add("--seeds", type=options.repeats, metavar="N", help="default: as in the paper")
    options.add_optimizer_settings(parser)
    options.add_run_settings(parser, model=False)


def run(args: argparse.Namespace) -> None:
    from keras_lrr.experiments.reporting import tables

    require_known("experiment", args.name, papers.experiments())
    experiment = papers.experiments()[args.name]
    filters = {key: getattr(args, flag) for flag, key in _FILTERS.items() if getattr(args, flag)}
    plan = experiment.plan(filters, args.seeds, options.changes(args))
    table = functools.partial(tables.reproduction, experiment, whole=False)
    study.carry_out(args, experiment.study, plan, table)
