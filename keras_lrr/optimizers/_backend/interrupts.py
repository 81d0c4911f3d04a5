"""Letting a training step end before Ctrl-C takes effect. TensorFlow does so by itself."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_lrr.optimizers._backend import hooks


@contextlib.contextmanager
def delayed() -> Iterator[None]:
    """Hold back Ctrl-C until the end. A second one passes, in case the data never arrive."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held: list[tuple[int, Any]] = []

    def hold(number: int, frame: Any) -> None:
        signal.signal(signal.SIGINT, handler)
        held.append((number, frame))

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held and not isinstance(sys.exception(), KeyboardInterrupt):
            handler(*held[0])


def protected_on_jax(model: keras.Model, train_function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a `train_function` that leaves the model with its weights if it is interrupted.

    A step takes over the memory of the old weights. Python would raise `KeyboardInterrupt` just
    as the step returns, before Keras has stored the new ones, which leaves the model with neither.
    """

    def call(state: Any, batches: Any) -> Any:
        try:
            with delayed():
                hooks.hold_jax_state(model, state)
                logs, state = train_function(state, batches)
                hooks.hold_jax_state(model, state)
        except KeyboardInterrupt:
            model.jax_state_sync()
            raise
        return logs, state

    return call
