"""`tune`: Optuna's search for the rate and the decay, on the validation split.

A trial first trains for a quarter of the epochs with the whole schedule, and goes on to a full
run only if that was promising. Judging a full run part-way would drop the best ones, because
a high rate or decay lags until the rate has fallen.

The search is seeded and each run is stored under its settings, so a restart replays the
finished trials from the folder and then goes on.
"""

import math
from collections.abc import Iterator

import optuna

from keras_lrr.experiments import methods
from keras_lrr.experiments.errors import ExperimentError
from keras_lrr.experiments.recipe import Recipe
from keras_lrr.experiments.records import Record
from keras_lrr.experiments.runner import Runner

# Settings are the guide's times whole powers of these, so that near twins are one trial.
_RATE_STEP, _SHRINKAGE_STEP = 2**0.5, 2.0
_RATES, _SHRINKAGES = (-14, 6), (-6, 4)
_FIRST_TRIALS = [(0, 0), (-3, 0), (3, 0), (0, 2), (-7, -3)]
_SHORT_RUN = 4


def search(runner: Runner, recipe: Recipe, trials: int) -> tuple[list[Record], Record]:
    """Return the trials' runs, and the full run with the best validation accuracy."""
    if not recipe.validation:
        raise ExperimentError("tune chooses on a validation split, so --validation cannot be 0.")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(n_startup_trials=len(_FIRST_TRIALS), seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=1),
    )
    for rate, shrinkage in _FIRST_TRIALS:
        study.enqueue_trial({"rate": rate, "shrinkage": shrinkage})
    steps_per_epoch = runner.planned("", recipe).steps_per_epoch
    lengths = sorted({math.ceil(recipe.epochs / _SHORT_RUN), recipe.epochs})
    runs: list[Record] = []
    for number, (trial, point) in enumerate(_new_points(study, recipe, trials), 1):
        for epochs in lengths:
            candidate = _candidate(recipe.override(epochs=epochs), steps_per_epoch, *point)
            cell = f"rate{candidate.peak_rate:g}-decay{candidate.weight_decay:g}-epochs{epochs}"
            [run] = runner.run([(cell, candidate)], title=f"trial {number}/{trials}")
            runs.append(run)
            if epochs == recipe.epochs or run.status == "diverged":
                pruned = run.status == "diverged"
                break
            trial.report(_score(run), 0)
            if pruned := trial.should_prune():
                break
        if pruned:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        else:
            study.tell(trial, _score(run))
    finished = [r for r in runs if r.status == "finished" and r.recipe.epochs == recipe.epochs]
    if not finished:
        raise ExperimentError("Every trial diverged. Check the data and any --option.")
    return runs, max(finished, key=_score)


def _new_points(
    study: optuna.Study, recipe: Recipe, count: int
) -> Iterator[tuple[optuna.Trial, tuple[int, int]]]:
    """Yield up to `count` trials with settings that have not been tried."""
    decays = methods.METHODS[recipe.optimizer].decoupled
    seen: set[tuple[int, int]] = set()
    for _ in range(20 * count):
        trial = study.ask()
        rate = trial.suggest_int("rate", *_RATES)
        point = rate, trial.suggest_int("shrinkage", *_SHRINKAGES) if decays else 0
        if point in seen:
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
            continue
        seen.add(point)
        yield trial, point
        if len(seen) == count:
            return


def _candidate(recipe: Recipe, steps_per_epoch: int, rate_power: int, power: int) -> Recipe:
    method = methods.METHODS[recipe.optimizer]
    rate = float(f"{recipe.peak_rate * _RATE_STEP**rate_power:.2g}")
    shrinkage = (method.shrinkage or 1.0) * _SHRINKAGE_STEP**power if method.decoupled else 0.0
    decay = methods.decay_for(shrinkage, rate, recipe.epochs * steps_per_epoch)
    if recipe.max_learning_rate is None:
        return recipe.override(learning_rate=rate, weight_decay=decay)
    trough = min(recipe.learning_rate, rate)
    return recipe.override(learning_rate=trough, max_learning_rate=rate, weight_decay=decay)


def _score(run: Record) -> float:
    """Validation accuracy, with the loss to part the ties that a small split gives."""
    last = run.history[-1]
    return last["held_out_accuracy"] - 1e-4 * min(last["held_out_loss"], 9.0)
