"""Runs the time-to-accuracy study, and rewrites its tables and plots in docs/.

Runs that the records already hold are not made again.
"""

import argparse
import tempfile
from pathlib import Path

import keras

from benchmarks.accuracy import contenders, report, study
from benchmarks.accuracy.study import Study
from benchmarks.accuracy.workloads import WORKLOADS

STAGES = ("time", "rates")
_QUICK_WORKLOADS = ["transformer", "dense", "tabular"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    available = [c for c in contenders.ALL if c != "SOAP()" or keras.backend.backend() == "torch"]
    add("--data", type=Path, default=Path(), help="the folder that holds the data sets")
    add("--workloads", nargs="+", choices=WORKLOADS, help="by default, all that suit a CPU")
    add("--only", nargs="+", choices=contenders.ALL, default=available)
    add("--seeds", nargs="+", type=int, default=[1, 2, 3])
    add("--stages", nargs="*", choices=STAGES, default=STAGES)
    add("--records", type=Path, default=study.RECORDS)
    add("--docs", type=Path, default=Path(__file__).parents[2] / "docs")
    add("--quick", action="store_true", help="one seed, no peers, and a table that is only printed")
    args = parser.parse_args()
    if args.quick:
        return _quick(args)

    on_cpu = [name for name, workload in WORKLOADS.items() if not workload.gpu]
    for workload in args.workloads or on_cpu:
        runs = Study(workload, args.data, args.records)
        for seed in args.seeds if "time" in args.stages else ():
            runs.time(args.only, seed)
        if "rates" in args.stages:
            runs.rates()
    report.write(args.records, args.docs)


def _quick(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for workload in (args.workloads or _QUICK_WORKLOADS) if "time" in args.stages else ():
            Study(workload, args.data, Path(folder)).time(contenders.ALL[:3], seed=1)
        print(report.times(Path(folder)))


if __name__ == "__main__":
    main()
