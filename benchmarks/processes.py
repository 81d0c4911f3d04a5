"""Running a measurement in a process of its own, so that it pays for all its own compiling.

The processes are forked, which needs Linux, and a parent that has not run anything on the backend.
"""

import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any


def start(work: Callable[[Connection], Any]) -> Connection:
    """Start `work` with one end of a pipe, and return the other. Its result is sent last."""
    ours, theirs = multiprocessing.Pipe()

    def child() -> None:
        try:
            theirs.send(work(theirs))
        except Exception:
            theirs.send(RuntimeError(traceback.format_exc()))

    multiprocessing.get_context("fork").Process(target=child, daemon=True).start()
    theirs.close()
    return ours


def reply(pipe: Connection) -> Any:
    """Return the process's next message, or raise its error."""
    if isinstance(message := pipe.recv(), Exception):
        raise message
    return message


def call(work: Callable[[], Any]) -> Any:
    return reply(start(lambda pipe: work()))
