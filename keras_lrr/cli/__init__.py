"""The `keras-lrr` command. Each subcommand imports Keras only once its arguments are read."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from keras_lrr.cli import compare, report, reproduce, schedule, train, tune
from keras_lrr.data import DataError
from keras_lrr.experiments.errors import ExperimentError


class _Parser(argparse.ArgumentParser):
    def __init__(self, **arguments: Any) -> None:
        # With abbreviations, --seed would be taken for --seeds.
        super().__init__(**arguments, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise ExperimentError(f"{message}. See {self.prog} --help.")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    parser = _Parser(prog="keras-lrr", description="Train image classifiers to compare optimizers.")
    commands = parser.add_subparsers(required=True)
    for module in (compare, train, tune, reproduce, schedule, report):
        name, text = module.__name__.rpartition(".")[2], module.__doc__
        command = commands.add_parser(name, help=text, description=text)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    try:
        args = parser.parse_args(argv)
        args.run(args)
    except (ExperimentError, DataError, OSError) as error:
        return _fail(str(error))
    except ModuleNotFoundError as error:
        missing = error.__cause__ or error
        return _fail(f"{missing}. Install the command's extras: pip install 'keras-lrr[bench]'")
    except ImportError as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        _fail("Interrupted. The same command continues from the last epoch.")
        return 130
    return 0


def _fail(message: str) -> int:
    print("keras-lrr:", *message.splitlines(), file=sys.stderr)
    return 2
