"""From the name of a source to a checked, split and normalised data set."""

import hashlib
import numbers
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from keras_lrr.data import arrays, folder, labels, tfds
from keras_lrr.data.errors import DataError
from keras_lrr.data.images import Images
from keras_lrr.data.normalisation import Normalisation
from keras_lrr.data.source import Source, Storage
from keras_lrr.data.split import Split

_ACCEPTED = (
    "Give 'digits', an .npz file, a folder of class folders, or the name of a "
    "tensorflow-datasets image classification set, such as mnist or cifar100."
)
_TEST_FRACTION = 0.2
_LARGEST_SIDE = 4096


@dataclass(frozen=True)
class Dataset:
    """A classification task.

    Attributes:
        name: The source's name, without its path.
        input_shape: The shape of one example.
        classes: The number of classes.
        class_names: Their names, in the order of the labels.
        fingerprint: A hash that changes whenever the content of a split does.
        train: The examples to train on.
        validation: The training examples that were held out, if any were asked for.
        test: The test examples.
        notes: What you should know about how the source was read.
    """

    name: str
    input_shape: tuple[int, ...]
    classes: int
    class_names: tuple[str, ...]
    fingerprint: str
    train: Split
    validation: Split | None
    test: Split
    notes: tuple[str, ...]
    storage: Storage = field(repr=False)

    def viewed(
        self, input_shape: tuple[int, ...], as_stored: bool, channels_first: bool, integers: bool
    ) -> "Dataset":
        """Return the same data as a particular model takes it.

        Args:
            input_shape: Another shape of the same size.
            as_stored: Whether to keep the user's values instead of standardising them.
            channels_first: Whether to put the channels before the height and the width.
            integers: Whether the values are whole numbers, such as token ids.
        """
        changes: dict[str, Any] = {"channels_first": channels_first, "integers": integers}
        changes["input_shape"], (scale, offset, _) = input_shape, self.storage
        if as_stored:
            ones = np.ones_like(self.train.normalisation.mean)
            changes["normalisation"] = Normalisation(offset * ones, scale * ones)
        # Runs that were fed other values must never count as repeats of these.
        rescaled = as_stored and (scale, offset) != (1, 0)
        marks = "s" * rescaled + "c" * channels_first + "i" * integers
        return replace(
            self,
            input_shape=input_shape,
            fingerprint=self.fingerprint + marks,
            train=replace(self.train, **changes),
            validation=self.validation and replace(self.validation, **changes),
            test=replace(self.test, **changes),
        )


def load(
    source: str | os.PathLike[str], *, validation: float = 0, image_size: int | None = None
) -> Dataset:
    """Read and check a data set.

    Args:
        source: `"digits"`, an `.npz` file, a folder of class folders, or the name of a
            tensorflow-datasets image classification set. A source with no test set gives up a
            fifth of its images for one.
        validation: How many training images to hold out: a count, or a fraction below 1. The
            same images are held out on every call.
        image_size: The side of the square that images are resized to. By default arrays, and
            small image files of one size, keep their size; other files become at most 224 × 224.

    Raises:
        DataError: The source is missing, malformed or too large for memory.
    """
    fraction = isinstance(validation, float | np.floating) and 0 < validation < 1
    if not (fraction or _is_whole(validation, 0)):
        raise DataError(
            "validation must be a count of images or a fraction below 1. "
            f"Received: validation={validation!r}"
        )
    if image_size is not None and not (_is_whole(image_size, 1) and image_size <= _LARGEST_SIDE):
        raise DataError(
            f"image_size must be a whole number from 1 to {_LARGEST_SIDE}. "
            f"Received: image_size={image_size!r}"
        )
    if validation == 1 and isinstance(validation, float):
        raise DataError("validation=1.0 would leave nothing to train on. Give a fraction below 1.")
    return _assemble(_open(source, image_size and int(image_size)), validation)


def _is_whole(value: object, least: int) -> bool:
    return isinstance(value, numbers.Real) and value % 1 == 0 and float(value) >= least


def _open(source: str | os.PathLike[str], image_size: int | None) -> Source:
    if source == "digits":
        return arrays.digits(image_size)
    path, advice = Path(os.path.expanduser(source)), ""
    try:
        if path.is_file():
            return arrays.npz(path, image_size)
        if path.is_dir() and str(source):
            return folder.folder(path, image_size)
        if isinstance(source, str) and path.suffix.lower() != ".npz" and tfds.could_name(source):
            return tfds.prepared(source, image_size)
    except tfds.UnknownName as error:
        advice = f"{error} ".lstrip()
    except OSError as error:
        raise DataError(f"Cannot read {source}: {error}") from None
    raise DataError(f"There is no file, folder or data set {str(source)!r}. {advice}{_ACCEPTED}")


def _assemble(source: Source, validation: float) -> Dataset:
    images, given = source.train
    y, y_test, names = labels.numbered(
        given, source.test.labels if source.test else given[:0], source.declared_classes
    )
    rows = np.arange(len(y))
    if source.test:
        test_images, test_rows = source.test.images, np.arange(len(y_test))
    else:
        rows, test_rows = labels.hold_out(y, _count(_TEST_FRACTION, len(y)), "testing")
        test_images, y_test = images, y[test_rows]
    kept, held = labels.hold_out(y[rows], _count(validation, len(rows)), "validation")
    rows, held = rows[kept], rows[held]

    normalisation = Normalisation.of(images, rows)
    shape = (int(np.prod(images.shape)),) if source.flat else images.shape

    def split(images: Images, rows: np.ndarray, y: np.ndarray) -> Split:
        return Split(images, rows, y, normalisation, shape, len(names))

    digest = hashlib.sha256(f"{source.digest} {shape} {len(names)} {len(held)}".encode())
    digest.update(np.concatenate([y, y_test]).astype("<i4").tobytes())
    return Dataset(
        name=source.name,
        input_shape=shape,
        classes=len(names),
        class_names=names,
        fingerprint=digest.hexdigest()[:16],
        train=split(images, rows, y[rows]),
        validation=split(images, held, y[held]) if len(held) else None,
        test=split(test_images, test_rows, y_test),
        notes=source.notes,
        storage=source.storage,
    )


def _count(amount: float, total: int) -> int:
    return max(1, round(amount * total)) if 0 < amount < 1 else int(amount)
