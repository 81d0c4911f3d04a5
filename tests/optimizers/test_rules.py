"""Trajectories against the float64 transcription of the rules."""

import harness
import numpy as np
import oracle
import pytest
from harness import assert_follows_oracle, every_optimizer, make, problem
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_lrr
from keras_lrr.optimizers._matrix.layout import as_blocks, as_matrix

EVERY_RANK = [
    *[(), (1,), (6,), (1, 6, 1), (0, 3), (5000,)],
    *[(7, 4), (7, 4), (4, 11), (1, 7, 4), (2, 3, 7), (7, 3, 2), (3, 2, 3), (2, 2, 3, 4)],
    (2, 2, 1, 2, 2, 3),
]
# Every rule runs compiled, and one runs in the other modes too.
IN_EACH_MODE = [(name, harness.MODES[-1]) for name in harness.SETTINGS]
IN_EACH_MODE += [("ShampooW-extras", mode) for mode in harness.MODES[:-1]]


@pytest.mark.parametrize(("name", "mode"), IN_EACH_MODE)
def test_every_rank_follows_the_rule(name, mode):
    # Turning a basis among near-equal eigenvalues magnifies float32's rounding.
    atol = 2e-4 if name == "AutoShampoo" else 1e-5
    assert_follows_oracle(make(name), *problem(EVERY_RANK, steps=13), mode, atol)


@harness.on_torch
@pytest.mark.parametrize("name", ["AdaGradW", "ShampooW", "ShampooW-extras"])
@pytest.mark.parametrize("reschedule", [False, True])
@pytest.mark.parametrize("decoupled", [False, True])
def test_switches(name, reschedule, decoupled):
    assert_follows_oracle(make(name, reschedule=reschedule, decoupled=decoupled), *problem())


@pytest.mark.parametrize("mode", harness.MODES[-2:])
def test_shampoo_defaults_across_the_first_full_interval(mode):
    weights, history = problem([(12, 5), (5,)], steps=510, scale=0.1)
    assert_follows_oracle(keras_lrr.ShampooW(1e-3), weights, history, mode, atol=5e-5)


@harness.on_torch
@pytest.mark.parametrize("block_size", [None, 1, 3, 100])
def test_block_sizes(block_size):
    assert_follows_oracle(make("ShampooW", block_size=block_size), *problem([(10, 7), (10, 7)]))


@harness.cases("ShampooW-extras", of=["ShampooW", "ShampooW-extras"])
def test_a_vocabulary_keeps_its_diagonal(name):
    weights, history = problem([(8193, 3), (3, 8193)], steps=4)
    assert_follows_oracle(make(name, block_size=10_000), weights, history)


@harness.on_torch
@pytest.mark.parametrize("reschedule", [False, True])
@pytest.mark.parametrize("jump", [100, 1e19])
def test_a_stale_root_is_bounded(reschedule, jump):
    weights, history = problem([(7, 4), (7, 4)], steps=5, scale=0.1)
    history[4][0] *= jump
    optimizer = make("ShampooW", reschedule=reschedule)
    oracles = assert_follows_oracle(optimizer, weights, history)
    assert [o.bounded for o in oracles] == [1, 0]
    assert int(optimizer.bounded_updates) == 1


@harness.on_torch
def test_forgetting_statistics_stop_the_rescheduling_too():
    optimizer = make("ShampooW", statistics_decay=0.5)
    assert_follows_oracle(optimizer, *problem([(7, 4)], steps=12), harness.MODES[-1])


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_momentum_and_statistics_wait_while_a_matrix_has_no_gradient():
    weights, history = problem([(7, 4), (7, 4)], steps=8)
    history[3][0] = history[4][1] = None
    assert_follows_oracle(make("ShampooW-extras"), weights, history)


@harness.on_torch
def test_the_bound_can_be_turned_off():
    weights, history = problem([(7, 4)], steps=5)
    history[4][0] *= 100
    assert_follows_oracle(make("ShampooW", max_update_ratio=None), weights, history, atol=1e-4)


@harness.cases("WuCAdam", of=["AdaGradW", "WuCAdam"])
def test_many_variables_and_a_long_one(name):
    shapes = [(i % 3 + 1,) for i in range(70)] + [(600_001,)]
    assert_follows_oracle(make(name), *problem(shapes, steps=3))


@pytest.mark.backend("torch")
@every_optimizer
def test_the_bundles_that_torch_uses_on_a_gpu(name, monkeypatch):
    from keras_lrr.optimizers._backend import torch as backend

    monkeypatch.setattr(backend, "_is_accelerated", lambda x: True)
    monkeypatch.setattr(backend, "_BUNDLE", 12_000)
    shapes = [(13_000,), (5000,), (1025, 5), (5000,), (3,)]
    assert_follows_oracle(make(name), *problem(shapes))


@harness.cases("RAdam", of=["WuCAdam", "RAdam", "AdaBelief"])
@pytest.mark.parametrize("betas", [(0, 0), (0.5, 0.9), (0.9, 0.9999)])
def test_betas(name, betas):
    optimizer = make(name, beta_1=betas[0], beta_2=betas[1], epsilon=1e-3)
    assert_follows_oracle(optimizer, *problem([(9,)], steps=12))


@pytest.mark.backend("torch")
@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    shapes=st.lists(st.lists(st.integers(1, 6), max_size=4).map(tuple), min_size=1, max_size=4),
    block_size=st.none() | st.integers(1, 9),
    statistics_interval=st.integers(1, 5),
    root_interval=st.integers(1, 9),
    momentum=st.sampled_from([0, 0.9]),
    statistics_decay=st.sampled_from([1, 0.6, 0]),
    squared=st.booleans(),
)
def test_shampoo_with_any_shapes_and_intervals(shapes, **arguments):
    weights, history = problem(shapes, steps=10, scale=0.3)
    assert_follows_oracle(make("ShampooW", **arguments), weights, history, atol=5e-5)


@pytest.mark.backend("torch")
@settings(derandomize=True)
@given(st.lists(st.integers(0, 12), max_size=5), st.integers(1, 9000), st.integers(1, 2000))
def test_blocking_agrees_with_the_oracle(shape, length, block_size):
    assert as_matrix(shape) == oracle.matrix_shape(shape)
    side = as_blocks(length, block_size)
    starts = [block.start for block in oracle.blocks(length, block_size)]
    np.testing.assert_array_equal(np.arange(side.blocks) * side.size, starts)
