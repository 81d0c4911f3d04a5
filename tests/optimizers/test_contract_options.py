"""The contract, part 1: Keras's base arguments and awkward variables, for every optimizer."""

import pickle

import harness
import keras
import numpy as np
import oracle
import pytest
from harness import (
    array,
    assert_close,
    assert_follows_oracle,
    every_optimizer,
    fit,
    make,
    problem,
    small_data,
    small_model,
    train,
    variables_of,
)
from keras import ops

from keras_lrr.optimizers._matrix import roots as _roots

COMPILED = harness.MODES[-1]


@harness.cases("AdaGradW")
@pytest.mark.parametrize("option", ["clipnorm", "global_clipnorm", "clipvalue"])
def test_clipping_comes_before_coupled_decay(name, option):
    weights, history = problem(steps=4)
    history[1] = [g * 0.01 for g in history[1]]
    assert_follows_oracle(make(name, **{option: 0.7}), weights, history)


@pytest.mark.core
@every_optimizer
@pytest.mark.parametrize("mode", [COMPILED])
def test_accumulation_counts_real_updates(name, mode):
    weights, history = problem([(3,), (7, 4)], steps=14)
    optimizer = make(name, gradient_accumulation_steps=3, clipnorm=1.0)
    if name == "WuCAdam":  # Schedules count batches, so make this one flat.
        optimizer = make(name, gradient_accumulation_steps=3, learning_rate=0.01, warmup_steps=0)
    means = [
        [np.mean(g, axis=0) for g in zip(*history[i : i + 3], strict=True)] for i in (0, 3, 6, 9)
    ]
    expected = [o.w for o in oracle.run(optimizer, weights, means)]
    assert_close(train(optimizer, variables_of(weights), history, mode), expected)
    assert int(optimizer.iterations) == 4


@harness.cases("AdaGradW", of=harness.OURS[:3])
def test_three_batches_of_4_equal_one_of_12(name):
    averaging = {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 3}
    whole = small_model(make(name, **averaging))
    split = small_model(make(name, gradient_accumulation_steps=3, **averaging))
    fit(whole, small_data(), 12, epochs=2)
    fit(split, small_data(), 4, epochs=2)
    assert_close(split.weights, whole.weights)


def test_discarded_batches_compute_no_roots(monkeypatch):
    # Count in the state itself: each root taken adds one to the last.
    def count(previous, *statistics, squared=None):
        return previous + 1, ops.zeros((1,), "bool")

    calls = []
    if harness.BACKEND == "jax":  # It could also compute a root and then drop it.
        import jax

        def count(previous, *statistics, squared, count=count):
            jax.debug.callback(lambda: calls.append(1))
            return count(previous)

    monkeypatch.setattr(_roots, "refresh", count)
    optimizer = make("ShampooW", gradient_accumulation_steps=3, root_interval=5)
    weights, history = problem([(4, 4)], steps=20)
    train(optimizer, variables_of(weights), history, COMPILED)
    root = next(v for v in optimizer.variables if "left_root" in v.name)
    assert array(root)[0, 0, 1] == 4  # Updates 1, 2, 4 and 5 of 6.
    assert len(calls) == (4 if harness.BACKEND == "jax" else 0)


@harness.cases("AdaGradW")
def test_averages_follow_their_definition(name):
    weights, history = problem([(3,), (7, 4)], steps=4)
    optimizer, variables = make(name, use_ema=True, ema_momentum=0.75), variables_of(weights)
    seen = [train(optimizer, variables, [gradients]) for gradients in history]
    shares = [0.75**3, 0.25 * 0.75**2, 0.25 * 0.75, 0.25]
    optimizer.finalize_variable_values(variables)
    assert_close(variables, [np.tensordot(shares, w, 1) for w in zip(*seen, strict=True)])


def test_averages_hold_the_weights_before_the_first_real_update():
    model = small_model(make("AdaGradW", use_ema=True, gradient_accumulation_steps=8))
    before = model.get_weights()
    fit(model, small_data())
    assert_close(model.weights, before, atol=0)


@harness.every_kind
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_variable_without_a_gradient_is_left_alone(name):
    weights, history = problem([(3,), (2,), (4,), (7, 4), (7, 4), (5000,)], steps=4)
    for i in (1, 5):
        history[1][i] = history[2][i] = None
    for gradients in history:
        gradients[3] = None
    assert_follows_oracle(make(name), weights, history)


@harness.cases("Shampoo")
def test_exclusions_hold_for_both_kinds_of_decay(name):
    weights, history = problem([(3,), (2,), (7, 4), (7, 4), (5000,)], steps=3)
    optimizer, variables = make(name), variables_of(weights)
    optimizer.exclude_from_weight_decay([variables[2]], ["w1", "w4"])
    expected = [o.w for o in oracle.run(optimizer, weights, history, excluded={1, 2, 4})]
    assert_close(train(optimizer, variables, history), expected)


@pytest.mark.parametrize("decoupled", [False, True])
def test_everything_can_be_excluded(decoupled):
    optimizer = make("AdaGradW", decoupled=decoupled)
    optimizer.exclude_from_weight_decay(var_names=["w"])
    assert_follows_oracle(optimizer, *problem(steps=2), excluded=range(4))


@harness.on_torch
@pytest.mark.parametrize(("pattern", "spared"), [("bias", [1]), ("unbiased", [0, 1])])
def test_a_pattern_matches_names_or_else_paths(pattern, spared):
    layer = keras.layers.Dense(2, name="unbiased", kernel_initializer="ones")
    layer.build((None, 2))
    layer.bias.assign(np.ones(2))
    optimizer = make("AdaGradW")
    optimizer.exclude_from_weight_decay(var_names=[pattern])
    after = train(optimizer, layer.weights, [[np.zeros((2, 2)), np.zeros(2)]])
    assert [i for i, w in enumerate(after) if (w == 1).all()] == spared


@harness.cases("AdaGradW")
def test_a_fixed_loss_scale_is_undone(name):
    weights, history = problem([(3,), (7, 4)], steps=3)
    optimizer = make(name, loss_scale_factor=128, clipnorm=3.0)
    expected = [o.w for o in oracle.run(optimizer, weights, history)]
    scaled = [[128 * g for g in gradients] for gradients in history]
    assert_close(train(optimizer, variables_of(weights), scaled), expected)


@harness.cases("AdaGradW")
def test_constraints_and_frozen_layers(name):
    model = small_model(None)
    frozen, constrained = model.layers
    frozen.trainable, constrained.kernel.constraint = False, keras.constraints.NonNeg()
    before = model.get_weights()
    model.compile(make(name), "mse")
    fit(model, small_data())
    assert_close(frozen.weights, before[:2], atol=0, rtol=0)
    assert before[2].min() < 0 <= array(constrained.kernel).min()
    assert (array(constrained.bias) != before[3]).all()


def test_a_float8_scale_takes_its_gradient():
    variables = variables_of([[1.0, 1.0], [1.0]])
    variables[1].overwrite_with_gradient = True
    after = train(make("ShampooW", weight_decay=0, use_ema=True), variables, [[[1.0, 1.0], [5.0]]])
    assert_close(after, [np.array([0.99, 0.99]), np.array([5.0])])


def test_settings_changed_between_eager_steps_take_effect():
    optimizer, variables = make("AdaGradW", weight_decay=None), variables_of([[1.0]])
    train(optimizer, variables, [[[0.0]]])
    optimizer.learning_rate, optimizer.weight_decay = 0.5, 0.5
    assert_close(train(optimizer, variables, [[[0.0]]]), [np.array([0.75])])
    optimizer.learning_rate = keras.optimizers.schedules.CosineDecay(1.0, 10**9)
    assert_close(train(optimizer, variables, [[[0.0]]]), [np.array([0.375])])


@pytest.mark.parametrize("convert", [np.float64, np.ndarray.tolist, keras.Variable])
def test_gradients_need_not_be_tensors_of_the_variables_type(convert):
    weights, history = problem([(3,), (7, 4)], steps=2)
    optimizer, variables = make("ShampooW"), variables_of(weights)
    for gradients in history:
        optimizer.apply_gradients(zip(map(convert, gradients), variables, strict=True))
    assert_close(variables, [o.w for o in oracle.run(optimizer, weights, history)])


@harness.on_torch
def test_a_trained_model_can_be_pickled():
    model = small_model(make("ShampooW"))
    fit(model, small_data())
    copy = pickle.loads(pickle.dumps(model))
    assert_close(harness.snapshot(copy), harness.snapshot(model), atol=0)


@pytest.mark.backend("jax", "torch")
@every_optimizer
def test_stateless_apply_changes_none_of_its_arguments(name):
    weights, history = problem(steps=1)
    optimizer, variables = make(name), variables_of(weights)
    optimizer.build(variables)
    gradients = [ops.array(g.copy()) for g in history[0]]
    inputs = [[v.value for v in optimizer.variables], gradients, [v.value for v in variables]]
    before = [array(x) for x in keras.tree.flatten(inputs)]
    after, _ = optimizer.stateless_apply(*inputs)
    assert_close(keras.tree.flatten(inputs), before, atol=0, rtol=0)
    assert_close(after, [o.w for o in oracle.run(optimizer, weights, history)])


def test_misuse_is_named_and_changes_nothing():
    optimizer, (known, other) = make("AdaGradW"), variables_of([[1.0], [1.0]])
    g = ops.ones(1)
    with pytest.raises(ValueError, match="must already be built"):
        optimizer.apply([g])
    optimizer.build([known])
    for arguments, message in [
        (([g], [other]), "Unknown variable"),
        (([g, g], [known]), "2 gradients for 1 variables"),
        (([g, g], [known, known]), "once.*w0"),
        (([ops.ones(3)], [known]), r"w0.*\(1,\).*\(3,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.apply(*arguments)
    with pytest.raises(ValueError, match="before the optimizer is built"):
        optimizer.exclude_from_weight_decay(var_names=["bias"])
    assert array(known) == 1
