"""Runs the time-to-accuracy study, and rewrites its tables and plot in docs/.

Runs that the records already hold are not made again.
"""

import argparse
import functools
from pathlib import Path

from benchmarks.accuracy import records, report, workers
from benchmarks.accuracy.contenders import CONTENDERS
from benchmarks.accuracy.study import CHANGES, Study
from benchmarks.accuracy.workloads import HELD_OUT, WORKLOADS
from keras_lrr.experiments.methods import COMPARED

# In order. A stage's jobs run side by side, and need only what earlier stages recorded.
STAGES = {
    "tune": list(CONTENDERS),
    "target": ["adamw"],
    "lengths": ["shampoow-fast"],
    "changes": list(CHANGES),
    "guide": list(COMPARED),
    "time-target": ["adamw"],
    "time": [name for name in CONTENDERS if name != "adamw"],
}


def _applies(stage: str, workload: str) -> bool:
    if stage == "lengths":
        # The MLP's accuracy hardly depends on its decay.
        return workload in ("convnet", "transformer")
    return stage != ("changes" if workload == HELD_OUT else "guide")


def main() -> None:
    on_cpu = [name for name, workload in WORKLOADS.items() if not workload.gpu]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, default=Path(), help="the folder of mnist.npz and cifar100.npz")
    add("--workloads", nargs="+", choices=WORKLOADS, default=on_cpu)
    add("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--stages", nargs="*", choices=STAGES, default=list(STAGES))
    add("--workers", type=int, help="how many, on Linux; by default one run has the whole machine")
    add("--records", type=Path, default=records.FILE)
    add("--docs", type=Path, default=Path(__file__).parents[2] / "docs")
    args = parser.parse_args()

    for stage in (name for name in STAGES if name in args.stages):
        method = getattr(Study, stage.removesuffix("-target"))
        jobs = [
            functools.partial(method, Study(workload, args.data, args.records), contender)
            for workload in args.workloads
            for contender in STAGES[stage]
            if contender in args.only and _applies(stage, workload)
        ]
        if args.workers:
            workers.run(jobs, args.workers)
        else:
            for job in jobs:
                job()
    report.write(args.records, args.docs)


if __name__ == "__main__":
    main()
