"""The `keras-lrr` command: its arguments, and errors as one line."""

import argparse
import hashlib
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import keras

from keras_lrr import data, models
from keras_lrr.experiments import devices, methods, papers, recipe, tables
from keras_lrr.experiments.errors import ExperimentError, require_known
from keras_lrr.experiments.recipe import Recipe

_COMPARED = ",".join(methods.COMPARED)
_FILTERS = {
    "datasets": "data",
    "models": "model",
    "optimizers": "optimizer",
    "schedules": "schedule",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    try:
        args = _parser().parse_args(argv)
        args.action(args)
    except (ExperimentError, data.DataError, OSError) as error:
        return _fail(str(error))
    except ModuleNotFoundError as error:
        return _fail(f"{error}. Install the command's extras: pip install 'keras-lrr[bench]'")
    except KeyboardInterrupt:
        _fail("Interrupted. The same command continues from the last epoch.")
        return 130
    return 0


def _fail(message: str) -> int:
    print("keras-lrr:", *message.splitlines(), file=sys.stderr)
    return 2


def _compare(args: argparse.Namespace) -> None:
    plan = [
        (name, methods.default_recipe(name, **_changes(args), seed=seed))
        for seed in range(args.seeds)
        for name in args.optimizers
    ]
    _carry_out(args, "compare", plan)


def _train(args: argparse.Namespace) -> None:
    _carry_out(args, "train", [(args.optimizer, methods.default_recipe(**_changes(args)))])


def _tune(args: argparse.Namespace) -> None:
    from keras_lrr.experiments import tuning
    from keras_lrr.experiments.runner import Runner

    start = methods.default_recipe(**_changes(args))
    out = args.out or _default_folder("tune", _changes(args))
    with Runner("tune", out, _devices(args)) as runner:
        runs, best = tuning.search(runner, start, args.trials)
        runner.report()
    print(f"\n{tables.trials(runs)}\n\nResults and plots are in {out}")
    print(
        f"The best, for {best.recipe.epochs} epochs of {best.steps_per_epoch} batches of "
        f"{best.recipe.batch_size}:\n\n"
        f"optimizer = {methods.as_python(best.recipe, best.steps_per_epoch)}"
    )


def _schedule(args: argparse.Namespace) -> None:
    from keras_lrr.experiments import schedule_plot

    out = args.out or Path("runs", f"schedule-{_digest([args.schedules, args.steps])}.png")
    schedule_plot.draw(args.schedules, args.steps, out)
    print(f"Wrote {out}")


def _reproduce(args: argparse.Namespace) -> None:
    require_known("experiment", args.name, papers.experiments())
    experiment = papers.experiments()[args.name]
    filters = {key: getattr(args, flag) for flag, key in _FILTERS.items() if getattr(args, flag)}
    plan = experiment.plan(filters, args.seeds, _changes(args))
    _carry_out(args, experiment.study, plan, experiment)


def _report(args: argparse.Namespace) -> None:
    from keras_lrr.experiments import report
    from keras_lrr.experiments.folder import Folder

    folder = Folder(args.folder)
    if not folder.records():
        raise ExperimentError(f"{args.folder} holds no runs. Give the --out of an earlier command.")
    with folder.locked():
        folder.admit([])
        report.write(folder)
    print(f"Wrote {args.folder / 'report.md'}")


def _changes(args: argparse.Namespace) -> dict[str, Any]:
    """Return the recipe settings that the user gave."""
    given = {name: getattr(args, name, None) for name in recipe.FIELDS}
    given["options"] = given["options"] and dict(given["options"])
    return {name: value for name, value in given.items() if value is not None}


def _carry_out(
    args: argparse.Namespace,
    study: str,
    plan: list[tuple[str, Recipe]],
    experiment: papers.Experiment | None = None,
) -> None:
    if args.dry_run:
        print(f"{tables.plan(plan)}\n\nRuns: {len(plan)}")
        return
    # Imported here so that --help and --dry-run need none of the extras.
    from keras_lrr.experiments.runner import Runner

    out = args.out or _default_folder(study, _changes(args))
    used = _devices(args)
    with Runner(study, out, used) as runner:
        records = runner.run(plan)
        runner.report()
    if experiment:
        print(f"\n{tables.reproduction(experiment, records, whole=False)}")
    else:
        print(f"\n{tables.comparison(records)}")
    if used.leads:
        print(f"\nResults and plots are in {out}")


def _default_folder(study: str, changes: dict[str, Any]) -> Path:
    """Name a folder after the settings, so that the same command finds its runs again."""
    settings = {name: value for name, value in changes.items() if name != "seed"}
    return Path("runs", f"{study}-{_digest([keras.backend.backend(), settings])}")


def _digest(settings: Any) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:6]


def _devices(args: argparse.Namespace) -> devices.Devices:
    job = (args.coordinator, args.processes, args.process)
    if job == (None, None, None):
        return devices.find(args.devices)
    if None in job or args.devices:
        raise ExperimentError(
            "Give --coordinator, --processes and --process together, and without --devices."
        )
    return devices.join(*job)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ExperimentError(f"{message}. See {self.prog} --help.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="keras-lrr", description="Train image classifiers to compare optimizers.")
    commands = parser.add_subparsers(required=True)

    def command(name: str, action: Any, text: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text)
        sub.set_defaults(action=action)
        return sub

    optimizers, networks = ", ".join(methods.METHODS), ", ".join(models.NAMES)

    compare = command("compare", _compare, "train several optimizers on one task")
    compare.add_argument(
        "--optimizers",
        type=_names,
        default=_COMPARED,
        metavar="A,B",
        help=f"default {_COMPARED}; from {optimizers}",
    )
    compare.add_argument("--seeds", type=_count, default=1, metavar="N", help="default 1")

    train = command("train", _train, "train one recipe and save the model")
    train.add_argument("--optimizer", default="shampoow", help=f"default shampoow; {optimizers}")
    train.add_argument("--seed", type=int, help="default 0")
    train.add_argument(
        "--schedule", help=f"by default the optimizer's own; {', '.join(recipe.SCHEDULES)}"
    )
    train.add_argument("--step-epochs", type=float, metavar="X", help="default 30%% of the run")
    train.add_argument("--warmup-epochs", type=float, metavar="X", help="default 5%% for cosine")

    tune = command("tune", _tune, "search the rate and the decay on a validation split")
    tune.add_argument("--optimizer", default="shampoow", help=f"default shampoow; {optimizers}")
    tune.add_argument("--trials", type=_count, default=12, metavar="N", help="default 12")
    _add_option(tune.add_argument)

    reproduce = command("reproduce", _reproduce, "run an experiment from one of the papers")
    reproduce.add_argument("name", help=", ".join(papers.experiments()))
    for flag in _FILTERS:
        reproduce.add_argument(f"--{flag}", type=_names, metavar="A,B", help="run only these")
    reproduce.add_argument("--seeds", type=_count, metavar="N", help="default: as in the paper")

    for sub in (compare, train, tune):
        sub.add_argument("--model", help=f"default mlp; a .keras file, or {networks}")
    for sub in (train, reproduce):
        _add_optimizer_settings(sub)
    for sub in (compare, train, reproduce):
        sub.add_argument("--dry-run", action="store_true", help="list the runs, and touch no data")
    for sub in (compare, train, tune, reproduce):
        _add_run_settings(sub)
        _add_device_settings(sub)
    tune.set_defaults(validation=0.1)

    schedule = command("schedule", _schedule, "plot learning-rate schedules")
    schedule.add_argument(
        "schedules", nargs="+", metavar="SCHEDULE", help='such as "CosineAnnealing(0.01, 5000)"'
    )
    schedule.add_argument("--steps", type=_count, metavar="N", help="default: the whole schedule")
    schedule.add_argument("--out", type=Path, metavar="FILE", help="default: a PNG under runs/")

    report = command("report", _report, "make a folder's tables and plots again from its runs")
    report.add_argument("folder", type=Path)
    return parser


def _add_optimizer_settings(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("optimizer").add_argument
    add("--learning-rate", type=float, metavar="X")
    add("--max-learning-rate", type=float, metavar="X", help="the peak of warmup-cosine")
    add("--weight-decay", type=float, metavar="X")
    _add_option(add)


def _add_option(add: Callable[..., Any]) -> None:
    add(
        "--option",
        dest="options",
        type=_option,
        action="append",
        metavar="NAME=VALUE",
        help="another argument of the optimizer, such as block_size=288",
    )


def _add_run_settings(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("run").add_argument
    add("--data", help="digits, an .npz file, a folder of class folders or a TFDS name")
    add("--epochs", type=_count, metavar="N", help="the schedule stretches to fit")
    add("--batch-size", type=_count, metavar="N", help="over all devices together")
    add("--validation", type=float, metavar="X", help="images to hold out: a count or a fraction")
    add("--augmentation", help=", ".join(data.AUGMENTATIONS))
    add("--image-size", type=_count, metavar="N", help="resize images to N x N")
    add("--precision", help=f"{', '.join(recipe.PRECISIONS)}; default mixed_bfloat16 on a GPU")
    add("--out", type=Path, metavar="DIR", help="default: under runs/, named after the settings")


def _add_device_settings(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("devices").add_argument
    add("--devices", type=_count, metavar="N", help="default: every GPU")
    add("--coordinator", metavar="HOST:PORT", help="where process 0 listens (several machines)")
    add("--processes", type=_count, metavar="N", help="how many processes take part")
    add("--process", type=int, metavar="I", help="which one this is, from 0")


def _names(text: str) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in text.split(",")))


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, not {text!r}")
    return int(text)


def _option(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"must be NAME=VALUE with a number, true, false or null, not {text!r}"
        ) from None
