"""What is trained: a network, its data, and the length of the run that sets the target."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np

from benchmarks.accuracy import networks, text
from keras_lrr import data, models

Pair = tuple[np.ndarray, np.ndarray]


class Splits(NamedTuple):
    #: Endless training batches, given their size and a seed.
    batches: Callable[[int, int], Iterator[Pair]]
    validation: Pair
    test: Pair


class Workload(NamedTuple):
    title: str
    network: Callable[[], keras.Model]
    load: Callable[[Path], Splits]
    batch_size: int
    steps: int
    metric: str = "accuracy"
    gpu: bool = False

    def score(self, figures: dict[str, float]) -> float:
        """The metric with its sign set so that more is better."""
        return -figures["loss"] if self.metric == "loss" else figures["accuracy"]


def _shuffled(train: Pair, validation: Pair, test: Pair) -> Splits:
    def batches(size: int, seed: int) -> Iterator[Pair]:
        (x, y), rng = train, np.random.default_rng(seed)
        while True:
            for rows in rng.permutation(len(x))[: len(x) // size * size].reshape(-1, size):
                yield x[rows], y[rows]

    return Splits(batches, validation, test)


def _images(name: str, held_out: int, augmentation: str | None = None) -> Callable[[Path], Splits]:
    def load(folder: Path) -> Splits:
        dataset = data.load(folder / f"{name}.npz", validation=held_out)
        scored = dataset.validation.arrays(), dataset.test.arrays()
        if augmentation is None:
            return _shuffled(dataset.train.arrays(), *scored)

        def batches(size: int, seed: int) -> Iterator[Pair]:
            for epoch in itertools.count():
                yield from dataset.train.batches(
                    size, seed=seed, epoch=epoch, augmentation=augmentation, drop_remainder=True
                )

        return Splits(batches, *scored)

    return load


WORKLOADS = {
    "mlp": Workload(
        "MLP, MNIST",
        lambda: models.build("mlp", (28, 28, 1), 10),
        _images("mnist", 10_000),
        batch_size=256,
        steps=3000,
    ),
    "convnet": Workload(
        "Convnet, CIFAR-100", networks.convnet, _images("cifar100", 5000), 128, 2100
    ),
    "transformer": Workload(
        "Transformer, text",
        networks.transformer,
        lambda _: _shuffled(*text.splits()),
        batch_size=32,
        steps=2000,
        metric="loss",
    ),
    "resnet18": Workload(
        "ResNet18, CIFAR-100",
        lambda: models.build("resnet18", (32, 32, 3), 100),
        _images("cifar100", 5000, "pad-crop-flip"),
        batch_size=128,
        steps=70_200,
        gpu=True,
    ),
    "gru": Workload("GRU, MNIST by rows", networks.recurrent, _images("mnist", 10_000), 128, 1500),
}
#: It had no part in choosing any argument or rule, and serves to check the tuning guide.
HELD_OUT = "gru"
