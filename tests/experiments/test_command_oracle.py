"""The whole training path against a plain PyTorch loop, and the batches that it is fed."""

import keras
import numpy as np
import pytest
from command_support import curves, plain_model, run, skip_plots, stored, weights, write_images
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_lrr import data, models
from keras_lrr.experiments.config import optimizers, papers, registry
from keras_lrr.experiments.training import feed

pytestmark = pytest.mark.backend("torch")

PEERS = {
    "sgd": ("SGD", 0.1, {}),
    "sgdm": ("SGD", 0.1, {"momentum": 0.9}),
    "adagrad": ("Adagrad", 0.01, {"initial_accumulator_value": 1e-10, "eps": 0}),
    "rmsprop": ("RMSprop", 1e-3, {}),
    "adam": ("Adam", 1e-3, {}),
    "adamw": ("AdamW", 1e-3, {}),
}


@pytest.mark.parametrize("name", PEERS)
def test_a_step_schedule_run_equals_pytorchs(name, tmp_path, monkeypatch):
    import torch

    kind, rate, arguments = PEERS[name]
    # Keras keeps the rate inside SGD's momentum, so the two differ just after the rate drops.
    drop = 3 if name == "sgdm" else 2
    monkeypatch.setattr(models, "build", plain_model)
    skip_plots(monkeypatch)
    file = write_images(tmp_path / "images.npz", train=120)
    recipe = ["--optimizer", name, "--learning-rate", rate, "--weight-decay", 0.05, "--seed", 3]
    length = ["--schedule", "step", "--step-epochs", drop, "--epochs", 3, "--batch-size", 16]
    assert (
        run("train", "--data", file, "--validation", 20, *recipe, *length, "--out", tmp_path) == 0
    )

    dataset = data.load(file, validation=20)
    keras.utils.set_random_seed(3)
    start = plain_model("", dataset.input_shape, 3).get_weights()
    w = [torch.tensor(value, requires_grad=True) for value in start]
    optimizer = getattr(torch.optim, kind)(w, rate, weight_decay=0.05, **arguments)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, drop)

    def score(x, y):
        logits = torch.tanh(torch.tensor(x).flatten(1) @ w[0] + w[1]) @ w[2] + w[3]
        y = torch.tensor(y).long()
        accuracy = 100 * (logits.argmax(1) == y).float().mean().item()
        return torch.nn.functional.cross_entropy(logits, y), accuracy

    history = []
    for epoch in range(3):
        scores = []
        for x, y in dataset.train.batches(16, seed=3, epoch=epoch, drop_remainder=True):
            optimizer.zero_grad()
            loss, accuracy = score(x, y)
            loss.backward()
            optimizer.step()
            scores.append((loss.item(), accuracy))
        loss, accuracy = score(*dataset.validation.arrays())
        history.append(
            [epoch + 1, *np.mean(scores, 0), loss.item(), accuracy, *scheduler.get_last_lr()]
        )
        scheduler.step()

    np.testing.assert_allclose(curves(tmp_path), history, rtol=1e-3)
    for ours, theirs in zip(weights(tmp_path), w, strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-4)
    loss, accuracy = score(*dataset.test.arrays())
    assert stored(tmp_path)["test_loss"] == pytest.approx(loss.item(), rel=1e-3)
    assert stored(tmp_path)["test_accuracy"] == pytest.approx(accuracy, abs=1e-3)


@pytest.mark.parametrize("name", ["adamw", "adagradw"])
def test_swin_spares_norms_biases_and_position_tables(name):
    [(_, recipe)] = papers.experiments()["lrr-table5"].plan(
        {"model": ["swin-t"], "optimizer": [name]}, 1, {"learning_rate": 1.0, "warmup_epochs": 0}
    )
    layer = keras.layers.Layer()
    shapes = {"kernel": (2, 2), "bias": (2,), "gamma": (2,), "relative_position_bias": (2, 2)}
    state = [layer.add_weight(shape, "ones", name=name) for name, shape in shapes.items()]
    optimizer = optimizers.build_optimizer(recipe, 10)
    optimizers.apply_decay(recipe, optimizer, layer)
    optimizer.apply([keras.ops.zeros(weight.shape) for weight in state], state)
    assert [weight.numpy().max() for weight in state] == pytest.approx([0.95, 1, 1, 1])


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    return data.load(write_images(tmp_path_factory.mktemp("feed") / "images.npz", train=50)).train


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 50), st.integers(0, 2), st.lists(st.integers(0, 999)), st.booleans())
def test_an_index_gives_the_same_batch_in_any_order(split, size, first, picks, kept):
    recipe = registry.default_recipe("sgd", epochs=3, batch_size=size, augmentation="pad-crop-flip")
    arguments = {"seed": 0, "augmentation": "pad-crop-flip", "drop_remainder": True}
    expected = [b for e in range(first, 3) for b in split.batches(size, epoch=e, **arguments)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(feed, "_BYTES_KEPT", 2**30 * kept)
        batches = feed.for_training(split, recipe, first, slice(None))
    assert len(batches) == len(expected)
    for index in [pick % len(expected) for pick in [*picks, -1]]:
        np.testing.assert_array_equal(batches[index][0], expected[index][0])
        np.testing.assert_array_equal(batches[index][1].argmax(1), expected[index][1])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 30), st.integers(1, 4))
def test_processes_together_evaluate_each_image_once(split, share, processes):
    feeds = [
        feed.for_evaluation(split, share * processes, slice(p * share, (p + 1) * share))
        for p in range(processes)
    ]
    parts = [one[index] for index in range(len(feeds[0])) for one in feeds]
    assert {len(x) for x, _, _ in parts} == {share}
    x, _, weight = map(np.concatenate, zip(*parts, strict=True))
    np.testing.assert_array_equal(x[weight > 0], split.arrays()[0])


def test_groups_of_steps_divide_the_epoch(split):
    for size in range(1, 51):
        assert len(split) // size % feed.steps_per_execution(split, size) == 0
    assert feed.steps_per_execution(split, 1) == 25
