"""How AutoShampoo's start-up, step and memory in `fit` grow with depth and with a table's rows.

It prints a table for the backend in KERAS_BACKEND. Linux only.
"""

import functools
import resource
from multiprocessing.connection import Connection

import keras
import numpy as np
from keras import layers

import keras_lrr
from benchmarks.accuracy import networks, race, text, trial
from benchmarks.accuracy.workloads import Splits, Workload
from keras_lrr._table import markdown

_BATCH, _CHECKPOINTS = 32, (1, 16, 48)


def _table(rows: int) -> keras.Model:
    tokens = keras.Input((text.LENGTH,), dtype="int32")
    return keras.Sequential([tokens, layers.Embedding(rows, 32), layers.Dense(10)])


_NETWORKS = {
    "Transformer, 2 blocks": (functools.partial(networks.transformer, depth=2), text.VOCABULARY),
    "Transformer, 20 blocks": (functools.partial(networks.transformer, depth=20), text.VOCABULARY),
    "Table of 100,000 × 32": (functools.partial(_table, 10**5), 10**5),
    "Table of 1,000,000 × 32": (functools.partial(_table, 10**6), 10**6),
}


def _measure(name: str, optimizer: type, pipe: Connection) -> None:
    network, vocabulary = _NETWORKS[name]
    x = np.random.default_rng(0).integers(0, vocabulary, (2048, text.LENGTH), "int32")
    splits = Splits(*[(x, x % 10)] * 3)
    task = Workload(name, network, lambda _: splits, _BATCH, _CHECKPOINTS[-1], "loss", (0, 0))
    seconds: list[float] = []

    def note(model: keras.Model, step: int, at: float) -> bool:
        seconds.append(at)
        return True

    trial.run(task, splits, optimizer, 0, _CHECKPOINTS, note)
    step = (seconds[2] - seconds[1]) / (_CHECKPOINTS[2] - _CHECKPOINTS[1])
    pipe.send((seconds[0], 1000 * step, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))


def main() -> None:
    rows = []
    for name in _NETWORKS:
        pair = [
            race.reply(race.in_a_process(functools.partial(_measure, name, optimizer)))
            for optimizer in (keras_lrr.AutoShampoo, keras.optimizers.AdamW)
        ]
        columns = {"Start-up, s": ".1f", "Step, ms": ".0f", "Peak memory, MiB": ".0f"}
        figures = zip(columns.items(), *pair, strict=True)
        cells = {
            column: f"{ours:{form}} ({adamw:{form}})" for (column, form), ours, adamw in figures
        }
        rows.append({"Backend": keras.backend.backend(), "Network": name} | cells)
    print(markdown(rows))


if __name__ == "__main__":
    main()
