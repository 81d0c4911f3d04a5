"""Labels in any common form to class numbers from 0, and fixed splits that keep every class."""

import numpy as np

from keras_lrr.data.errors import DataError, some

_ACCEPTED = "Labels are whole numbers, names or one-hot rows, one per example."


def as_vector(key: str, y: np.ndarray, count: int) -> np.ndarray:
    """Return one integer or string per example."""
    if y.shape in ((count, 1), (1, count)):
        y = y.reshape(count)
    if y.ndim not in (1, 2) or len(y) != count:
        raise DataError(f"{key} has shape {y.shape} for {count} examples. {_ACCEPTED}")
    if y.dtype.kind in "US" and y.ndim == 1:
        return np.char.decode(y, "utf-8", "backslashreplace") if y.dtype.kind == "S" else y
    if y.dtype.kind not in "buif":
        raise DataError(f"{key} has dtype {y.dtype} and shape {y.shape}. {_ACCEPTED}")
    if y.ndim == 2:
        wrong = ((y == 1).sum(axis=1) != 1) | ((y != 0).sum(axis=1) != 1)
        if wrong.any():
            raise DataError(f"{key}[{wrong.argmax()}] is not a one-hot row. {_ACCEPTED}")
        return y.argmax(axis=1)
    wrong = ~np.isfinite(y) | (y != np.round(y))
    if wrong.any():
        raise DataError(f"{key}[{wrong.argmax()}] is {y[wrong.argmax()]}. {_ACCEPTED}")
    return y.astype(np.int64)


def require_one_form(train: np.ndarray, test: np.ndarray) -> None:
    """Refuse labels whose classes cannot be matched between the two splits."""
    if (train.dtype.kind in "US") != (test.dtype.kind in "US"):
        raise DataError("one of y_train and y_test has names, the other numbers. Use one form.")
    widths = [y.shape[1] for y in (train, test) if y.ndim == 2 and min(y.shape) > 1]
    if len(widths) == 2 and widths[0] != widths[1]:
        raise DataError(
            f"y_train has {widths[0]} one-hot columns and y_test {widths[1]}, so a class is "
            "missing from one of them. Encode both with the same columns."
        )


def numbered(
    train: np.ndarray, test: np.ndarray, declared: tuple[str, ...] | None
) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    """Return both splits' labels as int32 from 0, and the name of each class."""
    seen = np.unique(train)
    if missing := np.setdiff1d(test, seen).tolist():
        names = [declared[label] if declared else label for label in missing]
        raise DataError(
            f"The test set has classes that are missing from training: {some(names)}. "
            "Every class needs a training example."
        )
    if len(seen) < 2:
        raise DataError(f"Every training example has class {seen[0]}. Two or more are needed.")
    if not declared:
        train, test = np.searchsorted(seen, train), np.searchsorted(seen, test)
    return train.astype(np.int32), test.astype(np.int32), declared or tuple(map(str, seen))


def hold_out(labels: np.ndarray, count: int, what: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions kept and `count` others, drawn evenly from the classes.

    The draw is the same on every call, and each class keeps at least one example.
    """
    sizes = np.bincount(labels)
    spare = len(labels) - np.count_nonzero(sizes)
    if count > spare:
        raise DataError(
            f"Cannot hold out {count} of {len(labels)} training examples for {what}: at most "
            f"{spare} can go if every class is to keep one."
        )
    # RandomState's stream is frozen, so that no NumPy release moves the split.
    shuffled = np.random.RandomState(0).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    size = sizes[labels[by_class]]
    rank = np.arange(len(labels)) - (np.cumsum(sizes) - sizes)[labels[by_class]]
    share = np.where(rank == size - 1, np.inf, (rank + 0.5) / size)
    order = by_class[np.argsort(share, kind="stable")]
    return np.sort(order[count:]), np.sort(order[:count])
