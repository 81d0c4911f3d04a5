"""What `compare` and `tune` add to a bare `fit` of the same work, on KERAS_BACKEND."""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from benchmarks import processes
from benchmarks.accuracy import networks
from keras_lrr._table import markdown
from keras_lrr.experiments import compare, tune

#: The rows of the data, and the epochs that make a run of about half a minute.
_INPUTS = {"tiny": (256, 600), "large": (60_000, 20)}
_BASELINES = {"compare": "fit", "compare, with a folder": "fit", "tune": "two fits"}


def _work(rows: int, epochs: int) -> dict[str, Callable[[str], Any]]:
    rng = np.random.default_rng(0)
    x, y = rng.random((rows, 28, 28, 1), "float32"), rng.integers(0, 10, rows)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    fit = {"validation_data": (x[: rows // 5], y[: rows // 5]), "batch_size": 128, "verbose": 0}
    ours = fit | {"optimizers": {"AdamW": lambda steps: keras.optimizers.AdamW()}, "loss": loss}

    def bare(*lengths: int) -> None:
        (model := networks.classifier()).compile(keras.optimizers.AdamW(), loss)
        for length in lengths:
            model.fit(x, y, epochs=length, **fit)

    def compared(folder: str | None) -> None:
        compare(networks.classifier, (x, y), epochs=epochs, out=folder, **ours)

    return {
        "fit": lambda _: bare(epochs),
        "compare": lambda folder: compared(None),
        "compare, with a folder": compared,
        # One trial is a short run and a full one.
        "two fits": lambda _: bare(epochs // 5, epochs * 4 // 5),
        "tune": lambda _: tune(
            networks.classifier, (x, y), epochs=epochs * 4 // 5, trials=1, **ours
        ),
    }


def _seconds(work: Callable[[str], Any]) -> tuple[float, float]:
    """Return the whole time, and the part that was spent on batches, which is the same work."""
    spans: list[float] = []
    for name in ("train", "test"):
        _time_batches(name, spans)
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        work(folder)
        return time.perf_counter() - start, sum(spans)


def _time_batches(name: str, spans: list[float]) -> None:
    hooks = keras.callbacks.CallbackList
    begin, end = (getattr(hooks, f"on_{name}_batch_{edge}") for edge in ("begin", "end"))

    def after_begin(*arguments: Any) -> None:
        begin(*arguments)
        spans.append(-time.perf_counter())

    def before_end(*arguments: Any) -> None:
        spans[-1] += time.perf_counter()
        end(*arguments)

    setattr(hooks, f"on_{name}_batch_begin", after_begin)
    setattr(hooks, f"on_{name}_batch_end", before_end)


def _rows(name: str, rounds: int) -> Iterator[dict[str, str]]:
    calls = _work(*_INPUTS[name])
    times: dict[str, list[tuple[float, float]]] = {label: [] for label in calls}
    for _ in range(rounds):
        for label, work in calls.items():
            times[label].append(processes.call(functools.partial(_seconds, work)))
    # Time over the batches' time cancels a change in the machine's speed between two runs.
    ratios = {label: np.divide(*np.transpose(pairs)) for label, pairs in times.items()}
    for label, bare in _BASELINES.items():
        low, middle, high = np.percentile(ratios[label] / ratios[bare] - 1, (0, 50, 100))
        yield {
            "Backend": keras.backend.backend(),
            "Input": name,
            "Call": label,
            "Seconds": f"{np.median(times[label], 0)[0]:.0f}",
            "Overhead": f"{middle:+.1%} ({low:+.1%} to {high:+.1%})",
        }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--inputs", nargs="*", choices=_INPUTS, default=list(_INPUTS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for name in args.inputs:
        print(markdown(list(_rows(name, args.rounds))))


if __name__ == "__main__":
    main()
