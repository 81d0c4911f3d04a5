"""One timed training run."""

import functools
import itertools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from benchmarks.accuracy import peers
from benchmarks.accuracy.workloads import WORKLOADS, Pair, Splits
from keras_lrr.experiments.feed import Feed
from keras_lrr.experiments.network import count_weights

_STEPS_PER_GPU_EXECUTION = 30
_BATCHES_FOR_STATISTICS = 50


@functools.lru_cache(1)
def _splits(workload: str, folder: Path) -> Splits:
    return WORKLOADS[workload].load(folder)


@functools.cache
def _model(workload: str, seed: int) -> tuple[keras.Model, list[Any]]:
    keras.config.set_dtype_policy("mixed_bfloat16" if WORKLOADS[workload].gpu else "float32")
    keras.utils.set_random_seed(seed)
    model = WORKLOADS[workload].network()
    return model, [(variable, variable.numpy().copy()) for variable in model.variables]


def _figures(model: keras.Model, split: Pair) -> dict[str, float]:
    logs = model.evaluate(*split, batch_size=250, verbose=0, return_dict=True)
    if not math.isfinite(logs["loss"]):
        return {"loss": math.inf, "accuracy": 0.0}
    return {"loss": round(logs["loss"], 4), "accuracy": round(100 * logs["accuracy"], 2)}


def run(
    folder: Path, workload: str, make: Callable[[int], Any], steps: int, seed: int, tested: bool
) -> dict[str, Any]:
    """Train from the seed's weights. The clock runs from making the optimizer to the last step.

    `make` takes the number of weights.
    """
    task, splits = WORKLOADS[workload], _splits(workload, folder)
    model, start = _model(workload, seed)
    for variable, value in start:
        variable.assign(value)
    batches = functools.partial(splits.batches, task.batch_size, seed)
    feed = Feed(batches, steps, batch_bytes=next(batches())[0].nbytes)
    if keras.backend.backend() == "jax":
        import jax

        jax.clear_caches()

    clock = time.perf_counter()
    optimizer = make(count_weights(model))
    model.compile(
        optimizer,
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        steps_per_execution=math.gcd(steps, _STEPS_PER_GPU_EXECUTION) if task.gpu else 1,
    )
    started: list[float] = []

    def note_start(batch: int, logs: Any) -> None:
        if batch and not started:
            started.append(time.perf_counter() - clock)

    watch = keras.callbacks.LambdaCallback(on_train_batch_begin=note_start)
    model.fit(feed, shuffle=False, verbose=0, callbacks=[watch])
    seconds = time.perf_counter() - clock
    if isinstance(optimizer, peers.ScheduleFreeAdamW):
        optimizer.swap_in_average(model, itertools.islice(batches(), _BATCHES_FOR_STATISTICS))

    result = {"seconds": round(seconds, 2), "start_up": round(started[0], 2)}
    result["validation"] = _figures(model, splits.validation)
    return result | ({"test": _figures(model, splits.test)} if tested else {})
