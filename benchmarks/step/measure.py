"""One process's share of the benchmark: one backend, one model, contenders interleaved."""

import json
import math
import statistics
import sys
from typing import Any

import keras

from benchmarks.step import contenders
from benchmarks.step.contenders import BACKEND, SHAMPOO, Contender
from benchmarks.step.workloads import WORKLOADS

STATISTICS, ROOTS = SHAMPOO["statistics_interval"], SHAMPOO["root_interval"]


def gpu_name() -> str | None:
    if BACKEND == "jax":
        import jax

        return jax.devices()[0].device_kind if jax.default_backend() == "gpu" else None
    if BACKEND == "torch":
        import torch

        return torch.cuda.get_device_name() if torch.cuda.is_available() else None
    import tensorflow as tf

    gpus = tf.config.list_physical_devices("GPU")
    return tf.config.experimental.get_device_details(gpus[0])["device_name"] if gpus else None


def mirrored(gpu: bool) -> Any:
    import tensorflow as tf

    if gpu:
        return tf.distribute.MirroredStrategy()
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def interleave(entries: dict[str, Contender], rounds: int) -> dict[str, Any]:
    """Seconds of each one's first step, and of its mean step in each round.

    A round is a whole number of statistics intervals. A root step is timed apart and counted
    once in every root interval.
    """
    results: dict[str, Any] = {}
    steps = {}
    for name, entry in entries.items():
        results[name] = {"first": entry.seconds(1), "steps": [], "root": 0.0}
        entry.seek(ROOTS)
        # Twice, since outputs fed back as inputs can set off a second compilation.
        interval = min(entry.seconds(1) for _ in range(2)) * entry.cycle / entry.group
        steps[name] = entry.cycle * min(40, math.ceil(entry.round_seconds / interval))
    for _ in range(rounds):
        for name, entry in entries.items():
            entry.seek(ROOTS)
            results[name]["steps"].append(entry.seconds(steps[name]) / steps[name])
    for name, entry in entries.items():
        if entry.periodic:
            extras = []
            # A slow root step is long enough to be timed once.
            while len(extras) < 3 and sum(extras) < 1:
                entry.seek(2 * ROOTS - STATISTICS)
                ordinary = STATISTICS * statistics.median(results[name]["steps"])
                extras.append(max(0.0, entry.seconds(STATISTICS) - ordinary))
            results[name]["root"] = root = min(extras)
            results[name]["steps"] = [step + root / ROOTS for step in results[name]["steps"]]
    return results


def measure(job: dict[str, Any]) -> dict[str, Any]:
    gpu = gpu_name()
    strategy = mirrored(bool(gpu)) if job["setup"] == "mirrored" else None
    workload = WORKLOADS[job["model"]]
    record = job | {"device": gpu or "CPU", "keras": keras.__version__}
    if job["kind"] == "fit":
        keras.config.set_dtype_policy("mixed_bfloat16" if gpu else "float32")
        fits = {n: contenders.Fit(n, workload, strategy, bool(gpu)) for n in job["names"]}
        return record | {"results": interleave(fits, job["rounds"])}
    model = workload.build()

    def enter(name: str) -> Contender:
        if name in contenders.OPTIMIZERS:
            return contenders.Apply(name, model, strategy, bool(gpu))
        if name == "products":
            return contenders.BareProducts(model, bool(gpu))
        return contenders.TorchPeer(name, model, bool(gpu))

    entries = {name: enter(name) for name in job["names"]}
    return record | {"results": interleave(entries, job["rounds"])}


if __name__ == "__main__":
    print(json.dumps(measure(json.loads(sys.argv[1]))))
