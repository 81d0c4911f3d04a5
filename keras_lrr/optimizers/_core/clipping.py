"""Keras's three kinds of clipping, for gradients that are already summed over replicas."""

from collections.abc import Callable
from typing import Any

from keras import ops

from keras_lrr.optimizers._backend import Rows, Tensor, backend, xp


def on_values(function: Callable[[Tensor], Tensor], gradient: Any) -> Any:
    """Apply a function that maps 0 to 0 to a dense or sparse gradient."""
    if isinstance(gradient, Rows):
        return gradient._replace(values=function(gradient.values))
    return function(gradient)


def _norm(gradient: Any) -> Tensor:
    return backend.norm(gradient.values if isinstance(gradient, Rows) else gradient)


def _shrink(gradient: Any, norm: Tensor, limit: float) -> Any:
    return on_values(
        lambda x: x * ops.cast(limit / backend.at_least(norm, limit), x.dtype), gradient
    )


def clip(
    gradients: list[Any],
    clipnorm: float | None,
    global_clipnorm: float | None,
    clipvalue: float | None,
) -> list[Any]:
    if clipnorm or global_clipnorm or clipvalue:
        gradients = [backend.sum_repeats(g) for g in gradients]
    if clipnorm:
        return [_shrink(g, _norm(g), clipnorm) for g in gradients]
    if global_clipnorm and gradients:
        norms = [_norm(g) for g in gradients]
        widest = max((norm.dtype for norm in norms), key=lambda dtype: "64" in str(dtype))
        total = backend.norm(backend.stack([ops.cast(norm, widest) for norm in norms]))
        return [_shrink(g, total, global_clipnorm) for g in gradients]
    if clipvalue:
        return [on_values(lambda x: xp.clip(x, -clipvalue, clipvalue), g) for g in gradients]
    return gradients
