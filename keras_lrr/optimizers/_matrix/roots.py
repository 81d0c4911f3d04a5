"""Inverse fourth or square roots of batches of symmetric matrices, shaped (blocks, size, size)."""

import functools

import keras
import numpy as np
from keras import ops

from keras_lrr.optimizers._backend import Tensor, backend, xp
from keras_lrr.optimizers._matrix.blocks import identity, transposed

_MATRIX = (1, 2)
# An eigenvalue gains a factor of 2.44 a turn, so this spans all of float32's range.
_MAX_TURNS = 100


def by_eigh(matrices: Tensor, floor: Tensor, power: float = -0.25) -> Tensor:
    """The roots, with eigenvalues raised to `floor`, shaped (blocks, 1, 1)."""
    values, vectors = backend.eigh_above(matrices, floor)
    powers = backend.at_least(values[:, None, :], floor) ** power
    if values.shape[-1] == matrices.shape[-1]:
        return backend.matmul(vectors * powers, transposed(vectors))
    # All the other eigenvalues are at the floor.
    rest = floor**power
    roots = backend.matmul(vectors * (powers - rest), transposed(vectors))
    return backend.add_to_diagonals(roots, rest)


def by_newton(matrices: Tensor) -> Tensor:
    """The roots by the coupled Newton iteration (Guo and Higham, 2006): products alone.

    X tends to the root while M = X⁴·A tends to the identity. Rounding can leave A with slightly
    negative eigenvalues, along which M runs away, but only after every eigenvalue well above
    the rounding has converged. A block stops there, with the rest resolved as well as by `eigh`.
    """
    eye, product = identity(matrices), backend.matmul
    tolerance = 8 * float(np.finfo(keras.backend.standardize_dtype(matrices.dtype)).eps)

    def distance(m: Tensor) -> Tensor:
        return xp.sum(xp.square(m - eye), _MATRIX, keepdims=True)

    def turn(x: Tensor, m: Tensor, error: Tensor, active: Tensor) -> tuple[Tensor, ...]:
        factor = 1.25 * eye - 0.25 * m
        square = product(factor, factor)
        new_m = product(product(square, square), m)
        new_error = distance(new_m)
        accept = active & (new_error < error + 1)
        x, m = xp.where(accept, product(x, factor), x), xp.where(accept, new_m, m)
        return x, m, new_error, accept & (error > tolerance)

    norm = xp.sqrt(xp.sum(xp.square(matrices), _MATRIX, keepdims=True))
    start = (eye * norm**-0.25, matrices / norm, distance(matrices / norm), norm > 0)
    return ops.while_loop(lambda *state: xp.any(state[3]), turn, start, _MAX_TURNS)[0]


def refresh(
    previous: Tensor, statistics: Tensor, diagonal: Tensor, floor: Tensor, squared: bool = False
) -> tuple[Tensor, Tensor]:
    """Return new roots, and which blocks failed and so kept their `previous` one. Consumes those.

    `diagonal`, shaped (blocks, 1, size), is added to the statistics' diagonals. `floor`, shaped
    (blocks, 1, 1), is each block's least eigenvalue. Where it is 0, the block keeps its root
    without failing.
    """
    one = functools.partial(_refresh, squared=squared)
    return backend.each_block(one, previous, statistics, diagonal, floor)


def _refresh(
    previous: Tensor, statistics: Tensor, diagonal: Tensor, floor: Tensor, squared: bool
) -> tuple[Tensor, Tensor]:
    power, wanted = -0.5 if squared else -0.25, floor != 0
    # The product is a copy, which leaves the state as it is.
    statistics = backend.add_to_diagonals(1 * statistics, diagonal)
    usable = wanted & xp.all(xp.isfinite(statistics), _MATRIX, keepdims=True)
    if statistics.shape[-1] == 1:
        roots = xp.maximum(statistics, floor) ** power
    else:
        # `eigh` raises or hangs on NaN, and overflows on large entries.
        matrices = xp.where(usable, statistics, identity(statistics))
        largest = xp.amax(xp.abs(matrices), _MATRIX, keepdims=True)
        matrices = matrices / largest
        if backend.prefers_newton():
            roots = by_newton(matrices)
            roots = backend.matmul(roots, roots) if squared else roots
        else:
            roots = by_eigh(matrices, backend.at_least(floor / largest, 1e-37), power)
        roots = roots * largest**power
    usable = usable & xp.all(xp.isfinite(roots), _MATRIX, keepdims=True)
    return xp.where(usable, roots, previous), wanted & xp.logical_not(usable)
