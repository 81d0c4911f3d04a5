"""Trajectories against code that others wrote."""

import math

import numpy as np
import pytest
from harness import BACKEND, assert_close, problem, train, variables_of

import keras_lrr

torch = pytest.importorskip("torch") if BACKEND == "torch" else None
pytestmark = pytest.mark.backend("torch")


def run_torch(make_peer, weights, history, rate):
    parameters = [torch.tensor(w, dtype=torch.float64) for w in weights]
    peer = make_peer(parameters)
    for t, gradients in enumerate(history, 1):
        peer.param_groups[0]["lr"] = rate(t)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = torch.tensor(gradient, dtype=torch.float64)
        peer.step()
    return [parameter.numpy() for parameter in parameters]


def test_adagradw_is_torch_adagrad_with_its_rate_times_root_t():
    weights, history = problem(steps=20)
    expected = run_torch(
        lambda p: torch.optim.Adagrad(p, initial_accumulator_value=1e-10, eps=0),
        *(weights, history, lambda t: 0.01 * math.sqrt(t)),
    )
    optimizer = keras_lrr.AdaGradW(0.01, weight_decay=None)
    assert_close(train(optimizer, variables_of(weights), history), expected)


def test_both_switches_off_is_torch_adagrad_with_l2():
    weights, history = problem(steps=20)
    expected = run_torch(
        lambda p: torch.optim.Adagrad(p, weight_decay=0.3, initial_accumulator_value=0.1, eps=0),
        *(weights, history, lambda t: 0.01),
    )
    optimizer = keras_lrr.AdaGradW(0.01, 0.3, 0.1, reschedule=False, decoupled=False)
    assert_close(train(optimizer, variables_of(weights), history), expected)


def test_shampoow_is_pytorch_optimizer_shampoo_with_its_rate_times_root_t():
    from pytorch_optimizer import Shampoo

    weights, history = problem([(6, 4), (5, 5), (3, 8)], steps=20)
    expected = run_torch(
        lambda p: Shampoo(p, matrix_eps=0.01), weights, history, lambda t: 0.01 * math.sqrt(t)
    )
    optimizer = keras_lrr.ShampooW(0.01, None, 0.01, statistics_interval=1, root_interval=1)
    assert_close(train(optimizer, variables_of(weights), history), expected)


def test_wuc_adam_is_torch_adam_where_epsilon_matters():
    weights, history = problem(steps=20, scale=1e-7)
    optimizer = keras_lrr.WuCAdam(total_steps=20)
    expected = run_torch(
        torch.optim.Adam, weights, history, lambda t: float(optimizer.schedule(t - 1))
    )
    assert_close(train(optimizer, variables_of(weights), history), expected)


@pytest.mark.parametrize("scale", [1, 1e-7])
def test_radam_is_torch_radam(scale):
    weights, history = problem(steps=20, scale=scale)
    expected = run_torch(
        lambda p: torch.optim.RAdam(p, weight_decay=0.1, decoupled_weight_decay=True),
        *(weights, history, lambda t: 0.1),
    )
    optimizer = keras_lrr.RAdam(0.1, weight_decay=0.1)
    assert_close(train(optimizer, variables_of(weights), history), expected)


@pytest.mark.parametrize("scale", [1, 1e-7])
def test_adabelief_is_optax_adabelief(scale):
    import jax
    import optax

    weights, history = problem(steps=20, scale=scale)
    peer = optax.adabelief(0.01, eps=1e-16, eps_root=1e-16)
    expected, state, update = weights, peer.init(weights), jax.jit(peer.update)
    for gradients in history:
        updates, state = update(gradients, state)
        expected = [w + np.asarray(u) for w, u in zip(expected, updates, strict=True)]
    assert_close(train(keras_lrr.AdaBelief(0.01), variables_of(weights), history), expected)
