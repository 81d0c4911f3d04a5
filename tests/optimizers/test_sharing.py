"""Replicas share the matrix work, and sharded variables have sharded state."""

import math
from collections import Counter

import keras
import numpy as np
import pytest
from harness import array, assert_close, make, problem, train, variables_of

from keras_lrr.optimizers._matrix import eigenbasis, roots

# Each has 16 blocks of one size for this matrix.
CASES = {
    "ShampooW": (roots, "refresh", (40, 40)),
    "AutoShampoo": (eigenbasis, "rotate", (512, 512)),
}
SIZES = pytest.mark.parametrize(
    ("name", "replicas"), [("ShampooW", 2), ("AutoShampoo", 4), ("ShampooW", 8)]
)


def spy(monkeypatch, name, note):
    module, function, shape = CASES[name]
    original = getattr(module, function)

    def spying(blocks, *arguments, **keywords):
        note(blocks)
        return original(blocks, *arguments, **keywords)

    monkeypatch.setattr(module, function, spying)
    return problem([shape], steps=2)


def assert_as_on_one_device(name, after, weights, history):
    import oracle

    assert_close(after, [o.w for o in oracle.run(make(name), weights, history)], atol=1e-4)


@pytest.mark.backend("tensorflow")
@SIZES
def test_each_mirror_refreshes_its_share(name, replicas, monkeypatch):
    import tensorflow as tf

    work = Counter()
    weights, history = spy(monkeypatch, name, lambda x: work.update({x.device: x.shape[0]}))
    devices = [f"CPU:{i}" for i in range(replicas)]
    strategy = tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())
    with strategy.scope():
        (optimizer := make(name)).build(variables := variables_of(weights))

    @tf.function(autograph=False)
    def step(g):
        strategy.run(lambda: optimizer.apply([g / replicas], variables))

    for [gradient] in history:
        step(tf.constant(gradient))
    assert list(work.values()) == [16 // replicas] * replicas
    for copy in variables[0].value.values:
        assert_as_on_one_device(name, [array(copy)], weights, history)


@pytest.mark.backend("jax")
@SIZES
def test_each_device_refreshes_its_share(name, replicas, monkeypatch):
    import jax

    work = Counter()

    def note(blocks):
        count = blocks.shape[0]
        jax.debug.callback(lambda i: work.update({int(i): count}), jax.lax.axis_index("batch"))

    weights, history = spy(monkeypatch, name, note)
    with keras.distribution.DataParallel(devices=jax.devices("cpu")[:replicas]).scope():
        after = train(make(name), variables_of(weights), history, "jit")
    jax.effects_barrier()
    assert work == dict.fromkeys(range(replicas), 2 * 16 // replicas)
    assert_as_on_one_device(name, after, weights, history)


@pytest.mark.backend("jax")
@pytest.mark.parametrize(
    ("name", "shards"), [("AdaGradW", 2), ("AutoShampoo", 4), ("ShampooW-extras", 8)]
)
def test_model_parallel_shards_the_state(name, shards):
    import jax

    def trained():
        layer = keras.layers.Dense(128, kernel_initializer=keras.initializers.GlorotUniform(0))
        model = keras.Sequential([keras.Input((128,)), layer])
        model.compile(make(name, **{"block_size": 32} if "extras" in name else {}), "mse")
        x = np.random.default_rng(0).standard_normal((512, 128), "float32")
        model.fit(x, x, 256, shuffle=False, verbose=0)
        return model

    mesh = keras.distribution.DeviceMesh(
        (1, shards), ["batch", "model"], jax.devices("cpu")[:shards]
    )
    layouts = keras.distribution.LayoutMap(mesh)
    layouts[".*/kernel"] = (None, "model")
    with keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
        model = trained()
    state = [variable.value for variable in model.optimizer.variables]
    on_one = sum(math.prod(x.addressable_shards[0].data.shape) for x in state)
    assert on_one < sum(x.size for x in state) / shards + 500
    assert_close(model.weights, trained().weights, atol=1e-4)
