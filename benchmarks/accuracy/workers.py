"""Running jobs side by side, each process on a core of its own. Linux only."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def _take_a_core(cores: Any) -> None:
    os.sched_setaffinity(0, {cores.get()})


def run(jobs: Sequence[Callable[[], Any]], workers: int) -> None:
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    context, available = multiprocessing.get_context("spawn"), sorted(os.sched_getaffinity(0))
    cores = context.Queue()
    for core in available:
        cores.put(core)
    with ProcessPoolExecutor(min(workers, len(available)), context, _take_a_core, (cores,)) as pool:
        for done in [pool.submit(job) for job in jobs]:
            done.result()
