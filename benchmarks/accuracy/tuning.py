"""The search for AdamW's rate and weight decay, on the validation split."""

import functools
from pathlib import Path

import keras

from benchmarks.accuracy import records, search, trial
from benchmarks.accuracy.contenders import tuned_adamw
from benchmarks.accuracy.search import Point
from benchmarks.accuracy.workloads import WORKLOADS

TRIALS = 12
_FACTORS = {"rate": 2.0, "shrinkage": 3.0}


def tune(workload: str, folder: Path, file: Path) -> Point:
    """Return the best settings. Only the trials that `file` lacks are run, all with seed 0."""
    task = WORKLOADS[workload]
    prepared = functools.cache(lambda: (task.load(folder), trial.Scorer(task)))

    def score(point: Point) -> float:
        key = {"stage": "tune", "workload": workload, "point": point}
        if not records.find(file, **key):
            splits, scorer = prepared()

            def record(model: keras.Model, step: int, seconds: float) -> bool:
                scorer.model.set_weights(model.get_weights())
                records.add(file, key | {"validation": scorer.quality(splits.validation)})
                return False

            trial.run(task, splits, lambda: tuned_adamw(point, task.steps), 0, [task.steps], record)
        return task.score(records.find(file, **key)[0]["validation"])

    start = dict(zip(_FACTORS, map(float, task.start), strict=True))
    return max([search.maximise(score, start, _FACTORS, TRIALS), *task.more_trials], key=score)
