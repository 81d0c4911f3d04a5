"""`summary` against the state that is really allocated."""

import keras
import pytest
from harness import array, make, small_model
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_lrr

COUNTERS = ("updates", "traces", "usual_sizes", "faded")


def rows(optimizer, *arguments):
    texts = []
    optimizer.summary(*arguments, print_fn=texts.append)
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in texts[0].splitlines()[2:]]


def test_it_lists_matrices_blocks_and_memory(capsys):
    optimizer = make("ShampooW")
    model = small_model(optimizer, tokens=True)
    listed = rows(optimizer, model)
    assert not optimizer.built
    assert listed[0][1:] == ["(8200, 3)", "8200 x 3", "diagonal", "1 of 3", "65,672"]
    assert listed[1][1:] == ["(6, 7)", "6 x 7", "2 of 3", "2 of 4", "400"]
    assert listed[2] == [model.weights[2].path, "(7,)", "element-wise", "", "", "28"]
    optimizer.build(model.trainable_variables)
    assert rows(optimizer) == listed
    optimizer.summary()
    assert "State, bytes" in capsys.readouterr().out


@pytest.mark.backend("torch")
@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    shapes=st.lists(st.lists(st.integers(1, 9), max_size=4).map(tuple), min_size=1, max_size=5),
    block_size=st.none() | st.integers(1, 9),
    momentum=st.sampled_from([0, 0.9]),
)
def test_the_total_is_what_build_allocates(shapes, **arguments):
    optimizer = keras_lrr.ShampooW(**arguments)
    variables = [keras.Variable("zeros", shape) for shape in shapes]
    total = int(rows(optimizer, variables)[-1][-1].replace(",", ""))
    optimizer.build(variables)
    assert total == sum(
        4 * array(v).size for v in optimizer.variables if v.shape and v.name not in COUNTERS
    )


@pytest.mark.backend("torch")
@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from([1, 3, 70, 130]), max_size=2), min_size=1, max_size=5))
def test_auto_shampoos_total_is_what_build_allocates(shapes):
    optimizer = keras_lrr.AutoShampoo()
    variables = [keras.Variable("zeros", tuple(shape)) for shape in shapes]
    total = int(rows(optimizer, variables)[-1][-1].replace(",", ""))
    optimizer.build(variables)
    assert total == sum(
        4 * array(v).size for v in optimizer.variables if v.shape and v.name not in COUNTERS
    )


def test_it_says_what_is_not_built():
    with pytest.raises(ValueError, match=r"summary\(model\)"):
        keras_lrr.ShampooW().summary()
    with pytest.raises(ValueError, match="build it"):
        keras_lrr.ShampooW().summary(keras.Sequential([keras.layers.Dense(2)]))
