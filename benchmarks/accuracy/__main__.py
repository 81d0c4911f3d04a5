"""Runs the time-to-accuracy study, and rewrites its tables and plots in docs/.

Runs that the records already hold are not made again.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.accuracy import records, report, study
from benchmarks.accuracy.contenders import CONTENDERS, OURS
from benchmarks.accuracy.study import Study
from benchmarks.accuracy.workloads import WORKLOADS

STAGES = ("tune", "time", "rates")
_QUICK_WORKLOADS = ["transformer", "dense", "tabular"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, default=Path(), help="the folder that holds the data sets")
    add("--workloads", nargs="+", choices=WORKLOADS, help="by default, all that suit a CPU")
    add("--only", nargs="+", choices=CONTENDERS, default=study.available())
    add("--seeds", nargs="+", type=int, default=[1, 2, 3])
    add("--stages", nargs="*", choices=STAGES, default=STAGES)
    add("--records", type=Path, default=records.FILE)
    add("--docs", type=Path, default=Path(__file__).parents[2] / "docs")
    add("--quick", action="store_true", help="one seed, no peers, and a table that is only printed")
    args = parser.parse_args()
    if args.quick:
        return _quick(args)

    on_cpu = [name for name, workload in WORKLOADS.items() if not workload.gpu]
    for workload in args.workloads or on_cpu:
        runs = Study(workload, args.data, args.records)
        if "tune" in args.stages:
            runs.tune()
        for seed in args.seeds if "time" in args.stages else ():
            runs.time(args.only, seed)
        if "rates" in args.stages:
            runs.rates()
    report.write(args.records, args.docs)


def _quick(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "records.jsonl")
        records.add(file, *records.find(args.records, stage="tune"))
        for workload in (args.workloads or _QUICK_WORKLOADS) if "time" in args.stages else ():
            Study(workload, args.data, file).time(["adamw", "tuned", OURS], seed=1)
        print(report.times(records.find(file)))


if __name__ == "__main__":
    main()
