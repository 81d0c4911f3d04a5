"""Sources that are arrays: scikit-learn's digits and `.npz` files."""

import hashlib
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from keras_lrr.data import labels, memory
from keras_lrr.data.errors import DataError, some
from keras_lrr.data.images import Images
from keras_lrr.data.source import Part, Source, Storage

_KEYS = ("x_train", "y_train", "x_test", "y_test")
_ACCEPTED = "Save it with numpy.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)."
_CHANNELS = (1, 3, 4)
_CHUNK = 2**18
# The ranges that pixels are commonly scaled to.
_PIXEL_RANGES = ((0, 1), (-1, 1), (0, 255), (0, 4095), (0, 65535))

Pair = tuple[np.ndarray, np.ndarray]


def digits(image_size: int | None) -> Source:
    from sklearn.datasets import load_digits

    data = load_digits()
    x = (data.images[..., None] * (255 / 16)).astype(np.float32)
    train = Part(Images.of(x, image_size), data.target)
    return Source("digits", train, None, _digest(x), storage=Storage(255 / 16))


def npz(path: Path, image_size: int | None) -> Source:
    arrays = _read(path)
    try:
        first = _has_channels_first(arrays["x_train"].shape, str(arrays.get("data_format", "")))
        x_train, x_test = (_examples(key, arrays.pop(key), first) for key in _KEYS[::2])
        y_train = labels.as_vector("y_train", arrays["y_train"], len(x_train))
        y_test = labels.as_vector("y_test", arrays["y_test"], len(x_test))
        labels.require_one_form(arrays["y_train"], arrays["y_test"])
        source = from_arrays(path.stem, (x_train, y_train), (x_test, y_test), image_size)
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    return replace(source, storage=source.storage._replace(channels_first=first))


def from_arrays(name: str, train: Pair, test: Pair | None, image_size: int | None) -> Source:
    """Make a source of flat rows, or of images with their channels last, in any numeric type."""
    x_train, x_test, storage = _pixels(train[0], (test or train)[0])
    if flat := x_train.ndim == 2:
        if image_size:
            raise DataError("its examples are flat rows, and only images can be resized.")
        # Pixels share one mean and deviation, as a channel does. Other features each get their own.
        axes = (1, 3) if x_train.dtype == np.uint8 else (1, 2)
        x_train, x_test = np.expand_dims(x_train, axes), np.expand_dims(x_test, axes)
    return Source(
        name,
        Part(Images.of(x_train, image_size), train[1]),
        Part(Images.of(x_test, image_size), test[1]) if test else None,
        _digest(x_train, x_test),
        flat=flat,
        storage=storage,
    )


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
        keys = names.keys() & {*_KEYS, "data_format"}
        return {key: _member(archive, names[key], path) for key in sorted(keys)}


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


def _has_channels_first(shape: tuple[int, ...], data_format: str) -> bool:
    """Tell the order of the axes from their lengths, unless the file states it."""
    if len(shape) != 4 or 0 in shape:
        return False
    if data_format in ("channels_first", "channels_last"):
        return data_format == "channels_first"
    a, b, c = shape[1:]
    # The usual numbers of channels, a square picture, and few bands beside long sides.
    for first, last in (
        (a in _CHANNELS and not (a == b != c and a > 1), c in _CHANNELS and not (a != b == c > 1)),
        (a != b == c, a == b),
        (2 * a <= min(b, c), 2 * c <= min(a, b)),
    ):
        if (first or last) and not data_format:
            return first and not last
    raise DataError(
        f"x_train has shape {shape}. Which axis holds the channels? Say so by saving one more "
        "array: data_format='channels_first' or data_format='channels_last'."
    )


def _examples(key: str, x: np.ndarray, channels_first: bool) -> np.ndarray:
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
    return x.transpose(0, 2, 3, 1) if channels_first and x.ndim == 4 else x


def _pixels(train: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, np.ndarray, Storage]:
    """Bring both arrays to 0–255: uint8 where that loses nothing, else float32."""
    if train.shape[1:] != test.shape[1:]:
        raise DataError(
            f"x_train has examples of shape {train.shape[1:]} and x_test of {test.shape[1:]}. "
            "They must match."
        )
    low, high = _range("x_train", train)
    test_low, test_high = _range("x_test", test)
    if _differ_in_scale(train, test, (low, high), (test_low, test_high)):
        raise DataError(
            f"x_train ranges from {low:g} to {high:g} and x_test from {test_low:g} to "
            f"{test_high:g}. Put both on one scale, such as 0–255 or 0–1."
        )
    if min(low, test_low) >= 0 and (largest := max(high, test_high)) <= 255:
        scale = 255 if largest <= 1 else 1
        train_bytes, test_bytes = _as_bytes(train, scale), _as_bytes(test, scale)
        if train_bytes is not None and test_bytes is not None:
            return train_bytes, test_bytes, Storage(scale)
    if train.ndim == 2:
        return train.astype(np.float32, order="C"), test.astype(np.float32, order="C"), Storage()
    stretch = 255 / ((high - low) or 1)
    storage = Storage(stretch, -low * stretch)
    return _stretched(train, low, high), _stretched(test, low, high), storage


def _differ_in_scale(train: np.ndarray, test: np.ndarray, *ranges: tuple[float, float]) -> bool:
    if ranges[0] != ranges[1] and all(each in _PIXEL_RANGES for each in ranges):
        return True
    # Quantiles, since one outlier among features can set a range. Mostly empty images have none.
    samples = (x[:: max(1, x.size // _CHUNK)].astype(np.float64) for x in (train, test))
    spans = [np.ptp(np.quantile(sample, (0.02, 0.98))) for sample in samples]
    small, large = sorted(spans if min(spans) else (high - low for low, high in ranges))
    return 0 < 12 * small < large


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
