"""The contract, part 7: the loss's scale, vanished gradients, and each variable's own count."""

import harness
import keras
import numpy as np
import oracle
import pytest
from harness import array, assert_close, make, problem, train, variables_of
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_lrr

SHAPES = [(3,), (7, 4), (7, 4), (5000,)]
COMPILED = harness.MODES[-1]
FAST = {"momentum": 0.9, "statistics_decay": 0.95, "squared": True, "statistics_interval": 2}
SCALE_FREE = {
    "AutoShampoo": keras_lrr.AutoShampoo,
    "ShampooW": lambda: keras_lrr.ShampooW(block_size=5),
    "Shampoo": lambda: keras_lrr.Shampoo(weight_decay=None),
    "fast": lambda: keras_lrr.ShampooW(root_interval=4, **FAST),
    "forgetting": lambda: keras_lrr.ShampooW(statistics_decay=0.5, momentum=0.9, root_interval=4),
}
on_torch = pytest.mark.backend("torch")
pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist")


def scaled(history, factor):
    return [[factor * g for g in gradients] for gradients in history]


@on_torch
@pytest.mark.parametrize("name", SCALE_FREE)
@settings(max_examples=8, derandomize=True, deadline=None)
@given(exponent=st.floats(-6, 6), seed=st.integers(0, 99), late=st.integers(0, 12))
def test_scaling_all_gradients_changes_nothing(name, exponent, seed, late):
    weights, history = problem([(3,), (7, 4), (9, 5), (8193, 2)], 24, 1e-3, seed)
    for gradients in history[:late]:
        gradients[1] *= 0
    plain, other = (
        train(SCALE_FREE[name](), variables_of(weights), scaled(history, factor))
        for factor in (1, 10**exponent)
    )
    assert_close(other, plain, atol=1e-3)
    assert all(np.abs(a - b).max() > 0.002 for a, b in zip(plain, weights, strict=True))


@pytest.mark.parametrize("extras", [{}, pytest.param(FAST, marks=on_torch)])
def test_the_relative_epsilon_follows_its_definition(extras):
    weights, history = problem([(12, 4), (12, 4), (8193, 2), (3,)], steps=12, scale=1e-7)
    optimizer = keras_lrr.ShampooW(block_size=5, root_interval=3, **extras)
    harness.assert_follows_oracle(optimizer, weights, history, COMPILED, atol=3e-4)


@on_torch
def test_a_bias_whose_gradient_is_only_rounding_stays_still():
    weights, history = problem([(7, 4), (4,)], steps=50)
    history = [[g, 1e-7 * noise] for g, noise in history]
    after = train(keras_lrr.ShampooW(weight_decay=None), variables_of(weights), history)
    assert_close(after[1:], weights[1:], atol=1e-3)


@on_torch
@pytest.mark.parametrize("name", SCALE_FREE)
@pytest.mark.parametrize("factor", [0.0, 1e-12])
def test_steps_fade_with_vanished_gradients(name, factor):
    weights, history = problem(SHAPES[:2], steps=30)
    optimizer, variables = SCALE_FREE[name](), variables_of(weights)
    optimizer.weight_decay = None
    # ShampooW notices at its next statistics step.
    before = train(optimizer, variables, history + scaled(history, factor)[:9])
    assert_close(train(optimizer, variables, scaled(history, factor) * 10), before)


@harness.every_kind
def test_a_placed_schedule_a_late_variable_and_a_reset_start_afresh(name):
    flat = {"learning_rate": 0.01, "warmup_steps": 0} if name == "WuCAdam" else {}
    optimizer, (weights, history) = make(name, **flat), problem(SHAPES)
    variables, fresh = variables_of(weights), [o.w for o in oracle.run(optimizer, weights, history)]
    step = harness.stepper(optimizer, variables, COMPILED)
    optimizer.build(variables)

    def run_from_the_start():
        for variable, value in zip(variables, weights, strict=True):
            variable.assign(value)
        for gradients in history:
            step(list(map(keras.ops.array, gradients)))

    # Only the second matrix has a past, which is out of step with the others'.
    optimizer.iterations.assign(10_000)
    past = [[None, None, g[2], None] for g in history[:5]]
    train(optimizer, variables, past, COMPILED)
    run_from_the_start()
    assert_close([variables[i] for i in (0, 1, 3)], [fresh[i] for i in (0, 1, 3)], atol=2e-5)
    assert int(optimizer.iterations) == 10_012
    for variable in optimizer.variables:
        if variable.name != "learning_rate":
            variable.assign(np.zeros(variable.shape))
    run_from_the_start()
    assert_close(variables, fresh, atol=2e-5)


@on_torch
@pytest.mark.parametrize("name", ["ShampooW", "fast"])
def test_a_reset_with_a_relative_epsilon(name):
    weights, history = problem(SHAPES, steps=12)
    optimizer, variables = SCALE_FREE[name](), variables_of(weights)
    fresh = train(optimizer, variables, history)
    for variable, value in zip(variables, weights, strict=True):
        variable.assign(value)
    for variable in [optimizer.iterations, *optimizer.variables[2:]]:
        variable.assign(np.zeros(variable.shape))
    assert_close(train(optimizer, variables, history), fresh, atol=0, rtol=0)


@on_torch
def test_setting_iterations_moves_the_schedule_and_spares_the_averages():
    schedule = keras_lrr.StepDecay(0.1, step_size=1000)
    optimizer = keras_lrr.AdaGradW(schedule, weight_decay=None, use_ema=True)
    variables = variables_of([[5.0], [7.0]])
    optimizer.iterations.assign(1000)
    train(optimizer, variables, [[[2.0], None]])
    optimizer.finalize_variable_values(variables)
    assert [array(v).item() for v in variables] == pytest.approx([4.99, 7])


@pytest.mark.backend("tensorflow")
def test_sparse_rows_after_a_reset():
    import tensorflow as tf

    optimizer, table = (
        keras_lrr.AdaGradW(1.0, None, epsilon=3.0),
        keras.Variable("zeros", (5000, 1)),
    )
    optimizer.build([table])
    optimizer.variables[2].assign(tf.zeros((5000, 1)))
    gradient = tf.IndexedSlices(tf.constant([[0.25], [0.75]]), tf.constant([4, 4]))
    optimizer.apply([gradient], [table])
    assert (array(table)[4, 0], array(optimizer.variables[2])[4, 0]) == pytest.approx((-0.5, 4))
