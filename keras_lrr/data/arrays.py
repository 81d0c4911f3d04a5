"""Sources that are arrays: scikit-learn's digits and `.npz` files."""

import hashlib
import zipfile
import zlib
from pathlib import Path

import numpy as np

from keras_lrr.data import labels, memory
from keras_lrr.data.errors import DataError, some
from keras_lrr.data.images import Images
from keras_lrr.data.source import Part, Source

_KEYS = ("x_train", "y_train", "x_test", "y_test")
_ACCEPTED = "Save it with numpy.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)."
_CHANNELS = (1, 3, 4)
_CHUNK = 2**18


def digits(image_size: int | None) -> Source:
    from sklearn.datasets import load_digits

    data = load_digits()
    x = (data.images[..., None] * (255 / 16)).astype(np.float32)
    return Source("digits", Part(Images.of(x, image_size), data.target), None, _digest(x))


def npz(path: Path, image_size: int | None) -> Source:
    arrays = _read(path)
    try:
        x_train, x_test = _pixels(*(_examples(key, arrays.pop(key)) for key in _KEYS[::2]))
        y_train = labels.as_vector("y_train", arrays["y_train"], len(x_train))
        y_test = labels.as_vector("y_test", arrays["y_test"], len(x_test))
        labels.require_one_form(arrays["y_train"], arrays["y_test"])
        flat = x_train.ndim == 2
        if flat and image_size:
            raise DataError("its examples are flat rows, and only images can be resized.")
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    if flat:
        # Pixels share one mean and deviation, as a channel does. Other features each get their own.
        axes = (1, 3) if x_train.dtype == np.uint8 else (1, 2)
        x_train, x_test = np.expand_dims(x_train, axes), np.expand_dims(x_test, axes)
    train = Part(Images.of(x_train, image_size), y_train)
    test = Part(Images.of(x_test, image_size), y_test)
    return Source(path.stem, train, test, _digest(x_train, x_test), flat=flat)


def _read(path: Path) -> dict[str, np.ndarray]:
    try:
        archive = np.load(path, allow_pickle=False, mmap_mode="r")
    except (ValueError, EOFError, zipfile.BadZipFile):
        archive = None
    if not isinstance(archive, np.lib.npyio.NpzFile):
        raise DataError(f"{path} is not an .npz file, or is cut short. {_ACCEPTED}")
    with archive, zipfile.ZipFile(path) as listing:
        # scikit-learn's habit is a capital X.
        names = {name.lower(): name for name in archive.files}
        if missing := [key for key in _KEYS if key not in names]:
            held = some(archive.files) or "nothing"
            raise DataError(f"{path} lacks {some(missing)}; it holds {held}. {_ACCEPTED}")
        sizes = {i.filename.removesuffix(".npy"): i.file_size for i in listing.infolist()}
        # Converting the pixels takes a second copy.
        size = 2 * sum(sizes[names[key]] for key in _KEYS)
        memory.require(size, str(path), "A folder of images is streamed, whatever its size.")
        return {key: _member(archive, names[key], path) for key in _KEYS}


def _member(archive: np.lib.npyio.NpzFile, name: str, path: Path) -> np.ndarray:
    try:
        return np.asarray(archive[name])
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise DataError(
                f"{path}: {name} holds Python objects, which are never unpickled. Save plain "
                "arrays of numbers or strings; images of mixed sizes go in a folder."
            ) from None
        raise DataError(f"{path}: {name} is damaged ({error}). {_ACCEPTED}") from None


def _examples(key: str, x: np.ndarray) -> np.ndarray:
    """Return flat rows, or images with their channels last."""
    if x.dtype.kind not in "buif":
        raise DataError(f"{key} must hold real numbers. Received: dtype {x.dtype}")
    if not 2 <= x.ndim <= 4 or x.size == 0:
        raise DataError(
            f"{key} must be (count, height, width), (count, height, width, channels) or "
            f"(count, features), and not empty. Received: shape {x.shape}"
        )
    if x.ndim == 3:
        return x[..., None]
    if x.ndim == 4 and x.shape[1] in _CHANNELS and x.shape[3] not in _CHANNELS:
        return x.transpose(0, 2, 3, 1)
    return x


def _pixels(train: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bring both arrays to 0–255: uint8 where that loses nothing, else float32."""
    if train.shape[1:] != test.shape[1:]:
        raise DataError(
            f"x_train has examples of shape {train.shape[1:]} and x_test of {test.shape[1:]}. "
            "They must match."
        )
    low, high = _range("x_train", train)
    test_low, test_high = _range("x_test", test)
    small, large = sorted((high, test_high))
    if 0 < small <= 1 and large > 50:
        raise DataError(
            f"x_train reaches {high:g} and x_test {test_high:g}. Put both on one scale, "
            "such as 0–255 or 0–1."
        )
    if min(low, test_low) >= 0 and large <= 255:
        scale = 255 if large <= 1 else 1
        train_bytes, test_bytes = _as_bytes(train, scale), _as_bytes(test, scale)
        if train_bytes is not None and test_bytes is not None:
            return train_bytes, test_bytes
    if train.ndim == 2:
        return train.astype(np.float32, order="C"), test.astype(np.float32, order="C")
    return _stretched(train, low, high), _stretched(test, low, high)


def _range(key: str, x: np.ndarray) -> tuple[float, float]:
    low, high = float(x.min()), float(x.max())
    if not np.isfinite([low, high]).all():
        row = next(row for row, example in enumerate(x) if not np.isfinite(example).all())
        raise DataError(f"{key}[{row}] holds NaN or infinity. Every value must be finite.")
    return low, high


def _as_bytes(x: np.ndarray, scale: int) -> np.ndarray | None:
    """Return `x * scale` as uint8, or None if it is not whole but for rounding."""
    if x.dtype == np.uint8 and scale == 1:
        return np.ascontiguousarray(x)
    tolerance = 0.07 if x.dtype == np.float16 else 1e-3
    result = np.empty(x.shape, np.uint8)
    step = max(1, _CHUNK // x[0].size)
    for start in range(0, len(x), step):
        scaled = x[start : start + step].astype(np.float32) * scale
        whole = np.rint(scaled)
        # A value that is tiny but not zero is a measurement, not a rounded black pixel.
        if (np.abs(scaled - whole) > tolerance * np.minimum(whole, 1)).any():
            return None
        result[start : start + step] = whole
    return result


def _stretched(x: np.ndarray, low: float, high: float) -> np.ndarray:
    result = np.empty(x.shape, np.float32)
    np.subtract(x, low, out=result, dtype=np.float64)
    result *= 255 / ((high - low) or 1)
    return result


def _digest(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.data)
    return digest.hexdigest()
