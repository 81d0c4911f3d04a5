"""The contract, part 3: sparse gradients."""

import harness
import keras
import numpy as np
import oracle
import pytest
from harness import assert_close, every_optimizer, make, problem, variables_of

import keras_lrr

SHAPES = [(8200, 3), (6, 3), (4,)]


def sparse_history(steps=4):
    """Pairs of (values, rows) with repeated rows for two tables, and the dense equivalents."""
    rng, sparse, dense = np.random.default_rng(0), [], []
    for _ in range(steps):
        tables = [(rng.standard_normal((9, 3), "float32"), rng.integers(0, 6, 9)) for _ in "ab"]
        sums = [np.zeros(shape) for shape in SHAPES[:2]]
        for total, (values, rows) in zip(sums, tables, strict=True):
            np.add.at(total, rows, values)
        vector = rng.standard_normal(4, "float32")
        sparse.append((tables, vector))
        dense.append([*sums, vector])
    return sparse, dense


def check(optimizer, mode="eager", wrapper=None, scale=1):
    import tensorflow as tf

    weights, (sparse, dense) = problem(SHAPES)[0], sparse_history()
    variables = variables_of(weights)
    step = harness.stepper(wrapper or optimizer, variables, mode)
    for tables, vector in sparse:
        slices = [
            tf.IndexedSlices(tf.constant(scale * values), tf.constant(rows), tf.constant(shape))
            for (values, rows), shape in zip(tables, SHAPES, strict=False)
        ]
        step([*slices, tf.constant(scale * vector)])
    if optimizer.gradient_accumulation_steps:
        dense = [[(a + b) / 2 for a, b in zip(*dense[i : i + 2], strict=True)] for i in (0, 2)]
    assert_close(variables, [o.w for o in oracle.run(optimizer, weights, dense)])


@pytest.mark.core
@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("name", ["AutoShampoo", "AdaGradW"])
def test_repeated_rows_with_clipping_and_loss_scaling(name):
    optimizer = make(name, global_clipnorm=2.0)
    check(optimizer, "graph", keras.optimizers.LossScaleOptimizer(optimizer, 8.0), scale=8)


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("mode", ["eager", "xla"])
@pytest.mark.parametrize(
    "options",
    [
        {"weight_decay": None},
        {"decoupled": False},
        {"clipnorm": 1.0},
        {"clipvalue": 0.5},
        {"gradient_accumulation_steps": 2},
        {"loss_scale_factor": 8},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_row_by_row_path(options, mode):
    check(make("AdaGradW", **options), mode, scale=options.get("loss_scale_factor", 1))


@pytest.mark.backend("tensorflow")
def test_without_decay_nothing_the_size_of_the_table_is_computed():
    import tensorflow as tf

    table = keras.Variable("zeros", (100_003, 4))
    optimizer = keras.optimizers.LossScaleOptimizer(keras_lrr.AdaGradW(weight_decay=0, clipnorm=1))
    gradient = tf.IndexedSlices(tf.ones((2, 4)), tf.constant([5, 5]), tf.constant([100_003, 4]))
    graph = harness.stepper(optimizer, [table], "graph").get_concrete_function([gradient]).graph
    graphs = [graph, *(function.graph for function in graph._functions.values())]
    operations = [op for g in graphs for op in g.get_operations()]
    assert "ResourceScatterAdd" in {op.type for op in operations}
    assert [op.name for op in operations for x in op.outputs if x.shape == (100_003, 4)] == []


@pytest.mark.backend("torch")
@every_optimizer
def test_torch_sparse_gradients(name):
    import torch

    weights, (sparse, dense) = problem(SHAPES)[0], sparse_history()
    optimizer, variables = make(name, clipnorm=1.0), variables_of(weights)
    for tables, vector in sparse:
        coo = [
            torch.sparse_coo_tensor(rows[None], values, shape, check_invariants=True)
            for (values, rows), shape in zip(tables, SHAPES, strict=False)
        ]
        device = variables[0].value.device
        optimizer.apply([g.to(device) for g in (*coo, torch.tensor(vector))], variables)
    assert_close(variables, [o.w for o in oracle.run(optimizer, weights, dense)])
