"""The search for an optimizer's rate and decay, on the validation data.

Unless `full_runs` is set, a trial first trains for a quarter of the epochs with the whole schedule,
and goes on to a full run only if that was promising. Judging a full run part-way would drop the
best ones, because a high rate or decay lags until the rate has fallen.

The search draws no random numbers and each run is stored under its settings, so a restart replays
the finished trials from the folder and then goes on.
"""

import itertools
import math
import statistics
from collections.abc import Sequence

import numpy as np

from keras_lrr.experiments.config import guide
from keras_lrr.experiments.config.recipe import CUSTOM, Recipe
from keras_lrr.experiments.config.registry import METHODS
from keras_lrr.experiments.errors import ExperimentError
from keras_lrr.experiments.reporting import outcome
from keras_lrr.experiments.runner import Runner
from keras_lrr.experiments.sampler import Sampler
from keras_lrr.experiments.storage.records import Record
from keras_lrr.experiments.training.loop import Trainer

# A point is the powers of two by which the rate, and rate × decay, differ from the starting ones.
_RATES, _DECAYS = (-7, 3), (-8, 4)
_FIRST_TRIALS = [(0, 0), (-1.5, 0), (1.5, 0), (0, 2), (-3.5, -4)]
# Results stay alike over about these distances.
_LENGTH_SCALES = (1.8, 4.0)
_SHORT_RUN = 4


def search(
    runner: Runner,
    recipe: Recipe,
    trials: int,
    full_runs: bool,
    seeds: Sequence[int] = (0,),
    prefix: str = "",
) -> tuple[list[Record], list[Record]]:
    """Return the trials' runs, and the best full run for each seed. `prefix` starts each cell."""
    centre = runner.planned(prefix, recipe.override(seed=seeds[0]))
    candidates = _candidates(centre)
    if trials > len(candidates):
        raise ExperimentError(f"trials must be at most {len(candidates)}. Received: {trials}")
    settings, points = list(candidates), np.array(list(candidates.values()))
    first = [int(np.abs(points - point).sum(1).argmin()) for point in _FIRST_TRIALS]
    sampler, runner.trainer = Sampler(points / _LENGTH_SCALES, first), Trainer(recipe.epochs)

    def run(rate: float, decay: float, epochs: int) -> list[Record]:
        # A warmup-cosine's trough cannot be above its peak. Any other schedule has one rate.
        changes = {"learning_rate": min(centre.recipe.learning_rate or 0, rate)}
        changes |= {recipe.peak_field: rate, "weight_decay": decay, "epochs": epochs}
        cell = f"{prefix}rate{rate:g}-decay{decay:g}-epochs{epochs}"
        plan = [(cell, recipe.override(**changes, seed=seed)) for seed in seeds]
        runs.extend(made := runner.run(plan, f"trial {len(results) + 1}/{trials}"))
        return made

    runs: list[Record] = []
    # Each trial's score after a full run, if it had one, and after its short run.
    results: list[tuple[float, float]] = []
    promising: list[float] = []
    best: list[Record] = []
    short_run = recipe.epochs if full_runs else math.ceil(recipe.epochs / _SHORT_RUN)
    while len(results) < trials:
        rate, decay = settings[sampler.propose(results)]
        made = run(rate, decay, short_run)
        short, full = outcome.score(made), -math.inf
        if short_run == recipe.epochs:
            full = short
        elif short > -math.inf and short >= statistics.median(promising or [short]):
            promising.append(short)
            full = outcome.score(made := run(rate, decay, recipe.epochs))
        if full > outcome.score(best):
            best = made
        results.append((full, short))
    return runs, best


def _candidates(centre: Record) -> dict[tuple[float, float], tuple[float, float]]:
    """Return the point of each rate and decay that may be tried."""
    recipe, decays = centre.recipe, guide.has_tunable_decay(centre.recipe)
    # With only a rate to search, a finer grid leaves room for as many trials.
    steps = 4 if decays else 32
    rate_powers = np.arange(_RATES[0] * steps, _RATES[1] * steps + 1) / steps
    decay_powers = np.arange(_DECAYS[0], _DECAYS[1] + 0.5, 0.5) if decays else [0.0]
    found = {}
    for rate_power, decay_power in itertools.product(rate_powers, decay_powers):
        rate = guide.rounded(recipe.peak_rate * 2**rate_power, 3 if rate_power % 0.25 else 2)
        multiple = 2**decay_power if decays else 0.0
        if recipe.optimizer == CUSTOM:
            decay = guide.rounded((recipe.weight_decay or 0) * multiple / 2**rate_power)
        else:
            length = recipe.epochs * centre.steps_per_epoch
            decay = guide.decay_for(METHODS[recipe.optimizer], rate, length, multiple)
        found[rate, decay] = rate_power, decay_power
    return found
