"""The contract, part 6: Keras's callbacks and wrappers."""

import harness
import keras
import pytest
from harness import array, assert_close, fit, make, small_data, small_model


@harness.cases("AdaGradW", of=[*harness.OURS[:3], "RAdam"])
def test_callbacks_set_the_rate(name):
    model = small_model(make(name, learning_rate=0.01))
    plateau = keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=10)
    fit(model, small_data(), epochs=3, callbacks=[plateau])
    assert float(model.optimizer.learning_rate) == pytest.approx(0.0025)
    before = [array(w) for w in model.weights]
    fit(model, small_data(), callbacks=[keras.callbacks.LearningRateScheduler(lambda epoch: 0.0)])
    assert_close(model.weights, before, atol=0, rtol=0)


@pytest.mark.core
def test_wuc_adam_says_that_it_owns_its_schedule():
    model = small_model(make("WuCAdam"))
    with pytest.raises(TypeError, match="WuCAdam owns its schedule"):
        fit(model, small_data(), callbacks=[keras.callbacks.LearningRateScheduler(lambda _: 0.1)])
    with pytest.raises(TypeError, match="WuCAdam owns its schedule"):
        model.optimizer.learning_rate = keras.optimizers.schedules.CosineDecay(0.1, 10)


@harness.cases("WuCAdam", of=["ShampooW", "WuCAdam"])
def test_tensorboard_logs_the_rate(name, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    model = small_model(make(name))
    fit(model, small_data(), callbacks=[keras.callbacks.TensorBoard(tmp_path, write_graph=False)])
    [event] = EventAccumulator(str(tmp_path / "train")).Reload().Tensors("epoch_learning_rate")
    expected = 0.01 * 5 / 8 if name == "WuCAdam" else 0.01
    assert make_ndarray(event.tensor_proto) == pytest.approx(expected)


@pytest.mark.core
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *(pytest.param(n, None, marks=harness.on_torch) for n in harness.OURS),
        ("AdaGradW", "bfloat16"),
    ],
)
def test_swap_ema_weights_validates_on_the_averages(name, dtype):
    model, data = small_model(make(name, use_ema=True, ema_momentum=0.8), dtype), small_data()
    swap = keras.callbacks.SwapEMAWeights()
    swapped = fit(model, data, epochs=2, validation_data=data, callbacks=[swap])["val_loss"][-1]
    # `fit` ends by putting the averages in for good.
    assert model.evaluate(*data, verbose=0) == pytest.approx(swapped, rel=1e-2 if dtype else 1e-4)


@harness.on_torch
def test_multi_optimizer(tmp_path):
    def parts():
        return make("ShampooW"), make("WuCAdam")

    kernels, biases = parts()
    mapping = keras.optimizers.OptimizerMap(kernels, {".*bias": biases})
    model = small_model(keras.optimizers.MultiOptimizer(mapping))
    weights, history = harness.problem([tuple(w.shape) for w in model.weights], steps=4)
    model.set_weights(weights)
    together = harness.train(model.optimizer, model.weights, history)
    for start, optimizer in enumerate(parts()):
        variables = harness.variables_of(weights[start::2])
        apart = harness.train(optimizer, variables, [g[start::2] for g in history])
        assert_close(together[start::2], apart)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for each in (model, loaded):
        fit(each, small_data())
    assert_close(loaded.weights, model.weights, atol=0)


@pytest.mark.backend("tensorflow", "jax")
@pytest.mark.parametrize("name", ["ShampooW"])
def test_fit_is_the_same_compiled_or_not(name):
    settings = [{"run_eagerly": True}, {"jit_compile": True, "steps_per_execution": 2}]
    models = [small_model(make(name), tokens=True, **arguments) for arguments in settings]
    for model in models:
        fit(model, small_data(tokens=True))
    assert_close(*(model.weights for model in models))


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize(
    ("name", "mode", "compiles", "uses_numpy"),
    [
        ("AdaGradW", "graph", True, False),
        ("AutoShampoo", "graph", False, False),
        ("ShampooW", "graph", False, True),
        ("ShampooW", "xla", False, False),
    ],
)
def test_what_tensorflow_compiles_on_a_cpu(name, mode, compiles, uses_numpy):
    weights, history = harness.problem([(7, 4), (3,)], steps=1)
    step = harness.stepper(make(name), harness.variables_of(weights), mode)
    graph = step.get_concrete_function([keras.ops.array(g) for g in history[0]]).graph
    functions = graph.as_graph_def().library.function
    operations = {node.op for f in functions for node in f.node_def}
    compiled = {node.op for f in functions if f.attr["_XlaMustCompile"].b for node in f.node_def}
    assert ("AssignVariableOp" in compiled) == compiles
    assert ("EagerPyFunc" in operations) == uses_numpy
    assert "SelfAdjointEigV2" not in operations
