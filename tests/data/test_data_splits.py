import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from keras_lrr import data
from keras_lrr.data import labels, memory

pytestmark = pytest.mark.backend("jax")

quick = settings(
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@quick
@given(
    batch_size=st.integers(1, 35),
    augmentation=st.sampled_from(data.AUGMENTATIONS),
    seed=st.integers(0, 2**40),
    epoch=st.integers(0, 300),
    drop=st.booleans(),
)
def test_an_epoch_is_the_same_in_any_batches(
    clean, load_arrays, batch_size, augmentation, seed, epoch, drop
):
    split = load_arrays(clean, validation=1).train
    key = {"seed": seed, "epoch": epoch, "augmentation": augmentation}
    x, y = split.arrays(**key)
    batches = list(split.batches(batch_size, drop_remainder=drop, **key))
    last = [29 % batch_size] if 29 % batch_size and not drop else []
    assert [len(batch[0]) for batch in batches] == [batch_size] * (29 // batch_size) + last
    for number, batch in enumerate(batches):
        span = slice(number * batch_size, (number + 1) * batch_size)
        np.testing.assert_array_equal(batch[0], x[span], strict=True)
        np.testing.assert_array_equal(batch[1], y[span], strict=True)


@pytest.mark.parametrize("augmentation", data.AUGMENTATIONS)
def test_chunks_leave_no_seams(augmentation, load_arrays):
    x = np.random.default_rng(0).integers(256, size=(1100, 32, 32), dtype=np.uint8)
    y = np.arange(1100) % 2
    split = load_arrays({"x_train": x, "y_train": y, "x_test": x[:2], "y_test": y[:2]}).train
    batches = [x for x, _ in split.batches(101, seed=0, augmentation=augmentation)]
    whole = split.arrays(seed=0, augmentation=augmentation)[0]
    np.testing.assert_array_equal(np.concatenate(batches), whole)


@pytest.mark.parametrize("augmentation", data.AUGMENTATIONS)
def test_seeds_and_epochs_differ_and_no_seed_is_evaluation(augmentation, clean, load_arrays):
    split = load_arrays(clean).train
    plain = split.arrays()[0]
    epochs = [
        split.arrays(seed=seed, epoch=epoch, augmentation=augmentation)[0].tobytes()
        for seed in (0, 1)
        for epoch in (0, 1)
    ]
    assert len(set(epochs)) == 4
    np.testing.assert_array_equal(split.arrays(epoch=3, augmentation=augmentation)[0], plain)


def test_rows_sorted_by_class_are_shuffled_and_held_out_evenly(load_arrays, pixels):
    x, y = np.arange(200, dtype=np.uint8).reshape(-1, 1, 1), np.arange(200) // 50
    arrays = {"x_train": x, "y_train": y, "x_test": x, "y_test": y}
    dataset = load_arrays(arrays, validation=0.2)
    np.testing.assert_array_equal(np.bincount(dataset.validation.arrays()[1]), [10] * 4)
    assert dataset.fingerprint == load_arrays(arrays, validation=np.int64(40)).fingerprint

    values, shuffled = pixels(dataset.train, seed=0)
    trained = np.rint(values).ravel()
    np.testing.assert_array_equal(trained // 50, shuffled)
    assert set(shuffled[:20]) == {0, 1, 2, 3}
    held = np.rint(pixels(dataset.validation)[0]).ravel()
    assert sorted([*trained, *held]) == list(range(200))


@quick
@given(st.lists(st.integers(0, 5), min_size=1, max_size=60), st.data())
def test_holding_out_partitions_and_keeps_every_class(y, draw):
    y = np.array(y)
    count = draw.draw(st.integers(0, len(y) - len(set(y))))
    kept, held = labels.hold_out(y, count, "validation")
    assert len(held) == count
    assert sorted([*kept, *held]) == list(range(len(y)))
    assert set(y[kept]) == set(y)


@pytest.mark.parametrize("augmentation", data.AUGMENTATIONS)
def test_free_memory_changes_no_result(augmentation, clean, load_arrays, assert_same, monkeypatch):
    cached = load_arrays(clean, image_size=12)
    monkeypatch.setattr(memory, "cache_limit", lambda: 0)
    streamed = load_arrays(clean, image_size=12)
    assert cached.train.in_memory and not streamed.train.in_memory
    assert_same(cached, streamed, seed=1, augmentation=augmentation)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 4, "seed": -1}, "seed"),
        ({"batch_size": 4, "seed": 0, "epoch": 0.5}, "epoch"),
        ({"batch_size": 4, "augmentation": "flip"}, "Choose from: none, pad-crop-flip"),
    ],
)
def test_bad_arguments_fail_before_the_first_batch(arguments, message, clean, load_arrays):
    with pytest.raises(data.DataError, match=message):
        load_arrays(clean).train.batches(**arguments)
