"""What is trained: a network, its data, and the length of the baselines' runs."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from benchmarks.accuracy import networks, pretrained, tabular, text
from keras_lrr import data
from keras_lrr.experiments.training.feed import Feed

Pair = tuple[np.ndarray, np.ndarray]
_HELD_OUT = 5000


class Splits(NamedTuple):
    train: Pair | data.Split
    validation: Pair
    test: Pair

    def batches(self, size: int, steps: int, seed: int) -> keras.utils.PyDataset:
        """The whole run as one epoch, since TensorFlow idles for a random time after each."""
        if isinstance(self.train, data.Split):
            return _augmented(self.train, size, steps, seed)
        return _Shuffled(self.train, size, steps, seed)


class _Shuffled(keras.utils.PyDataset):
    def __init__(self, pair: Pair, size: int, steps: int, seed: int) -> None:
        super().__init__()
        rng, rows = np.random.default_rng(seed), len(pair[0])
        order = np.concatenate([rng.permutation(rows) for _ in range(steps * size // rows + 1)])
        self._pair, self._rows = pair, order[: steps * size].reshape(steps, size)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Pair:
        return self._pair[0][self._rows[index]], self._pair[1][self._rows[index]]


class Workload(NamedTuple):
    title: str
    network: Callable[[], keras.Model]
    load: Callable[[Path], Splits]
    batch_size: int
    steps: int
    #: "accuracy" or "loss" of a classifier, or "mse".
    metric: str
    #: The rate and the decay from which the search for AdamW's settings starts.
    start: tuple[float, float] = (0.008, 0.1)
    gpu: bool = False

    def loss(self) -> Any:
        if self.metric == "mse":
            return keras.losses.MeanSquaredError()
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def model(self) -> keras.Model:
        keras.config.set_dtype_policy("mixed_bfloat16" if self.gpu else "float32")
        return self.network()


def _augmented(split: data.Split, size: int, steps: int, seed: int) -> Feed:
    def batches() -> Iterator[Pair]:
        for epoch in itertools.count():
            yield from split.batches(
                size, seed=seed, epoch=epoch, augmentation="pad-crop-flip", drop_remainder=True
            )

    return Feed(batches, steps, batch_bytes=next(batches())[0].nbytes)


def _images(name: str, scored: int = _HELD_OUT, augmented: bool = False) -> Callable[..., Splits]:
    def load(folder: Path) -> Splits:
        dataset = data.load(folder / f"{name}.npz", validation=_HELD_OUT)
        pairs = dataset.validation.arrays(), dataset.test.arrays()
        train = dataset.train if augmented else dataset.train.arrays()
        return Splits(train, *((x[:scored], y[:scored]) for x, y in pairs))

    return load


def _few_images(folder: Path) -> Splits:
    """Return every fifth class of CIFAR-100, with 3,000 of its 10,000 images for training."""
    dataset = data.load(folder / "cifar100.npz", validation=35_000)
    train, validation, test = (
        dataclasses.replace(split, rows=split.rows[kept], labels=split.labels[kept] // 5)
        for split in (dataset.train, dataset.validation, dataset.test)
        for kept in [split.labels % 5 == 0]
    )
    return Splits(train, validation.arrays(), test.arrays())


def _reconstruction(folder: Path) -> Splits:
    images = [x.reshape(len(x), -1) for x, _ in _images("mnist")(folder)]
    return Splits(*((x, x) for x in images))


def _text(folder: Path) -> Splits:
    return Splits(*text.splits())


def _diamonds(folder: Path) -> Splits:
    return Splits(*tabular.splits(folder))


_MNIST, _FASHION, _CIFAR = map(_images, ("mnist", "fashion_mnist", "cifar100"))

WORKLOADS = {
    "convnet": Workload("Convnet", networks.convnet, _CIFAR, 128, 2100, "accuracy"),
    "transformer": Workload("Transformer", networks.transformer, _text, 32, 2000, "loss"),
    "mlp": Workload("Batch-norm MLP", networks.mlp, _MNIST, 256, 3000, "accuracy"),
    "dense": Workload("Dense classifier", networks.classifier, _FASHION, 128, 6000, "accuracy"),
    "tabular": Workload("Tabular regression", networks.regressor, _diamonds, 128, 9000, "mse"),
    "long": Workload("Long run", networks.small_convnet, _FASHION, 32, 12_000, "accuracy"),
    "overfitting": Workload("Overfitting", networks.residual, _few_images, 32, 6000, "accuracy"),
    "fine-tuning": Workload(
        "Fine-tuning",
        pretrained.resnet18,
        _images("cifar100", scored=2000),
        batch_size=64,
        steps=200,
        metric="accuracy",
        start=(1e-3, 0.1),
    ),
    "gru": Workload("GRU", networks.recurrent, _MNIST, 128, 1500, "accuracy"),
    "autoencoder": Workload("Autoencoder", networks.autoencoder, _reconstruction, 128, 4000, "mse"),
    "resnet18": Workload(
        "ResNet18",
        networks.resnet18,
        _images("cifar100", augmented=True),
        batch_size=128,
        steps=70_200,
        metric="accuracy",
        start=(1e-3, 0.5),
        gpu=True,
    ),
}
#: These had no part in any choice of AutoShampoo's rule or constants.
HELD_OUT = ("gru", "autoencoder")
