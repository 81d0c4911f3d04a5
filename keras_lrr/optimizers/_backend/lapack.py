"""Products and decompositions of NumPy arrays that are shaped (blocks, rows, columns).

SciPy is imported at first use. Its `eigh` works in float32, where NumPy's would take twice as
long in float64. Each of the two has its own BLAS, whose threads keep their cores busy for some
time after a call, and so slow whatever comes next.
"""

import contextlib
import functools
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import threadpoolctl

# A thread takes this many rows of a product at a time.
_PANEL = 192
# Fewer multiplications than these are not worth starting threads for.
_LITTLE_WORK = 2**25
# LAPACK uses every core by itself, so calls from several threads only slow each other.
_LOCK = threading.Lock()
# A matrix has a low rank if its side is at least this many times the rank.
_LOW_RANK = 3
# What is left of a diagonal entry counts as rounding if it is below this many machine epsilons.
_ROUNDING = 32
# Rounding would swamp the eigenvalues near a floor that is below this share of the largest entry.
_LEAST_FLOOR = 1e-8


@functools.cache
def _blas() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def matmul(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Multiply with the BLAS that `eigh` uses."""
    from scipy import linalg

    gemm = linalg.get_blas_funcs("gemm", (x,))
    # BLAS orders by columns, so it works on the transposes.
    with _LOCK:
        return np.stack([gemm(1.0, right.T, left.T).T for left, right in zip(x, y, strict=True)])


def add_matmul(total: np.ndarray, x: np.ndarray, y: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Add scale·x·y to `total` in place, on threads that leave the cores free afterwards."""

    @np.errstate(all="ignore")
    def add(block: slice, rows: slice) -> None:
        total[block, rows] += (scale[block] * x[block, rows]) @ y[block]

    with _LOCK:
        threads = min((library["num_threads"] for library in _blas().info()), default=1)
        with _blas().limit(limits=1):
            if total.size * x.shape[2] < _LITTLE_WORK:
                add(slice(None), slice(None))
                return total
            count, size, _ = total.shape
            each = max(1, _PANEL**2 // size**2)
            blocks = (slice(i, i + each) for i in range(0, count, each))
            panels = (slice(i, i + _PANEL) for i in range(0, size, _PANEL))
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(add, *zip(*itertools.product(blocks, panels), strict=True)))
    return total


def eigh(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return eigenvalues and eigenvectors. A matrix that does not converge gives NaN."""
    from scipy import linalg

    values, vectors = np.full_like(matrices[:, 0], np.nan), np.full_like(matrices, np.nan)
    for i, matrix in enumerate(matrices):
        with _LOCK, contextlib.suppress(np.linalg.LinAlgError):
            values[i], vectors[i] = linalg.eigh(matrix, driver="evd", check_finite=False)
    return values, vectors


def eigh_above(matrices: np.ndarray, floor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`eigh`, which for a single matrix of the form floor·I + C·Cᵀ decomposes only the narrow C.

    The statistics have that form early in a run, when they are the sum of few gradients.
    """
    matrix, least = matrices[0], floor.flat[0]
    if len(matrices) == 1 and least >= _LEAST_FLOOR * matrix.diagonal().max():
        # A sample of the rows shows a high rank for a small part of the cost.
        sample = matrix[::_LOW_RANK, ::_LOW_RANK]
        if _narrow_factor(sample, least).shape[1] < len(sample):
            factor = _narrow_factor(matrix, least)
            if factor.shape[1] <= len(sample):
                values, vectors = _eigh_of_gram(factor)
                if np.isfinite(values).all():
                    return values + least, vectors
    return eigh(matrices)


def _eigh_of_gram(factor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues and eigenvectors of C·Cᵀ, from those of the far smaller Cᵀ·C."""
    # In float64 this is as accurate as a float32 singular value decomposition, and quicker.
    c, limits = factor.astype("float64")[None], np.finfo("float64")
    values, turn = eigh(matmul(c.swapaxes(1, 2), c))
    values = np.maximum(values, limits.eps * values[0, -1] + limits.tiny)
    vectors = matmul(c, turn / np.sqrt(values))
    return values.astype(factor.dtype), vectors.astype(factor.dtype)


def _narrow_factor(matrix: np.ndarray, floor: float) -> np.ndarray:
    """Return the C of floor·I + C·Cᵀ with the fewest columns, by pivoted Cholesky."""
    from scipy import linalg

    # With a diagonal of ones, every row is held to the size of its own rounding.
    scales = np.sqrt(np.maximum(matrix.diagonal(), floor))
    scaled = matrix / scales
    scaled /= scales[:, None]
    np.fill_diagonal(scaled, scaled.diagonal() - floor / scales**2)
    cholesky = linalg.get_lapack_funcs("pstrf", (matrix,))
    tolerance = _ROUNDING * np.finfo(matrix.dtype).eps
    with _LOCK:
        triangle, pivots, rank, _ = cholesky(scaled.T, tolerance, lower=True, overwrite_a=True)
    # BLAS refuses a matrix with no columns.
    return np.tril(triangle[:, : max(rank, 1)])[np.argsort(pivots)] * scales[:, None]
