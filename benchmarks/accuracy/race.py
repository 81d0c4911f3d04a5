"""Contenders that train side by side in time, with only one of them running at any moment.

Each has a process of its own, so that it pays for all its own compiling. At every checkpoint it
stops, and the turn goes to whichever has had the fewest seconds. A slow spell of the machine
therefore falls on all of them alike. The processes are forked, which needs Linux, and a parent
that has not yet run anything on the backend.
"""

import functools
import multiprocessing
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import keras

from benchmarks.accuracy import contenders, trial
from benchmarks.accuracy.contenders import OURS, PEERS
from benchmarks.accuracy.search import Point
from benchmarks.accuracy.workloads import Splits, Workload

_CHECKPOINTS, _CHECKPOINTS_TO_DOUBLE = 16, 3


class Checkpoint(NamedTuple):
    step: int
    seconds: float
    #: None where the checkpoint was not scored.
    validation: float | None
    test: float | None


def checkpoints(steps: int) -> list[int]:
    """The first step, and then steps that grow by a constant factor up to the last."""
    shares = (2 ** (-i / _CHECKPOINTS_TO_DOUBLE) for i in range(_CHECKPOINTS))
    return sorted({1, *(max(1, round(steps * share)) for share in shares)})


def run(
    task: Workload, splits: Splits, names: Sequence[str], tuned: Point, seed: int
) -> dict[str, list[Checkpoint]]:
    """Train each contender for the workload's steps. A peer also ends when AdamW's time is up."""
    curves: dict[str, list[Checkpoint]] = {name: [] for name in names}

    def seconds(name: str) -> float:
        return curves[name][-1].seconds if curves[name] else 0.0

    running = {}
    for name in names:
        make = functools.partial(contenders.named(name).make, tuned, task.steps)
        running[name] = in_a_process(functools.partial(_contend, task, splits, name, make, seed))
    while running:
        name = min(running, key=seconds)
        adamw_has_finished = "adamw" in curves and "adamw" not in running
        time_is_up = name in PEERS and adamw_has_finished and seconds(name) >= seconds("adamw")
        running[name].send(not time_is_up)
        checkpoint = reply(running[name])
        if time_is_up:
            curves[name].pop()
        curves[name].append(checkpoint)
        if time_is_up or checkpoint.step == task.steps:
            running.pop(name).send(None)
    return curves


def _contend(
    task: Workload, splits: Splits, name: str, make: Callable[[], Any], seed: int, pipe: Connection
) -> None:
    """Train to the next checkpoint on True, score this one in full on False, and end on None."""
    steps, scorer = checkpoints(task.steps), functools.cache(lambda: trial.Scorer(task))

    def pause(model: keras.Model, step: int, seconds: float) -> bool:
        def scored(validation: bool, test: bool) -> Checkpoint:
            if validation:
                scorer().model.set_weights(model.get_weights())
            wanted = ((splits.validation, validation), (splits.test, test))
            figures = [scorer().quality(split) if due else None for split, due in wanted]
            return Checkpoint(step, round(seconds, 3), *figures)

        # A baseline's figure is its last one. The few before it serve only the plot.
        left = len(steps) - 1 - steps.index(step)
        in_full = left == 0 or (name == OURS and step > 1)
        plotted = step > 1 and "@" not in name and left % _CHECKPOINTS_TO_DOUBLE == 0
        pipe.send(scored(in_full or plotted, in_full))
        while (order := pipe.recv()) is False:
            pipe.send(scored(True, True))
        return bool(order)

    pipe.recv()
    trial.run(task, splits, make, seed, steps, pause)


def in_a_process(work: Callable[[Connection], Any]) -> Connection:
    """Start `work` in a forked process, and return the other end of its pipe."""

    def guarded() -> None:
        ours.close()
        try:
            work(theirs)
        except Exception:
            theirs.send(RuntimeError(traceback.format_exc()))

    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=guarded, daemon=True).start()
    theirs.close()
    return ours


def reply(pipe: Connection) -> Any:
    if isinstance(message := pipe.recv(), Exception):
        raise message
    return message
