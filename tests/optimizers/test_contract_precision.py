"""The contract, part 2: precision and hard gradients."""

import math

import harness
import keras
import numpy as np
import oracle
import pytest
from harness import (
    array,
    assert_close,
    assert_finite,
    every_optimizer,
    fit,
    make,
    problem,
    small_data,
    small_model,
    train,
    variables_of,
)

import keras_lrr


@every_optimizer
@pytest.mark.parametrize(("dtype", "step"), [("float16", 2**-10), ("bfloat16", 2**-7)])
def test_half_variables_have_float32_state(name, dtype, step):
    # The gradients' squares underflow in half precision, and weights near zero show every step.
    weights, history = problem(steps=16, scale=1e-4)
    history = [[array(keras.ops.cast(g, dtype)) for g in gradients] for gradients in history]
    flat = {"learning_rate": 0.01, "warmup_steps": 0} if name == "WuCAdam" else {}
    options = {"use_ema": True, "ema_momentum": 0, "gradient_accumulation_steps": 2}
    optimizer = make(name, weight_decay=None, **flat, **options)
    weights = [0 * w for w in weights]
    variables = variables_of(weights, dtype)
    pairs = zip(history[::2], history[1::2], strict=True)
    means = [[(a + b) / 2 for a, b in zip(*pair, strict=True)] for pair in pairs]
    after = train(optimizer, variables, history)
    for actual, expected in zip(after, oracle.run(optimizer, weights, means), strict=True):
        assert np.linalg.norm(actual - expected.w) < 4 * step * np.linalg.norm(expected.w)
    assert {v.dtype for v in optimizer.variables if "float" in v.dtype} == {"float32"}
    optimizer.finalize_variable_values(variables)
    assert_close(variables, after, atol=0)


@harness.cases("ShampooW-extras", "RAdam")
def test_float64_variables_keep_their_digits(name):
    weights, history = problem()
    # A flat schedule at a rate that float32, which Keras keeps rates in, holds exactly.
    flat = {"max_learning_rate": 2**-7, "warmup_steps": 0} if name == "WuCAdam" else {}
    optimizer = make(name, learning_rate=2**-7, global_clipnorm=50.0, **flat)
    with harness.float64_enabled():
        actual = train(optimizer, variables_of(weights, "float64"), history)
    assert_close(actual, [o.w for o in oracle.run(optimizer, weights, history)], 1e-11, 1e-11)


@harness.cases("AdaGradW", of=harness.OURS)
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_tracks_float32(name, policy):
    mixed, plain = small_model(make(name), policy), small_model(make(name))
    assert hasattr(mixed.optimizer, "inner_optimizer") == (policy == "mixed_float16")
    losses = [fit(model, small_data(), epochs=3)["loss"] for model in (mixed, plain)]
    np.testing.assert_allclose(*losses, rtol=0.03)
    assert losses[0][-1] < losses[0][0]


@harness.cases("AutoShampoo", "ShampooW")
@pytest.mark.parametrize("mode", harness.MODES[-1:])
def test_hard_gradients_leave_everything_finite(name, mode):
    rng = np.random.default_rng(0)
    kinds = [np.zeros((9, 9)), np.ones((9, 9)), np.outer(*rng.standard_normal((2, 9)))]
    kinds = [scale * g for scale in (1, 1e-25, 1e15) for g in kinds]
    kinds += [g[0] for g in kinds]
    # The last step brings new directions to stale roots.
    history = [kinds] * 6 + [[1e15 * rng.standard_normal(g.shape) for g in kinds]]
    intervals = {"statistics_interval": 2, "root_interval": 3} if name.startswith("Shampoo") else {}
    extras = harness.EXTRAS if name.endswith("extras") else {}
    optimizer = make(name) if name == "WuCAdam" else harness.kind(name)(**intervals, **extras)
    variables = variables_of([np.ones(g.shape) for g in kinds])
    train(optimizer, variables, history, mode)
    assert_finite(variables + optimizer.variables)
    if intervals:
        assert int(optimizer.failed_roots) == 0


@harness.cases("ShampooW", of=harness.OURS)
def test_a_nan_gradient_shows_as_a_nan_loss(name):
    x, y = small_data()
    y[0] = np.nan
    model = small_model(make(name))
    fit(model, (x, y))
    assert math.isnan(fit(model, small_data())["loss"][0])


@pytest.mark.parametrize("mode", harness.MODES)
def test_a_failed_root_keeps_the_last_and_is_counted(mode):
    weights, history = problem([(10, 4), (4, 4)], steps=3)
    history[2][0][0, 0] = 1e25  # Its square overflows in one left block and the right one.
    optimizer = make("ShampooW", statistics_interval=1)
    variables = variables_of(weights)
    train(optimizer, variables, history[:2], mode)
    roots = {v.name: array(v) for v in optimizer.variables if "_root_0" in v.name}
    train(optimizer, variables, history[2:], mode)
    kept = [
        bool((block == old).all())
        for v in optimizer.variables
        if v.name in roots
        for block, old in zip(array(v), roots[v.name], strict=True)
    ]
    assert kept == [True, False, True]
    assert int(optimizer.failed_roots) == 2


@harness.cases("AdaGradW", "RAdam")
def test_step_twenty_million(name):
    start = 20_000_000 - 3
    weights, history = problem([(3,), (7, 4)], steps=8)
    run_length = {"total_steps": 30_000_000} if name == "WuCAdam" else {"learning_rate": 1e-5}
    optimizer, variables = make(name, **run_length), variables_of(weights)
    optimizer.build(variables)
    optimizer.iterations.assign(start)
    harness.counter(optimizer).assign([start] * 2)
    expected = [o.w for o in oracle.run(optimizer, weights, history, (), start + 1, start)]
    assert_close(train(optimizer, variables, history, harness.MODES[-1]), expected)
    assert int(optimizer.iterations) == start + 8


@harness.on_torch
def test_huge_whole_factors_are_refused_before_allocating():
    table = keras.Variable("zeros", (60_000, 2), name="table")
    optimizer = keras_lrr.ShampooW(block_size=None, use_ema=True)
    with pytest.raises(ValueError, match=r"26\.8 GiB of it for 'table'.*limit is 4 GiB"):
        optimizer.build([table])
    assert len(optimizer.variables) == 2 and not optimizer.built


@harness.on_torch
def test_state_sizes():
    def words(optimizer):
        optimizer.build([keras.Variable("zeros", (60_000, 64)), keras.Variable("zeros", (64,))])
        return sum(
            math.prod(v.shape) for v in optimizer.variables if "updates" not in v.name and v.ndim
        )

    assert words(keras_lrr.AdaGradW()) == 60_000 * 64 + 64
    assert words(keras_lrr.ShampooW()) == 2 * (60_000 + 64 * 64) + 64 + 3
