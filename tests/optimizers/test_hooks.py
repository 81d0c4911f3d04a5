"""What we assume of Keras and the backends. A failure here names the private part that moved."""

import importlib
import re
from pathlib import Path

import harness
import keras
import numpy as np
import pytest
from cluster import run_two_workers
from harness import BACKEND, array, assert_close, make, problem, train, variables_of

import keras_lrr
from keras_lrr.optimizers import _backend
from keras_lrr.optimizers._backend import hooks

pytestmark = pytest.mark.core
on_tensorflow, on_torch = pytest.mark.backend("tensorflow"), pytest.mark.backend("torch")
MATRICES = pytest.mark.parametrize("name", ["AutoShampoo", "ShampooW"])


def test_the_backends_private_functions_exist():
    paths = {
        name: path for name, path in hooks.PRIVATE.items() if path.startswith((BACKEND, "keras"))
    }
    assert paths and all(hooks.private(name) for name in paths)


def test_the_private_parts_of_keras_exist():
    optimizer = keras.optimizers.SGD(use_ema=True, gradient_accumulation_steps=2)
    optimizer.build(variables_of([[1.0]]))
    source = Path(hooks.__file__).read_text("utf-8")
    used = set(re.findall(r"(?:self|optimizer|super\(\))\.(_[a-z]\w+)", source))
    if BACKEND != "tensorflow":
        used -= {"_trackable_children", "_lookup_dependency"}
    ours = {"_added", "_averages", "_restore_begins", "_restore_values", "_checkpoint_values"}
    assert [name for name in used - ours if not hasattr(optimizer, name)] == []
    [weight] = hooks.trained_variables(optimizer)
    assert BACKEND != "torch" or hooks.value_reader(weight)(weight) is weight.value
    assert keras.optimizers.LossScaleOptimizer.load_own_variables.__wrapped__


@on_torch
@MATRICES
def test_autocast_and_reduced_precision_change_nothing(name, monkeypatch):
    import torch

    weights, history = problem([(70, 70), (3,)], steps=4)
    plain = train(make(name), variables_of(weights), history)
    seen, matmul = set(), _backend.native.matmul

    def spy(x, y):
        seen.add(torch.get_float32_matmul_precision())
        return matmul(x, y)

    monkeypatch.setattr(_backend.native, "matmul", spy)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            assert_close(train(make(name), variables_of(weights), history), plain, atol=0, rtol=0)
        assert (seen, torch.get_float32_matmul_precision()) == ({"highest"}, "medium")
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.backend("jax")
@MATRICES
def test_every_product_asks_for_full_precision(name):
    import jax

    optimizer, weights = make(name), variables_of(problem([(7, 4)])[0])
    optimizer.build(weights)
    values = [[v.value for v in each] for each in (optimizer.variables, weights, weights)]
    text = str(jax.make_jaxpr(optimizer.stateless_apply)(*values))
    assert text.count("precision=(Precision.HIGHEST") == text.count("dot_general") > 0


@on_tensorflow
def test_the_product_that_a_gpu_takes_under_xla(monkeypatch):
    import tensorflow as tf

    monkeypatch.setattr(_backend.native, "on_cpu", lambda: False)
    x, y = problem([(2, 3, 4), (2, 4, 5)])[0]
    product = tf.function(_backend.native.matmul, jit_compile=True)
    assert_close([product(x, y)], [x @ y])
    assert "highest" in product.experimental_get_compiler_ir(x, y)().lower()


@on_torch
def test_a_rule_need_not_work_in_place_on_a_gpu(monkeypatch):
    from keras_lrr.optimizers._backend import torch as backend

    class Copying(keras_lrr.AdaGradW):
        def _rule(self, *coefficients):
            return lambda g, w, h: (w - g, h + g)

    monkeypatch.setattr(backend, "_is_accelerated", lambda x: True)
    weights, history = problem([(5000,)], steps=1)
    after = train(Copying(weight_decay=None), variables_of(weights), history)
    assert_close(after, [weights[0] - history[0][0]])


@on_torch
def test_an_eigh_that_raises_or_is_missing(monkeypatch):
    import torch

    weights, history = problem([(4, 4)], steps=3)
    expected = train(make("ShampooW"), variables_of(weights), history)

    def raising(error):
        def eigh(x):
            raise error

        monkeypatch.setattr(torch.linalg, "eigh", eigh)

    optimizer, variables = make("ShampooW"), variables_of(weights)
    raising(NotImplementedError("'aten::_linalg_eigh' is not implemented for the MPS device"))
    assert_close(train(optimizer, variables, history), expected)
    roots = [v for v in optimizer.variables if "_root_" in v.name]
    before = list(map(array, roots))
    raising(torch.linalg.LinAlgError("The algorithm failed to converge"))
    train(optimizer, variables, history)
    assert int(optimizer.failed_roots) == 2
    assert_close(roots, before, atol=0)


@on_torch
@pytest.mark.skipif(keras.version() < "3.16", reason="torch has ModelParallel from Keras 3.16")
def test_model_parallel_on_torch(tmp_path):
    import sharded_worker

    run_two_workers(sharded_worker.__file__, tmp_path)
    assert_close(list(np.load(tmp_path / "0.npz").values()), sharded_worker.train_all(), atol=2e-5)


def compiles(step, gradients):
    graph = step.get_concrete_function(gradients).graph.as_graph_def()
    return any(function.attr["_XlaMustCompile"].b for function in graph.library.function)


@on_tensorflow
@pytest.mark.parametrize("reason", ["two devices", "turned off", "no compiler"])
def test_tensorflow_does_without_xla(reason, monkeypatch):
    import tensorflow as tf

    module = importlib.import_module("keras_lrr.optimizers._backend.tensorflow")
    (weights, history), variables = problem([(7, 4), (5000,)], steps=3), []
    for i, weight in enumerate(weights):
        with tf.device(f"CPU:{i * (reason == 'two devices')}"):
            variables += variables_of([weight])
    if reason == "turned off":
        monkeypatch.setattr(module.backend, "on_cpu", lambda: False)
    elif reason == "no compiler":
        monkeypatch.setattr(module, "_has_xla", lambda device: False)
    optimizer = make("ShampooW" if reason == "turned off" else "AdaGradW")
    step = harness.stepper(optimizer, variables, "graph")
    for gradients in history:
        step(gradients := list(map(tf.constant, gradients)))
    assert not compiles(step, gradients)
    assert_close(variables, [o.w for o in harness.oracle.run(optimizer, weights, history)])


@on_tensorflow
def test_a_tpu_strategy_is_refused(monkeypatch):
    import tensorflow as tf

    optimizer, variables = make("AdaGradW"), variables_of([[1.0]])
    monkeypatch.setattr(tf.distribute, "has_strategy", lambda: True)
    monkeypatch.setattr(
        tf.distribute, "get_strategy", lambda: object.__new__(tf.distribute.TPUStrategy)
    )
    with pytest.raises(ValueError, match="Received: TPUStrategy"):
        optimizer.build(variables)
