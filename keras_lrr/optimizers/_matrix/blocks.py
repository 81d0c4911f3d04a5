"""Products of a (batch, m, n) tensor with block-diagonal factors of its rows or columns.

A factor is shaped (batch · blocks, size, size). Axis 1 names the rows, and axis 2 the columns.
"""

from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from keras_lrr.optimizers._backend import State, Tensor, Variable, backend, xp
from keras_lrr.optimizers._matrix.layout import Partition


def multiply(factor: Tensor, g: Tensor, side: Partition, axis: int) -> Tensor:
    """factor·G for the rows, or G·factor for the columns."""
    if side.is_diagonal:
        shape = (side.length, 1) if axis == 1 else (1, side.length)
        return g * backend.reshape(factor, (g.shape[0], *shape))
    blocks = _to_blocks(g, side, axis)
    product = backend.matmul(*((factor, blocks) if axis == 1 else (blocks, factor)))
    return _from_blocks(product, side, axis)


def gram(g: Tensor, side: Partition, axis: int) -> Tensor:
    """The diagonal blocks of G·Gᵀ for the rows, or of Gᵀ·G for the columns."""
    if side.is_diagonal:
        return backend.reshape(xp.sum(g * g, 3 - axis), (g.shape[0] * side.length, 1, 1))
    return backend.matmul(*_halves_of_gram(g, side, axis))


def add_gram(total: Tensor, g: Tensor, side: Partition, axis: int, scale: Tensor) -> Tensor:
    """total + scale·`gram`. Consumes `total`."""
    if side.is_diagonal:
        return backend.add_scaled(total, gram(g, side, axis), scale)
    return backend.add_matmul(total, *_halves_of_gram(g, side, axis), scale)


def transposed(blocks: Tensor) -> Tensor:
    return xp.swapaxes(blocks, 1, 2)


def identity(like: Tensor) -> Tensor:
    return backend.eye(like.shape[-1], keras.backend.standardize_dtype(like.dtype))


def enlarged(blocks: Tensor, size: int) -> Tensor:
    """The blocks with rows and columns of zeros added, up to `size`."""
    extra = size - blocks.shape[-1]
    return backend.pad(blocks, (0, extra, extra)) if extra else blocks


def concatenate(tensors: list[Tensor]) -> Tensor:
    return xp.concatenate(tensors) if len(tensors) > 1 else tensors[0]


def assign_pooled(state: State, factors: list[Variable], pooled: Tensor) -> None:
    """Assign consecutive blocks to the factors: the reverse of `enlarged` and `concatenate`."""
    pieces = state.pieces(pooled, [factor.shape[0] for factor in factors])
    for factor, piece in zip(factors, pieces, strict=True):
        state[factor] = piece[:, : factor.shape[1], : factor.shape[2]]


def scaled_identities(scale: float) -> Callable[..., Tensor]:
    """An initializer for a factor. It uses NumPy, since JAX would compile for each shape."""

    def initializer(shape: tuple[int, ...], dtype: str) -> Tensor:
        block = scale * np.eye(shape[1], dtype=dtype)
        return ops.convert_to_tensor(np.tile(block, (shape[0], 1, 1)), dtype)

    return initializer


def _halves_of_gram(g: Tensor, side: Partition, axis: int) -> tuple[Tensor, Tensor]:
    blocks = _to_blocks(g, side, axis)
    return (blocks, transposed(blocks)) if axis == 1 else (transposed(blocks), blocks)


def _to_blocks(x: Tensor, side: Partition, axis: int) -> Tensor:
    """Cut (batch, m, n) along `axis` into (batch · blocks, size, n) or (…, m, size)."""
    batch, m, n = x.shape
    if side.overhang:
        # Zeros leave an overhanging block's extra rows apart from its real ones.
        x = backend.pad(x, (0, side.overhang, 0) if axis == 1 else (0, 0, side.overhang))
    if axis == 1:
        return backend.reshape(x, (batch * side.blocks, side.size, n))
    if side.blocks == 1:
        return x
    x = xp.swapaxes(backend.reshape(x, (batch, m, side.blocks, side.size)), 1, 2)
    return backend.reshape(x, (batch * side.blocks, m, side.size))


def _from_blocks(x: Tensor, side: Partition, axis: int) -> Tensor:
    blocks, m, n = x.shape
    batch, padded = blocks // side.blocks, side.blocks * side.size
    if axis == 1:
        x = backend.reshape(x, (batch, padded, n))
        return x[:, : side.length] if side.overhang else x
    if side.blocks == 1:
        return x
    x = xp.swapaxes(backend.reshape(x, (batch, side.blocks, m, n)), 1, 2)
    x = backend.reshape(x, (batch, m, padded))
    return x[:, :, : side.length] if side.overhang else x
