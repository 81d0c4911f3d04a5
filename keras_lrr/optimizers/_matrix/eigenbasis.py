"""Following the eigenvectors of slowly changing symmetric matrices with products alone.

`eigh` is slow under XLA on TensorFlow's CPU, is missing on Apple GPUs and raises on bad input.
All arguments are shaped (blocks, size, size), and a matrix's diagonal has a mean near 1.
"""

from keras_lrr.optimizers._backend import Tensor, backend, xp
from keras_lrr.optimizers._matrix.blocks import identity, transposed


def rotate(basis: Tensor, matrices: Tensor) -> Tensor:
    """Turn an orthogonal basis one damped Newton step towards the eigenvectors."""
    image = backend.matmul(matrices, basis)
    rotated = backend.matmul(transposed(basis), image)
    values = backend.at_least(xp.sum(basis * image, 1, keepdims=True), 1e-6)
    # The angle for each pair of directions. The second term keeps it small for close eigenvalues.
    gaps = values - transposed(values)
    angles = (0.5 * (rotated + transposed(rotated))) * (
        gaps / (gaps * gaps + 0.1 * values * transposed(values))
    )
    # First each direction's share of the rotation is bounded, and then the whole rotation.
    lengths = backend.sqrt(backend.squared_norms(angles, (2,)))
    shares = backend.rsqrt(backend.at_least(lengths / 0.7, 1.0))
    angles = angles * shares * transposed(shares)
    square = backend.matmul(angles, angles)
    largest = xp.amax(xp.sum(xp.abs(square), 2, keepdims=True), 1, keepdims=True)
    share = backend.rsqrt(backend.at_least(largest / 1.1**2, 1.0))
    basis = backend.matmul(basis, identity(basis) + share * (angles + 0.5 * share * square))
    # One Newton-Schulz step restores orthogonality.
    return 1.5 * basis - 0.5 * backend.matmul(basis, backend.matmul(transposed(basis), basis))


def inverse_square_root(basis: Tensor, matrices: Tensor, damping: Tensor) -> Tensor:
    """(matrices + damping·I)^(−1/2), taking `basis` for their eigenvectors."""
    image = backend.matmul(matrices, basis)
    values = backend.at_least(xp.sum(basis * image, 1, keepdims=True), 0.0)
    return backend.matmul(basis * backend.rsqrt(values + damping), transposed(basis))
