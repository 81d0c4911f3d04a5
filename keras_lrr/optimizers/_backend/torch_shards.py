"""Torch's `ModelParallel`, under which a variable is a DTensor, spread over processes."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from keras_lrr.optimizers._backend.base import Tensor, Variable


def in_use() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def whole(x: Tensor) -> Tensor:
    """Return a plain tensor with all of x's elements."""
    return x.full_tensor() if hasattr(x, "full_tensor") else x


@contextlib.contextmanager
def gathered(variables: list[Variable]) -> Iterator[Callable[[Variable], Tensor]]:
    """Yield a function from a variable to its whole value, and write the shards back afterwards.

    Packing, blocks and clipping all cut across shards, so a step works on whole tensors.
    """
    from torch.distributed.tensor import DTensor, Replicate

    shards = {id(v): v.value for v in variables if isinstance(v.value, DTensor)}
    values = {key: whole(shard) for key, shard in shards.items()}
    yield lambda variable: values.get(id(variable), variable.value)
    for key, shard in shards.items():
        mesh = shard.device_mesh
        replicated = DTensor.from_local(values[key], mesh, [Replicate()] * mesh.ndim)
        shard.copy_(replicated.redistribute(mesh, shard.placements))
