"""What AutoShampoo promises beyond the contract that all the optimizers share."""

import math
from types import SimpleNamespace

import harness
import keras
import numpy as np
import oracle
import oracle_auto
import pytest
from harness import array, assert_close, assert_finite, problem, train, variables_of
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_lrr import AutoShampoo, CosineAnnealing, OptimizerMonitor, models
from keras_lrr.optimizers._matrix import eigenbasis

COMPILED = harness.MODES[-1]
SMALL = [(9,), (12, 7), (100, 3)]
on_torch = pytest.mark.backend("torch")


def moves(optimizer, variables, history, mode=COMPILED):
    """How far the farthest weight moves over `history`."""
    before = [array(v) for v in variables]
    after = train(optimizer, variables, history, mode)
    return max(np.abs(a - b).max() for a, b in zip(after, before, strict=True))


def scaled(history, factor):
    return [[factor * g for g in gradients] for gradients in history]


def test_blocks_diagonals_and_every_phase_follow_the_rule():
    # Padded blocks on both sides, even blocks, long sides each way, and two convolutions, of
    # which the second reads an image and shares its batch with a dense kernel.
    shapes = [
        (67, 131),
        (67, 131),
        (112, 20),
        (100, 3),
        (3, 100),
        (64, 400),
        (3, 3, 8, 4),
        (7, 4, 4, 20),
        (5,),
    ]
    weights, history = problem(shapes, steps=226)
    # In float32, rounding decides the basis among near-equal eigenvalues, and runs drift apart.
    optimizer = AutoShampoo(2**-10)
    with harness.float64_enabled():
        actual = train(optimizer, variables_of(weights, "float64"), history, COMPILED)
    assert_close(actual, [o.w for o in oracle.run(optimizer, weights, history)], 1e-7, 1e-7)


@on_torch
@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from([1, 2, 5, 65, 97]), max_size=2), min_size=1, max_size=3))
def test_any_shapes_follow_the_rule(shapes):
    harness.assert_follows_oracle(AutoShampoo(), *problem(list(map(tuple, shapes)), steps=13))


@on_torch
def test_the_penalty_stops_growing_and_a_long_run_keeps_its_rule():
    (weights, history), optimizer = problem([(6, 5)], steps=40), AutoShampoo()
    weights = [1e-3 * w for w in weights]
    variables, expected = variables_of(weights), oracle_auto.AutoShampoo(weights[0], (6, 5))
    for i, gradients in enumerate(history):
        if i == 12:
            harness.counter(optimizer).assign([20_000_012])
        t, rate = (20_000_001 + i, 1.0) if i >= 12 else (1 + i, 1e-3)
        expected.step(gradients[0].astype("float64"), t, rate, 1.0)
        optimizer.learning_rate = rate
        train(optimizer, variables, [gradients])
    assert_close(variables, [expected.w], atol=2e-6, rtol=0)


@on_torch
def test_names_mark_tables_and_biases():
    weights, history = problem([(70, 20), (70, 500), (9, 1), (2, 9)], steps=13)
    names = ["embeddings"] * 3 + ["bias"]
    variables = [keras.Variable(w.copy(), name=n) for w, n in zip(weights, names, strict=True)]
    oracles = [oracle_auto.AutoShampoo(w, w.shape, table=True) for w in weights[:3]]
    oracles.append(oracle_auto.AutoShampoo(weights[3], None))
    optimizer = AutoShampoo()
    # The second half is late in a run, where the penalty has moved between the two factors.
    for t, gradients in zip([*range(1, 8), *range(1005, 1011)], history, strict=True):
        if t == 1005:
            harness.counter(optimizer).assign([t - 1] * len(variables))
        for each, g in zip(oracles, gradients, strict=True):
            each.step(g.astype("float64"), t, 1e-3, 1.0)
        train(optimizer, variables, [gradients])
    assert_close(variables, [each.w for each in oracles])


@on_torch
def test_turning_finds_the_root_that_eigh_gives():
    x = np.random.default_rng(0).standard_normal((40, 200)) * np.geomspace(0.1, 2, 40)[:, None]
    mixing = np.linalg.qr(np.random.default_rng(1).standard_normal((40, 40)))[0]
    matrix = mixing @ x @ x.T @ mixing.T / 200
    blocks, basis = (keras.ops.array(m[None], "float32") for m in (matrix, np.eye(40)))
    for _ in range(150):
        basis = eigenbasis.rotate(basis, blocks)
    root = array(eigenbasis.inverse_square_root(basis, blocks, 1e-4))[0]
    exact = oracle.inverse_root(matrix + 1e-4 * np.eye(40), 0, -0.5)
    assert np.linalg.norm(root - exact) < 0.01 * np.linalg.norm(exact)
    np.testing.assert_allclose(array(basis)[0].T @ array(basis)[0], np.eye(40), atol=1e-5)


@harness.on_torch
def test_the_scale_of_the_loss_changes_nothing():
    weights, history = problem(SMALL, steps=30, scale=1e-4)
    plain, *others = (
        train(AutoShampoo(), variables_of(weights), scaled(history, each), COMPILED)
        for each in (1, 1e-6, 1e6)
    )
    for other in others:
        assert_close(other, plain, atol=1e-4)


@on_torch
@pytest.mark.parametrize("factor", [0.0, 1e-9])
def test_vanished_gradients_give_vanishing_steps(factor):
    weights, history = problem(SMALL, steps=50)
    optimizer, variables = AutoShampoo(), variables_of(weights)
    ordinary = moves(optimizer, variables, history)
    assert moves(optimizer, variables, scaled(history, factor) * 12) <= 1e7 * factor * ordinary
    assert moves(optimizer, variables, history) > 0.1 * ordinary


@on_torch
def test_one_huge_gradient_does_not_stall_the_run():
    weights, history = problem([(3,)], steps=50)
    ends = []
    for factor in (1, 1e10):
        optimizer, variables = AutoShampoo(), variables_of(weights)
        train(optimizer, variables, history + scaled(history[:1], factor) + history * 50)
        ends.append(moves(optimizer, variables, history))
    assert ends[1] > 0.1 * ends[0]


@pytest.mark.parametrize(
    "bad", [np.nan, *(pytest.param(x, marks=on_torch) for x in (np.inf, 1e30))]
)
def test_a_gradient_that_is_not_finite_leaves_the_state_clean(bad):
    weights, history = problem(SMALL, steps=30)
    spoiled = [g.copy() for g in history[0]]
    for g in spoiled:
        g.flat[0] = bad
    results = []
    for batch in (spoiled, scaled(history, 0)[0]):
        optimizer, variables = AutoShampoo(), variables_of(weights)
        good = train(optimizer, variables, history[:4])
        train(optimizer, variables, [batch])
        assert_finite(optimizer.variables)
        # As a checkpoint of the weights alone would.
        for variable, value in zip(variables, good, strict=True):
            variable.assign(value)
        results.append(train(optimizer, variables, history[4:]))
    # For a matrix, it was the same as a gradient of zero.
    assert_close(results[0][1:], results[1][1:])
    assert np.isfinite(results[0][0]).all()


@on_torch
def test_the_penalty_does_not_keep_weights_from_growing_large():
    rng, truth = np.random.default_rng(0), np.array([[50.0, -50.0], [1.0, 2.0], [0.0, 0.0]])
    optimizer, [w] = AutoShampoo(), variables_of([np.zeros((3, 2))])
    for _ in range(1800):
        x = rng.standard_normal((32, 3))
        train(optimizer, [w], [[x.T @ x @ (array(w) - truth)]])
    assert_close([w], [truth], atol=1)


@on_torch
def test_a_schedule_and_the_monitor():
    model = harness.small_model(AutoShampoo(CosineAnnealing(1e-3, 8, final_fraction=0)))
    logs = harness.fit(model, harness.small_data(), epochs=3, callbacks=[OptimizerMonitor()])
    assert logs["learning_rate"] == pytest.approx([5e-4, 0, 0], abs=1e-9)
    assert min(logs["update_ratio"][:2]) > 0 == logs["update_ratio"][2]


@harness.on_torch
def test_the_model_is_ready_whenever_training_stops():
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    x, y = x[:1280].astype("float32"), y[:1280]
    results = []
    for optimizer, epochs in ((AutoShampoo(), 3), (keras.optimizers.AdamW(), 9)):
        keras.utils.set_random_seed(0)
        norm = keras.layers.BatchNormalization(momentum=0.8)
        layers = [keras.layers.Dense(48, use_bias=False), norm, keras.layers.ReLU()]
        model = keras.Sequential([keras.Input((64,)), *layers, keras.layers.Dense(10, "softmax")])
        model.compile(optimizer, "sparse_categorical_crossentropy")
        harness.fit(model, (x, y), batch_size=64, epochs=epochs)
        results.append(model.evaluate(x, y, batch_size=1280, verbose=0))
        hidden = x @ array(layers[0].kernel)
        assert np.abs((array(norm.moving_mean) - hidden.mean(0)) / hidden.std(0)).mean() < 0.2
    assert results[0] < results[1]


def state_words(shapes):
    """The state for each weight by `summary`, which allocates nothing."""
    texts = []
    variables = [SimpleNamespace(name=n, shape=shape, dtype="float32") for n, shape in shapes]
    AutoShampoo().summary(variables, texts.append)
    total = int(texts[0].split("|")[-2].replace(",", ""))
    return total / 4 / sum(math.prod(shape) for _, shape in shapes)


@on_torch
def test_the_state_is_at_most_a_quarter_more_than_adamws():
    resnet = [
        (w.name, w.shape) for w in models.build("resnet18", (32, 32, 3), 100).trainable_weights
    ]
    block = [("kernel", (768, 12, 64))] * 4 + [("kernel", (768, 3072)), ("kernel", (3072, 768))]
    bert = [("embeddings", (30522, 768)), *(block + [("bias", (768,))] * 13) * 12]
    assert state_words(resnet) < 2.5 and state_words(bert) < 2.5
    assert state_words([("embeddings", (10**6, 16))]) < 1.1


@pytest.mark.backend("jax")
def test_the_products_to_compile_do_not_grow_with_depth():
    import jax

    def products(depth):
        optimizer, weights = AutoShampoo(), variables_of(problem([(70, 70), (70,)] * depth)[0])
        optimizer.build(weights)
        values = [[v.value for v in each] for each in (optimizer.variables, weights, weights)]
        return str(jax.make_jaxpr(optimizer.stateless_apply)(*values)).count("dot_general")

    assert products(20) == products(2) > 0
