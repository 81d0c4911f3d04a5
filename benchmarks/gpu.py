"""Makes the measurements that need a GPU, a few minutes at a time. Repeat it until it is done.

It rewrites the tables of docs/results.md and benchmarks/step/README.md from what has been measured.
"""

import argparse
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import pages
from benchmarks.accuracy.study import stored
from keras_lrr import cli
from keras_lrr._table import markdown
from keras_lrr.experiments.config import papers
from keras_lrr.experiments.reporting import outcome, tables

ROOT = Path(__file__).parents[1]
# The ResNet18 cells that are still to be run, by table.
_CELLS = {
    "lrr-table3": ("adamw", "shampoow"),
    "lrr-table1": ("adagrad", "adagrad-dwd", "adagrad-lrr"),
}
# A cell's rate and decay are chosen among its recipe's times these.
_MULTIPLES = [(1, 1), (3, 1), (1 / 3, 1), (1, 3), (1, 1 / 3)]
_RESNET = ["--models", "resnet18", "--datasets", "cifar100"]


def _command(*arguments: object) -> None:
    """Run `keras-lrr`, which keeps finished runs and resumes an unfinished one."""
    if status := cli.main(list(map(str, arguments))):
        raise KeyboardInterrupt if status == 130 else SystemExit(status)


def _once(args: argparse.Namespace, name: str, backend: str, *arguments: str) -> None:
    if not (done := args.out / f"{name}-{backend}.done").exists():
        environment = os.environ | {"KERAS_BACKEND": backend}
        subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, env=environment, check=True)
        done.touch()


def _tests(args: argparse.Namespace) -> None:
    for backend in ("jax", "torch"):
        _once(args, "tests", backend, "pytest", "-q", "tests/optimizers")


def _steps(args: argparse.Namespace) -> None:
    for backend in ("jax", "torch"):
        for model in ("resnet18", "densenet121"):
            chosen = ["--backends", backend, "--models", model]
            _once(args, f"steps-{model}", backend, "benchmarks.step", *chosen)


def _race(args: argparse.Namespace) -> None:
    task = ["--data", args.data, "--model", "resnet18", "--augmentation", "pad-crop-flip"]
    task += ["--validation", 0.1, "--epochs", args.epochs]
    search = ["--optimizer", "adamw", "--trials", args.trials, "--full-runs"]
    _command("tune", *task, *search, "--out", args.out / "tune")
    full = [run for run in stored(args.out / "tune") if run.recipe.epochs == args.epochs]
    best = max(full, key=lambda run: outcome.score([run])).recipe
    tuned = ["adamw", "--learning-rate", best.learning_rate, "--weight-decay", best.weight_decay]
    for optimizer in (tuned, ["auto-shampoo"]):
        _command("train", *task, "--optimizer", *optimizer, "--out", args.out / "race")


def _papers(args: argparse.Namespace) -> None:
    common = [*_RESNET, "--data", args.data, "--seeds", 1]
    for table, names in _CELLS.items():
        for name in names:
            filters = {"model": ["resnet18"], "data": ["cifar100"], "optimizer": [name]}
            [(_, recipe)] = papers.experiments()[table].plan(filters, 1, {})
            cell, scores = ["reproduce", table, *common, "--optimizers", name], {}
            cell += ["--epochs", args.epochs]
            for number, (a, b) in enumerate(_MULTIPLES[: args.trials]):
                rate, decay = a * recipe.peak_rate, b * (recipe.weight_decay or 0)
                settings = "--learning-rate", f"{rate:.2g}", "--weight-decay", f"{decay:.2g}"
                folder = args.out / "choices" / f"{name}-{number}"
                _command(*cell, *settings, "--validation", 0.1, "--out", folder)
                scores[settings] = outcome.score(stored(folder))
            _command(*cell, *max(scores, key=scores.__getitem__), "--out", args.out / "lrr")
    wuc = ["--epochs", max(1, args.epochs // 2), "--out", args.out / "wuc"]
    _command("reproduce", "wuc-table3", *common, *wuc)


def _tables(out: Path) -> Iterator[str]:
    if len(runs := [run for run in stored(out / "race") if run.status == "finished"]) == 2:
        adamw, ours = runs
        goal = adamw.validation_accuracy or 0
        seconds = next((p.seconds for p in outcome.curve(ours) if p.value >= goal), None)
        share = "never" if seconds is None else f"{seconds / adamw.seconds:.2f}"
        yield tables.comparison(runs)
        yield markdown([{"AutoShampoo's share of the time to tuned AdamW's final accuracy": share}])
    for name in (*_CELLS, "wuc-table3"):
        experiment = papers.experiments()[name]
        cells = {cell.name for cell in experiment.cells}
        if runs := [run for run in stored(out / experiment.study) if run.cell in cells]:
            yield tables.reproduction(experiment, runs, whole=False)


_STAGES = {"tests": _tests, "race": _race, "steps": _steps, "papers": _papers}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--data", required=True, help="CIFAR-100, in any form that keras-lrr reads")
    add("--stages", nargs="*", choices=_STAGES, default=list(_STAGES))
    add("--minutes", type=float, default=9, help="when to stop for now")
    add("--epochs", type=int, default=200)
    add("--trials", type=int, default=12)
    add("--out", type=Path, default=Path("runs", "gpu"))
    add("--page", type=Path, default=ROOT / "docs" / "results.md")
    args = parser.parse_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 60 * args.minutes)
    try:
        for stage in args.stages:
            _STAGES[stage](args)
    except KeyboardInterrupt:
        print("Stopped for now. Run the same command to go on.")
        return 3
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        if found := list(_tables(args.out)):
            pages.fill(args.page, "\n\n".join(found) + "\n", "gpu")
    return 0


if __name__ == "__main__":
    sys.exit(main())
