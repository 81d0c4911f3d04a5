"""An image classification set of tensorflow-datasets as a source.

tensorflow-datasets downloads and prepares the set. Its records are then indexed and read in place,
like the files of a folder: that allows a true shuffle of a set that does not fit in memory, and
keeps TensorFlow off the accelerator of another backend.
"""

import contextlib
import difflib
import os
import re
import struct
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from keras_lrr.data import arrays, encoded, images, memory
from keras_lrr.data.errors import DataError, some
from keras_lrr.data.source import Part, Source

_NAME = re.compile(r"[a-z]\w*(/[\w.=,-]+)?(:[\d.*]+)?")
# A TFRecord is its length, a checksum of that, the data, and a checksum of the data.
_HEADER = struct.Struct("<Q4x")
_FOOTER_SIZE = 4


class UnknownName(Exception):
    """tensorflow-datasets has no such set. The message suggests what to try."""


def could_name(text: str) -> bool:
    """Tell `name/config:version` from a path, before the slow import."""
    return bool(_NAME.fullmatch(text)) and not text.lower().endswith(".npz")


def prepared(name: str, image_size: int | None) -> Source:
    builder = _builder(name)
    image_key, label_key = _keys(name, builder.info)
    _prepare(name, builder)
    splits = builder.info.splits
    if "train" not in splits:
        raise DataError(f"{name} has no train split, only {some(list(splits))}.")
    train_files, train_labels = _index(splits["train"], image_key, label_key)
    labelled = (
        _index(splits[split], image_key, label_key)
        for split in ("test", "validation", "val")
        if split in splits
    )
    # A test split whose labels are secret, as ImageNet's are, has none left in its index.
    test_files, test_labels = next((index for index in labelled if index[0]), ([], train_labels))
    if not train_files:
        raise DataError(f"{name} has no labelled training images.")
    classes = tuple(builder.info.features[label_key].names)
    feature = builder.info.features[image_key]
    if feature.np_dtype != np.uint8 or feature.shape[-1] in (2, 4):
        # Such a PNG is only a container. As a picture, its floats or bands would be misread.
        x = _decoded(name, feature, train_files + test_files, image_size)
        train_pair, test_pair = (
            (x[: len(train_files)], train_labels),
            (x[len(train_files) :], test_labels),
        )
        source = arrays.from_arrays(name, train_pair, test_pair if test_files else None, image_size)
        return replace(source, declared_classes=classes)
    train, test, digest = encoded.collect(train_files, test_files, image_size)
    test_part = Part(test, test_labels) if test_files else None
    return Source(name, Part(train, train_labels), test_part, digest, classes)


def _decoded(name: str, feature: Any, files: list[encoded.Stored], side: int | None) -> np.ndarray:
    """Return the images as one array. If their sizes differ, they are made square."""

    def decode(file: encoded.Stored) -> np.ndarray:
        return np.asarray(feature.decode_example(file.read()))

    memory.require(3 * len(files) * decode(files[0]).nbytes, name, "Give a smaller data set.")
    pixels = list(map(decode, files))
    if len({image.shape for image in pixels}) > 1:
        side = side or int(np.median([min(image.shape[:2]) for image in pixels]))
        shape = side, side, pixels[0].shape[2]
        pixels = [images.centre(image.astype(np.float32), shape) for image in pixels]
    return np.stack(pixels)


def _keep_off_the_gpu(tf: Any) -> None:
    """Under another backend, TensorFlow would take nearly all of the GPU's memory."""
    keras = sys.modules.get("keras")
    backend = keras.backend.backend() if keras else os.environ.get("KERAS_BACKEND", "tensorflow")
    # Once TensorFlow has started, the user has chosen its devices.
    with contextlib.suppress(RuntimeError):
        if backend != "tensorflow":
            tf.config.set_visible_devices([], "GPU")


def _builder(name: str) -> Any:
    try:
        import tensorflow as tf
        import tensorflow_datasets as tfds
    except ImportError:
        raise UnknownName("Named sets need: pip install 'keras-lrr[bench]'.") from None

    _keep_off_the_gpu(tf)
    try:
        return tfds.builder(name)
    except tfds.core.DatasetNotFoundError:
        # Listing the community's sets would go to the network.
        known = tfds.list_builders(with_community_datasets=False)
        close = difflib.get_close_matches(name, [*known, "digits"], cutoff=0.8)
        raise UnknownName(f"Did you mean {some(close)}?" if close else "") from None
    except Exception as error:  # Each builder raises what it likes.
        raise DataError(f"tensorflow-datasets cannot open {name}: {_brief(error)}") from error


def _keys(name: str, info: Any) -> tuple[str, str]:
    """Return the names of the image and the label, before anything is downloaded."""
    from tensorflow_datasets import features

    def only(kind: type) -> str:
        is_dict = isinstance(info.features, features.FeaturesDict)
        keys = [k for k, f in info.features.items() if isinstance(f, kind)] if is_dict else []
        for preferred in (info.supervised_keys or (), ("image", "label"), keys):
            if len(found := [key for key in keys if key in preferred]) == 1:
                return found[0]
        raise DataError(
            f"{name} is not an image classification set: it needs one Image and one ClassLabel "
            f"feature, and has {len(keys)} of type {kind.__name__}."
        )

    return only(features.Image), only(features.ClassLabel)


def _prepare(name: str, builder: Any) -> None:
    if "://" in str(builder.data_dir):
        raise DataError(f"{name} is at {builder.data_dir}. Set TFDS_DATA_DIR to a local folder.")
    if not builder.is_prepared():
        try:
            builder.download_and_prepare()
        except Exception as error:  # From the network, the disk or the builder's own parser.
            raise DataError(
                f"tensorflow-datasets cannot prepare {name}: {_brief(error)}"
            ) from error
    file_format = builder.info.file_format
    if file_format is not None and file_format.value != "tfrecord":
        raise DataError(
            f"{builder.data_dir} is in the {file_format.value} format. Set TFDS_DATA_DIR to "
            "another folder, where it will be prepared as tfrecord."
        )


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:600]


def _index(split: Any, image_key: str, label_key: str) -> tuple[list[encoded.Stored], np.ndarray]:
    """Locate each labelled image of a split."""
    import tensorflow as tf
    from google.protobuf.message import DecodeError

    files, labels = [], []
    for path, count in zip(map(os.path.abspath, split.filepaths), split.shard_lengths, strict=True):
        try:
            for offset, record in _records(path, count):
                example = tf.train.Example.FromString(record).features.feature
                image = example[image_key].bytes_list.value[0]
                label = example[label_key].int64_list.value[0]
                if label >= 0:
                    files.append(encoded.Stored(path, offset + record.index(image), len(image)))
                    labels.append(label)
        except (DecodeError, EOFError, IndexError, struct.error):
            raise DataError(f"{path} is damaged. Delete its folder to prepare it again.") from None
    return files, np.array(labels)


def _records(path: str, count: int) -> Iterator[tuple[int, bytes]]:
    """Yield each record with its position, which TensorFlow's readers do not tell."""
    end = os.path.getsize(path)
    with open(path, "rb") as file:
        for _ in range(count):
            (size,) = _HEADER.unpack(file.read(_HEADER.size))
            if file.tell() + size > end:
                raise EOFError
            yield file.tell(), file.read(size)
            file.seek(_FOOTER_SIZE, os.SEEK_CUR)
