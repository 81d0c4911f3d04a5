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

from keras_lrr.experiments import guide
from keras_lrr.experiments.errors import ExperimentError
from keras_lrr.experiments.methods import METHODS
from keras_lrr.experiments.recipe import Recipe
from keras_lrr.experiments.records import Record
from keras_lrr.experiments.runner import Runner

# Settings are the guide's times whole powers of these, so that near twins are one trial.
_RATE_STEP, _DECAY_STEP = 2**0.5, 2.0
_RATES, _DECAYS = (-14, 6), (-8, 4)
_FIRST_TRIALS = [(0, 0), (-3, 0), (3, 0), (0, 2), (-7, -4)]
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
    for rate, decay in _FIRST_TRIALS:
        study.enqueue_trial({"rate": rate, "decay": decay})
    centre = runner.planned("", recipe)
    runs: list[Record] = []
    for number, (trial, point) in enumerate(_new_points(study, recipe, trials), 1):
        runs += _try(runner, trial, _candidate(recipe, centre, *point), f"trial {number}/{trials}")
    finished = [run for run in runs if _is_whole(run, recipe)]
    if not finished:
        raise ExperimentError("Every trial diverged. Check the data and any --option.")
    return runs, max(finished, key=_score)


def _try(runner: Runner, trial: optuna.Trial, recipe: Recipe, title: str) -> list[Record]:
    """Make the short run and, if it earns one, the full run, and tell the study the outcome."""
    runs: list[Record] = []
    for epochs in sorted({math.ceil(recipe.epochs / _SHORT_RUN), recipe.epochs}):
        cell = f"rate{recipe.peak_rate:g}-decay{recipe.weight_decay:g}-epochs{epochs}"
        runs += runner.run([(cell, recipe.override(epochs=epochs))], title)
        if _is_whole(runs[-1], recipe):
            trial.study.tell(trial, _score(runs[-1]))
            return runs
        if runs[-1].status == "diverged":
            break
        trial.report(_score(runs[-1]), 0)
        if trial.should_prune():
            break
    trial.study.tell(trial, state=optuna.trial.TrialState.PRUNED)
    return runs


def _is_whole(run: Record, recipe: Recipe) -> bool:
    return run.status == "finished" and run.recipe.epochs == recipe.epochs


def _new_points(
    study: optuna.Study, recipe: Recipe, count: int
) -> Iterator[tuple[optuna.Trial, tuple[int, int]]]:
    """Yield up to `count` trials with settings that have not been tried."""
    decays = guide.is_decoupled(recipe)
    seen: set[tuple[int, int]] = set()
    for _ in range(20 * count):
        trial = study.ask()
        rate = trial.suggest_int("rate", *_RATES)
        point = rate, trial.suggest_int("decay", *_DECAYS) if decays else 0
        if point in seen:
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
            continue
        seen.add(point)
        yield trial, point
        if len(seen) == count:
            return


def _candidate(recipe: Recipe, centre: Record, rate_power: int, decay_power: int) -> Recipe:
    rate = guide.two_digits(centre.recipe.peak_rate * _RATE_STEP**rate_power)
    multiple = _DECAY_STEP**decay_power if guide.is_decoupled(recipe) else 0.0
    steps = recipe.epochs * centre.steps_per_epoch
    decay = guide.decay_for(METHODS[recipe.optimizer], rate, steps, multiple)
    # A warmup-cosine's trough cannot be above its peak. Any other schedule has one rate.
    rates = {"learning_rate": min(centre.recipe.learning_rate or 0, rate)}
    rates[recipe.peak_field] = rate
    return recipe.override(weight_decay=decay, **rates)


def _score(run: Record) -> float:
    """Validation accuracy, with the loss to part the ties that a small split gives."""
    last = run.history[-1]
    return last["held_out_accuracy"] - 1e-4 * min(last["held_out_loss"], 9.0)
