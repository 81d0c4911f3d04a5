"""How the first step, the later steps and the peak memory of `fit` compare with AdamW's.

It prints a table for the backend in KERAS_BACKEND. Each run has a process of its own. Linux only.
"""

import argparse
import functools
import resource
import sys

import keras
import numpy as np

from benchmarks import processes
from benchmarks.accuracy import contenders
from benchmarks.step.contenders import set_counters
from benchmarks.step.workloads import WORKLOADS
from keras_lrr._table import markdown
from keras_lrr.experiments import compare

_MODELS = [
    *("transformer-2", "transformer-12", "transformer-20"),
    *("mobilenet-v2", "densenet121", "resnet18", "embedding"),
]
_STEPS = 2


def _measure(name: str, label: str) -> tuple[float, float, float]:
    """Return the first step's seconds, a later step's, and the peak memory in MiB."""
    workload = WORKLOADS[name]
    data = workload.data(model := workload.build(), _STEPS * workload.cpu_batch)

    def skip_early_steps(epoch: int, logs: object) -> None:
        # They refresh the roots far more often than the rest of a run does.
        if epoch == 0:
            set_counters(model.optimizer, 500)

    [record] = compare(
        lambda: model,
        data,
        validation_data=data,
        optimizers={label: contenders.maker(label, {})},
        epochs=10,
        batch_size=workload.cpu_batch,
        verbose=False,
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        validation_freq=[],
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=skip_early_steps)],
    ).records
    step = np.mean([epoch["training_seconds"] for epoch in record.history[2:]]) / _STEPS
    return (
        record.first_step_seconds,
        step,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--models", nargs="*", choices=WORKLOADS, default=_MODELS)
    parser.add_argument("--rounds", type=int, default=1, help="runs to take the median of")
    arguments, rows = parser.parse_args(), []
    for name in arguments.models:
        labels = (contenders.ADAMW, contenders.OURS, "ShampooW()")
        rounds = [
            [processes.call(functools.partial(_measure, name, label)) for label in labels]
            for _ in range(arguments.rounds)
        ]
        first, step, peak = np.median(rounds, 0).T
        rows.append(
            {
                "Backend": keras.backend.backend(),
                "Model": name,
                "First step, s": " / ".join(f"{x:.1f}" for x in first),
                "Step, ms": " / ".join(f"{1000 * x:.0f}" for x in step),
                "Peak, MiB": " / ".join(f"{x:.0f}" for x in peak),
            }
        )
        print(*rows[-1].values(), sep=" | ", file=sys.stderr)
    print(markdown(rows) if rows else "")


if __name__ == "__main__":
    main()
