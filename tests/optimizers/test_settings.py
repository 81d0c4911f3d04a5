"""Settings that change, patterns that exclude, and arguments that are tensors."""

import warnings

import harness
import keras
import numpy as np
import pytest
from harness import array, assert_close, fit, make, small_data, small_model, train, variables_of

import keras_lrr

on_torch = pytest.mark.backend("torch")


@on_torch
@pytest.mark.parametrize("kind", [keras_lrr.WuCAdam, keras_lrr.WarmupCosine])
def test_a_low_rate_needs_its_peak(kind):
    with pytest.raises(ValueError, match="max_learning_rate"):
        kind(1e-5, total_steps=1000)
    assert kind(1e-5, 1e-2, total_steps=1000).get_config()["max_learning_rate"] == 1e-2


@on_torch
@pytest.mark.parametrize(
    ("pattern", "spared", "unmatched"),
    [
        ("bias|layer_norm", [1, 2, 3], 0),
        ("(?i)(BIAS|layer_norm)", [1, 2, 3], 0),
        ("(?:bias|layer_(norm|none))", [1, 2, 3], 1),
        ("b[i|e](a|t)+", [1, 3], 0),
        (r"^(?!bias|beta)\w+$", [0, 2], 0),
        ("nothing", [], 1),
    ],
)
def test_each_alternative_matches_as_it_would_alone(pattern, spared, unmatched):
    layers = [keras.layers.Dense(2, name="unbiased"), keras.layers.LayerNormalization()]
    model = keras.Sequential([keras.Input((2,)), *layers])
    model.set_weights([np.ones(w.shape) for w in model.weights])
    optimizer = make("AdaGradW")
    optimizer.exclude_from_weight_decay(var_names=[pattern])
    with warnings.catch_warnings(record=True, action="always") as caught:
        optimizer.build(model.weights)
    assert sum("matches no trainable" in str(each.message) for each in caught) == unmatched
    after = train(optimizer, model.weights, [[np.zeros(w.shape) for w in model.weights]])
    assert [i for i, w in enumerate(after) if (w == 1).all()] == spared


@pytest.mark.parametrize("dtype", ["complex64", "int32"])
def test_a_variable_that_is_not_real_is_refused(dtype):
    variable = keras.Variable(np.ones(2, dtype), dtype=dtype, name="z", trainable=False)
    with pytest.raises(ValueError, match=f"'z' with dtype={dtype}"):
        make("AdaGradW").build([variable])
    with pytest.raises(ValueError, match="must be real"):
        make("AdaGradW").apply([np.ones(1, "complex64")], variables_of([[1.0]]))


@on_torch
@pytest.mark.parametrize(
    "change", [{"momentum": 0.9}, {"squared": True}, {"block_size": 3}, {"use_ema": True}]
)
def test_a_setting_that_shapes_the_state_cannot_change(change):
    optimizer = make("ShampooW")
    optimizer.build(variables_of([np.ones((3, 3))]))
    config, [(name, value)] = optimizer.get_config(), change.items()
    with pytest.raises(ValueError, match=f"`{name}` cannot be changed"):
        setattr(optimizer, name, value)
    with pytest.raises(ValueError, match="`clipnorm` must be"):
        optimizer.clipnorm = -1
    assert optimizer.get_config() == config


def test_a_change_after_fit_takes_effect_or_raises():
    model, data = small_model(make("AdaGradW", learning_rate=0.1)), small_data(12)
    fit(model, data)
    if harness.BACKEND != "torch":
        with pytest.raises(ValueError, match=r"compiled into the training step.*keras\.Variable"):
            model.optimizer.weight_decay = 10.0
        return
    model.optimizer.weight_decay = 10.0
    fit(model, data)
    assert max(np.abs(w).max() for w in model.get_weights()) < 0.15


@pytest.mark.parametrize("kind", ["schedule", "variable"])
def test_weight_decay_that_varies_works_and_is_saved(kind, tmp_path):
    varying = keras_lrr.StepDecay(2.0, 4, 0.25) if kind == "schedule" else keras.Variable(2.0)
    model, (x, _) = small_model(make("AdaGradW", weight_decay=varying)), small_data()
    # With no weight on any example the gradient is zero, and only the decay acts.
    start, data, idle = model.get_weights()[0], (x, x[:, :2]), {"sample_weight": 0 * x[:, 0]}
    fit(model, data, **idle)
    if kind == "variable":
        varying.assign(0.5)
    model.save(tmp_path / "model.keras")
    for each in (model, keras.saving.load_model(tmp_path / "model.keras")):
        fit(each, data, **idle)
        assert_close(each.weights[:1], [start * 0.98**4 * 0.995**4])


def test_a_count_may_be_a_tensor():
    steps = keras.ops.array(50) * 2
    optimizer = keras_lrr.WuCAdam(
        total_steps=steps, warmup_steps=keras.Variable(5, dtype="int32", trainable=False)
    )
    config = optimizer.get_config()
    assert [(type(config[k]), config[k]) for k in ("total_steps", "warmup_steps")] == [
        (int, 100),
        (int, 5),
    ]
    assert array(keras_lrr.CosineAnnealing(keras.ops.array(1.0), steps, 0)(50)) == pytest.approx(
        0.5
    )
    with pytest.raises(ValueError, match="`learning_rate`"):
        keras_lrr.AdaGradW(keras.Variable(0.1))
