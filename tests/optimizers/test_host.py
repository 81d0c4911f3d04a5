"""ShampooW's statistics and roots in NumPy, which TensorFlow and JAX use on a CPU."""

import math
from unittest import mock

import harness
import keras
import numpy as np
import oracle
import pytest
from harness import assert_close, make, problem, variables_of

from keras_lrr.optimizers import _backend
from keras_lrr.optimizers._backend import host, lapack
from keras_lrr.optimizers._matrix import roots

on_jax, on_tensorflow = pytest.mark.backend("jax"), pytest.mark.backend("tensorflow")
SIZE = 256


def root_on_host(statistics, floor, squared):
    found, floors = [], np.full((1, 1, 1), floor, statistics.dtype)

    def action(state, statistics):
        found.extend(roots.refresh(0 * statistics, statistics, floors, floors, squared))

    host.run(action, None, [statistics[None]])
    [root], failed = found
    assert not failed.any()
    return root


@harness.on_torch
@pytest.mark.parametrize("seed", range(16))
def test_roots_of_a_low_rank_are_as_good_as_a_full_decompositions(seed, monkeypatch):
    rng, squared = np.random.default_rng(seed), bool(seed % 2)
    rank, dtype = rng.integers(1, SIZE // 3), "float64" if seed % 8 == 7 else "float32"
    # Directions and rows of very different sizes, some rows dead, at any scale.
    g = rng.standard_normal((SIZE, rank)) * np.logspace(0, -rng.uniform(0, 3), rank)
    g *= np.exp(rng.standard_normal((SIZE, 1))) * (rng.random((SIZE, 1)) > 0.1)
    g *= 10 ** rng.uniform(-8, 8)
    floor = (3e-2 if squared else 1e-4) * np.sum(g * g) / SIZE
    exact = oracle.inverse_root(g @ g.T + floor * np.eye(SIZE), floor)
    exact = exact @ exact if squared else exact
    statistics = g.astype(dtype) @ g.astype(dtype).T

    def errors():
        difference = root_on_host(statistics, floor, squared) - exact
        return np.array(
            [np.linalg.norm(difference @ x) / np.linalg.norm(exact @ x) for x in (g, np.eye(SIZE))]
        )

    with monkeypatch.context() as patch:
        patch.setattr(lapack, "eigh", spy := mock.Mock(wraps=lapack.eigh))
        quick = errors()
    assert max(call.args[0].shape[-1] for call in spy.call_args_list) <= math.ceil(SIZE / 3)
    monkeypatch.setattr(host.backend, "eigh_above", lambda x, floor: lapack.eigh(x))
    assert (quick < 2 * errors() + 1e3 * np.finfo(dtype).eps).all()


@harness.on_torch
@pytest.mark.parametrize(
    ("live", "floor"),
    [(slice(0), 1.0), (slice(None), 1.0), (np.arange(SIZE) % 3 > 0, 1.0), (slice(9), 1e-20)],
    ids=["zero", "full rank", "a high rank that the sample misses", "a floor below rounding"],
)
def test_roots_at_the_edges_of_a_low_rank(live, floor):
    values = np.zeros(SIZE, "float32")
    values[live] = np.linspace(1, 50, SIZE)[live]
    root = root_on_host(np.diag(values), floor, squared=True)
    np.testing.assert_allclose(root, np.diag((values + floor) ** -0.5), 1e-5, 1e-6)


@harness.on_torch
def test_a_small_decomposition_that_fails_gives_way_to_the_full_one(monkeypatch):
    from scipy import linalg

    def fails_if_small(matrix, eigh=linalg.eigh, **options):
        if len(matrix) < SIZE:
            raise np.linalg.LinAlgError
        return eigh(matrix, **options)

    monkeypatch.setattr(linalg, "eigh", spy := mock.Mock(wraps=fails_if_small))
    values = np.pad(np.arange(1, 10, dtype="float32"), (0, SIZE - 9))
    root = root_on_host(np.diag(values), 1.0, squared=True)
    assert spy.call_count == 2
    np.testing.assert_allclose(root, np.diag((values + 1) ** -0.5), 1e-5, 1e-6)


@harness.on_torch
@pytest.mark.parametrize("shape", [(3, 5, 2), (2, 500, 90), (700, 30, 60)])
def test_statistics_gain_every_product_once(shape):
    rng, (count, size, _) = np.random.default_rng(0), shape
    x, total = rng.standard_normal(shape), rng.standard_normal((count, size, size))
    scale = rng.random((count, 1, 1))
    expected = total + scale * np.einsum("bik,bjk->bij", x, x)
    lapack.add_matmul(total, x, x.swapaxes(1, 2), scale)
    np.testing.assert_allclose(total, expected, atol=1e-10)


@pytest.mark.backend("tensorflow", "jax")
@pytest.mark.parametrize("on_host", [True, False])
def test_the_rule_holds_in_numpy_and_in_the_graph(on_host, monkeypatch):
    monkeypatch.setattr(_backend.native, "shares_memory_with_host", lambda: on_host)
    weights, history = problem([(SIZE, 6), (SIZE, 6), (7, 4), (3,)], steps=4)
    optimizer = make("Shampoo", block_size=SIZE, epsilon=1.0)
    after = harness.train(optimizer, variables_of(weights), history)
    assert_close(after, [o.w for o in oracle.run(optimizer, weights, history)])


@on_tensorflow
@pytest.mark.parametrize("eagerly", [False, True])
def test_steps_in_one_function_keep_their_order_on_two_devices(eagerly):
    import tensorflow as tf

    (weights, history), variables = problem([(7, 4), (9, 2)], steps=4), []
    for i, weight in enumerate(weights):
        with tf.device(f"CPU:{i}"):
            variables += variables_of([weight])
    optimizer = make("Shampoo")

    @tf.function(autograph=False)
    def steps():
        for gradients in history:
            optimizer.apply(list(map(tf.constant, gradients)), variables)

    tf.config.run_functions_eagerly(eagerly)
    try:
        steps()
    finally:
        tf.config.run_functions_eagerly(False)
    assert_close(variables, [o.w for o in oracle.run(optimizer, weights, history)])


@on_tensorflow
def test_state_that_a_user_has_gathered_from_is_still_updated():
    weights, history = problem([(7, 4)], steps=3)
    optimizer, variables = make("ShampooW"), variables_of(weights)
    optimizer.build(variables)
    for variable in optimizer.variables:
        if variable.ndim:
            variable.value.sparse_read([0])
    after = harness.train(optimizer, variables, history)
    assert_close(after, [o.w for o in oracle.run(optimizer, weights, history)])


@on_jax
def test_a_step_can_be_exported_under_a_distribution():
    import jax

    weights, [gradients] = problem([(8, 4)], steps=1)
    with keras.distribution.DataParallel(devices=keras.distribution.list_devices()[:1]).scope():
        optimizer, variables = make("ShampooW"), variables_of(weights)
        optimizer.build(variables)
        arguments = [v.value for v in optimizer.variables], gradients, weights
        exported = jax.export.export(jax.jit(optimizer.stateless_apply))(*arguments)
    after, _ = exported.call(*arguments)
    assert_close(after, [o.w for o in oracle.run(optimizer, weights, [gradients])])


@on_jax
@pytest.mark.parametrize("how", ["vmap", "pmap", "shard_map", "sharded jit"])
def test_a_custom_loop_may_map_or_shard_the_step(how):
    import jax

    weights, [gradients] = problem([(8, 4)], steps=1)
    optimizer, variables = make("ShampooW"), variables_of(weights)
    optimizer.build(variables)
    state, both = [v.value for v in optimizer.variables], np.stack(2 * gradients)
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))

    def step(g):
        return optimizer.stateless_apply(state, [g], [keras.ops.array(weights[0])])[0][0]

    if how == "shard_map":
        mean = lambda g: step(jax.lax.pmean(g[0], "x"))  # noqa: E731
        after = jax.jit(jax.shard_map(mean, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P()))(
            both
        )
    elif how == "sharded jit":
        after = jax.jit(step)(jax.device_put(both[0], jax.NamedSharding(mesh, jax.P("x"))))
    else:
        after = getattr(jax, how)(step)(both)[1]
    assert_close([after], [o.w for o in oracle.run(optimizer, weights, [gradients])])
