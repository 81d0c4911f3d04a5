"""Schedules at their boundaries, against the formulas and against Keras's own."""

import json
import math

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_lrr import CosineAnnealing, StepDecay, WarmupCosine

pytestmark = pytest.mark.core


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (StepDecay(1, 10), {0: 1, 9: 1, 10: 0.1, 19: 0.1, 20: 0.01}),
        (StepDecay(2, 10, 0.5, warmup_steps=4), {0: 0.5, 3: 2, 4: 2, 9: 2, 10: 1}),
        (StepDecay(1, 20_000_001), {20_000_000: 1, 20_000_001: 0.1}),
        (CosineAnnealing(1, 100), {0: 1, 50: 0.5005, 100: 1e-3, 10**6: 1e-3}),
        (CosineAnnealing(1, 110, 0, warmup_steps=10), {0: 0.1, 9: 1, 10: 1, 60: 0.5, 110: 0}),
        (CosineAnnealing(1, 4, 0.1, warmup_steps=4), {0: 0.25, 3: 1, 4: 0.1, 9: 0.1}),
        (
            WarmupCosine(total_steps=100),
            {0: 2e-3, 4: 1e-2, 23: 1e-4, 42: 1e-2, 99: 1e-4, 500: 1e-4},
        ),
        (WarmupCosine(total_steps=1), {0: 1e-2, 1: 1e-4}),
        (WarmupCosine(0, 1, warmup_steps=2, half_period_steps=4), {0: 0.5, 3: 0.5, 5: 0, 81: 1}),
    ],
)
def test_boundaries(schedule, rates):
    copy = keras.optimizers.schedules.deserialize(
        json.loads(json.dumps(keras.optimizers.schedules.serialize(schedule)))
    )
    for step, rate in rates.items():
        assert float(schedule(step)) == pytest.approx(rate, rel=1e-5, abs=1e-10), step
        assert float(copy(keras.Variable(step, dtype="int", trainable=False))) == float(
            schedule(step)
        )


def test_against_keras():
    steps, schedules = np.arange(130), keras.optimizers.schedules
    for ours, theirs in [
        (StepDecay(0.3, 17, 0.7), schedules.ExponentialDecay(0.3, 17, 0.7, staircase=True)),
        (CosineAnnealing(0.3, 111, 0.02), schedules.CosineDecay(0.3, 111, alpha=0.02)),
    ]:
        np.testing.assert_allclose(ours(steps), theirs(steps), rtol=1e-5)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(total=st.integers(2, 10**5), cycles=st.integers(1, 6), place=st.floats(0, 1.2))
def test_warmup_cosine_follows_its_formula(total, cycles, place):
    warmup, s = max(1, total // 20), 1 + int(place * total)
    half_period = (total - warmup) / (2 * cycles - 1)
    wave = 0.1 + 0.45 * (1 + math.cos(math.pi * (min(s, total) - warmup) / half_period))
    actual = float(WarmupCosine(0.1, 1, total_steps=total, cycles=cycles)(s - 1))
    assert actual == pytest.approx(s / warmup if s <= warmup else wave, abs=1e-5)


@pytest.mark.parametrize(
    ("make", "argument"),
    [
        (lambda: StepDecay(-1, 10), "initial_learning_rate"),
        (lambda: StepDecay(1, 0), "step_size"),
        (lambda: StepDecay(1, 10, math.nan), "factor"),
        (lambda: StepDecay(1, 10, warmup_steps=-1), "warmup_steps"),
        (lambda: CosineAnnealing(math.nan, 10), "initial_learning_rate"),
        (lambda: CosineAnnealing(1, 10.5), "total_steps"),
        (lambda: CosineAnnealing(1, 10, 2), "final_fraction"),
        (lambda: CosineAnnealing(1, 10, warmup_steps=11), "warmup_steps"),
        (lambda: WarmupCosine(), "total_steps"),
        (lambda: WarmupCosine(half_period_steps=3), "warmup_steps"),
        (lambda: WarmupCosine(warmup_steps=1, half_period_steps=0), "half_period_steps"),
    ],
)
def test_a_bad_argument_is_named(make, argument):
    with pytest.raises(ValueError, match=f"`{argument}`"):
        make()
