"""What the optimizer tests share: the cases, random problems and ways to run a step."""

import contextlib

import keras
import numpy as np
import oracle
import pytest
from keras import ops

import keras_lrr

BACKEND = keras.backend.backend()

# Short intervals and small blocks, so that a few steps reach every branch. The large epsilon
# keeps Shampoo's factors well conditioned, so that float32 can be held to a tight tolerance.
SHAMPOO = {"statistics_interval": 2, "root_interval": 3, "block_size": 5, "epsilon": 1e-2}
EXTRAS = {"momentum": 0.8, "statistics_decay": 0.7, "squared": True}
SETTINGS = {
    "AutoShampoo": {"learning_rate": 0.002},
    "AdaGradW": {"learning_rate": 0.01},
    "ShampooW": {"learning_rate": 0.01, **SHAMPOO},
    "ShampooW-extras": {"learning_rate": 0.01, **SHAMPOO, **EXTRAS},
    "Shampoo": {"learning_rate": 0.01, **SHAMPOO},
    "WuCAdam": {"total_steps": 30, "warmup_steps": 8},
    "RAdam": {"learning_rate": 0.01},
    "AdaBelief": {"learning_rate": 0.01},
}
on_torch = pytest.mark.backend("torch")


def cases(*everywhere, of=SETTINGS):
    """All the optimizers on torch, which compiles nothing, and those named on every backend."""
    names = [name if name in everywhere else pytest.param(name, marks=on_torch) for name in of]
    return pytest.mark.parametrize("name", names)


every_optimizer = cases("ShampooW-extras")
every_kind = cases("AutoShampoo", "ShampooW-extras", "AdaGradW", "WuCAdam")
OURS = ["AutoShampoo", "AdaGradW", "ShampooW", "WuCAdam"]

# A vector and a matrix each of packed and of unpacked size.
SHAPES = [(3,), (7, 4), (5000,), (1025, 5)]
MODES = {"tensorflow": ["eager", "graph", "xla"], "jax": ["eager", "jit"]}.get(BACKEND, ["eager"])


def kind(name):
    return getattr(keras_lrr, name.removesuffix("-extras"))


def make(name, **overrides):
    return kind(name)(**{"weight_decay": 0.1, **SETTINGS[name], **overrides})


def counter(optimizer):
    """The variable that counts each weight's updates."""
    return next(v for v in optimizer.variables if v.name == "updates")


def problem(shapes=SHAPES, steps=7, scale=1.0, seed=0):
    """Starting weights, and a list of gradients for each step."""
    rng = np.random.default_rng(seed)

    def draw(scale):
        return [np.asarray(scale * rng.standard_normal(shape), "float32") for shape in shapes]

    return draw(1.0), [draw(scale) for _ in range(steps)]


def array(x):
    """A float64 copy; torch's arrays would otherwise change along with their variable."""
    x = x.value if isinstance(x, keras.Variable) else x
    half = keras.backend.standardize_dtype(x.dtype) == "bfloat16"
    return np.array(ops.convert_to_numpy(ops.cast(x, "float32") if half else x), "float64")


def stepper(optimizer, variables, mode="eager"):
    """A function that applies one list of gradients, the way a custom loop in `mode` would."""

    def apply(gradients):
        optimizer.apply(gradients, variables)

    if mode == "eager":
        return apply
    optimizer.build(variables)
    if mode != "jit":
        import tensorflow as tf

        return tf.function(apply, jit_compile=mode == "xla")

    import jax

    stateless = jax.jit(optimizer.stateless_apply)

    def apply_stateless(gradients):
        state = [v.value for v in optimizer.variables]
        weights, state = stateless(state, gradients, [v.value for v in variables])
        for variable, value in zip(variables + optimizer.variables, weights + state, strict=True):
            variable.assign(value)

    return apply_stateless


def float64_enabled():
    if BACKEND != "jax":
        return contextlib.nullcontext()
    import jax

    return jax.enable_x64()


def variables_of(weights, dtype="float32"):
    return [keras.Variable(np.array(w), dtype=dtype, name=f"w{i}") for i, w in enumerate(weights)]


def train(optimizer, variables, history, mode="eager"):
    step = stepper(optimizer, variables, mode)
    for gradients in history:
        pairs = zip(gradients, variables, strict=True)
        step([g if g is None else ops.cast(ops.array(g), v.dtype) for g, v in pairs])
    return [array(v) for v in variables]


def assert_close(actual, expected, atol=1e-5, rtol=1e-5):
    for i, (a, e) in enumerate(zip(actual, expected, strict=True)):
        a, e = (x if isinstance(x, np.ndarray | np.generic) else array(x) for x in (a, e))
        np.testing.assert_allclose(a, e, atol=atol, rtol=rtol, equal_nan=False, err_msg=f"#{i}")


def assert_follows_oracle(optimizer, weights, history, mode="eager", atol=1e-5, excluded=()):
    oracles = oracle.run(optimizer, weights, history, excluded)
    actual = train(optimizer, variables_of(weights), history, mode)
    assert_close(actual, [o.w for o in oracles], atol)
    return oracles


def assert_finite(variables):
    for variable in variables:
        assert np.isfinite(array(variable)).all(), variable.path


def small_model(optimizer, dtype=None, tokens=False, **compile_arguments):
    """A compiled, deterministic regression model. With `tokens` it starts with an embedding."""
    seeded = {"kernel_initializer": keras.initializers.GlorotUniform(0), "dtype": dtype}
    layers = [keras.Input((6,))]
    if tokens:
        table = keras.initializers.RandomNormal(stddev=0.5, seed=0)
        layers = [
            keras.Input((2,), dtype="int32"),
            keras.layers.Embedding(8200, 3, table, dtype=dtype),
            keras.layers.Flatten(dtype=dtype),
        ]
    layers += [keras.layers.Dense(7, "tanh", **seeded), keras.layers.Dense(2, **seeded)]
    model = keras.Sequential(layers)
    model.dtype_policy = dtype or "float32"
    model.compile(optimizer, "mse", **compile_arguments)
    return model


def snapshot(model):
    """Copies of the weights and of all optimizer state."""
    return [array(v) for v in model.weights + model.optimizer.variables]


def small_data(rows=48, tokens=False):
    rng = np.random.default_rng(1)
    x = rng.standard_normal((rows, 6)).astype("float32")
    y = np.tanh(x[:, :2] + x[:, 2:4])
    return (rng.integers(0, 9, (rows, 2), dtype="int32") if tokens else x), y


def fit(model, data, batch_size=12, **kwargs):
    return model.fit(*data, batch_size=batch_size, shuffle=False, verbose=0, **kwargs).history
