"""Both ways of taking roots, against float64 and against float32 `eigh`'s own error."""

import harness
import keras
import numpy as np
import oracle
import pytest
from keras import ops

import keras_lrr
from keras_lrr.optimizers import _backend
from keras_lrr.optimizers._matrix import roots as _roots


@pytest.fixture(params=["eigh", "newton"])
def refresh(request, monkeypatch):
    if request.param == "eigh" and _backend.native.prefers_newton():
        pytest.skip("This device does not use eigh.")
    monkeypatch.setattr(_backend.native, "prefers_newton", lambda: request.param == "newton")

    def call(matrices, epsilon):
        matrices = ops.array(np.array(matrices, "float32"))
        floor = ops.full((len(matrices), 1, 1), epsilon)
        roots, failed = _roots.refresh(ops.full_like(matrices, 7.0), matrices, 0 * floor, floor)
        return harness.array(roots), harness.array(failed).ravel()

    return call


def with_spectrum(values):
    basis = np.linalg.qr(np.random.default_rng(0).standard_normal((len(values),) * 2))[0]
    return (basis * values) @ basis.T


def float32_root(matrix, epsilon):
    from scipy.linalg import eigh  # NumPy would compute in float64.

    values, vectors = eigh(matrix.astype("float32"), driver="evd")
    return (vectors * np.maximum(values, epsilon) ** -0.25) @ vectors.T


@pytest.mark.parametrize(("condition", "scale"), [(1e2, 1), (1e5, 1), (1e5, 1e25), (1e6, 1e-20)])
def test_as_close_as_float32_eigh(refresh, condition, scale):
    matrix = with_spectrum(scale * np.geomspace(1, condition, 96))
    [root], failed = refresh([matrix], scale)
    exact = oracle.inverse_root(matrix, scale)
    allowed = 2 * np.linalg.norm(float32_root(matrix, scale) - exact)
    assert np.linalg.norm(root - exact) < allowed + 1e-6 * np.linalg.norm(exact)
    assert not failed.any()


@pytest.mark.parametrize("rank", [1, 8, 90])
def test_rounding_in_the_null_space_does_not_spoil_the_rest(refresh, rank):
    g = 1e3 * np.random.default_rng(0).standard_normal((96, rank))
    matrix = g @ g.T + 1e-4 * np.eye(96)
    [root], failed = refresh([matrix], 1e-4)
    span = np.linalg.qr(g)[0]
    exact = span.T @ oracle.inverse_root(matrix, 1e-4) @ span
    assert np.linalg.norm(span.T @ root @ span - exact) < 5e-3 * np.linalg.norm(exact)
    assert np.linalg.norm(root, 2) <= 1.01 * 1e-4**-0.25
    assert not failed.any()


@pytest.mark.parametrize("size", [1, 4, 256])
def test_only_the_bad_blocks_keep_their_root(refresh, size):
    matrices = np.stack([16 * np.eye(size)] * 3)
    matrices[0, 0, 0], matrices[2, -1, -1] = np.nan, np.inf
    roots, failed = refresh(matrices, 1e-4)
    assert list(failed) == [1, 0, 1]
    assert (roots[[0, 2]] == 7).all()
    np.testing.assert_allclose(roots[1], np.eye(size) / 2, atol=1e-5)


@pytest.mark.backend("tensorflow")
def test_the_graph_holds_no_constant_of_a_blocks_size():
    # TensorFlow copies a graph many times, so they would add up to gigabytes.
    import tensorflow as tf

    weight, optimizer = keras.Variable(np.zeros((512, 300), "float32")), keras_lrr.ShampooW()
    step = tf.function(lambda g: optimizer.apply([g], [weight]), autograph=False)
    graph = step.get_concrete_function(tf.TensorSpec(weight.shape)).graph
    assert graph.as_graph_def().ByteSize() < 4 * 300**2


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("on_host", [True, False])
def test_taking_roots_in_place_leaves_values_read_earlier_alone(on_host, monkeypatch):
    monkeypatch.setattr(_backend.native, "shares_memory_with_host", lambda: on_host)
    weights, history = harness.problem([(256, 2)] * 2, steps=2)
    optimizer, variables = keras_lrr.ShampooW(), harness.variables_of(weights)
    harness.train(optimizer, variables, history[:1])
    [root] = [v for v in optimizer.variables if v.name == "left_root_0"]
    # A tensor that is read from a variable shares its memory.
    read, expected = root.value.value(), harness.array(root)
    harness.train(optimizer, variables, history[1:])
    np.testing.assert_array_equal(read, expected)
    assert (harness.array(root) != expected).any((1, 2)).all()
