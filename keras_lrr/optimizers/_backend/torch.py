"""Torch: the step runs eagerly and in place."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import numpy as np
import torch

from keras_lrr.optimizers._backend import base
from keras_lrr.optimizers._backend.base import Function, StepFunction, Tensor, Variable
from keras_lrr.optimizers._backend.torch_bundle import Bundle

# A rule is several kernels. On pieces of this many elements, all but the first find their
# input in the CPU's cache, so the rule is still one pass over memory.
_PIECE = 2**19
# On a GPU, launches cost more. This many elements share them, and a rule's temporaries.
_BUNDLE = 2**25
_FIRST_STEP = [torch.ones((), device="cpu")]
_NO_EXTRAS = {"lr_decay": 0.0, "weight_decay": 0.0, "eps": 0.0, "maximize": False}
_HALF = (torch.float16, torch.bfloat16)


def _widen(x: Tensor) -> Tensor:
    return x.float() if x.dtype in _HALF else x


def _is_accelerated(x: Tensor) -> bool:
    return bool(x.is_cuda)


class Memory(base.Memory):
    def __getitem__(self, variable: Variable) -> Tensor:
        value = variable.value
        return _widen(value) if value.ndim or value.is_floating_point() else value.item()

    def __setitem__(self, variable: Variable, value: Tensor) -> None:
        target = variable.value
        if isinstance(value, int):
            target.fill_(value)
        elif value is not target:
            target.copy_(value)

    def count(self, counter: Variable, flags: Tensor) -> None:
        counter.value.add_(flags.sum())

    def when(self, condition: Tensor, action: Callable[[], None], writes: list[Variable]) -> None:
        if condition:
            action()

    def update(self, rule: Callable[..., Any], variables: list[Variable], tensor: Tensor) -> None:
        tensors = [tensor, *(variable.value for variable in variables)]
        pieces: Any = [tensors]
        if tensor.is_cpu and tensor.numel() > _PIECE and all(x.is_contiguous() for x in tensors):
            pieces = zip(*(x.view(-1).split(_PIECE) for x in tensors), strict=True)
        for piece, *targets in pieces:
            for target, value in zip(targets, rule(piece, *map(_widen, targets)), strict=True):
                if value is not target:
                    target.copy_(value)

    def update_all(
        self, rule: Callable[..., Any], jobs: list[tuple[list[Variable], Tensor]]
    ) -> None:
        if not _is_accelerated(jobs[0][1]):
            return super().update_all(rule, jobs)
        bundles: list[list[list[Tensor]]] = [[]]
        size = 0
        for variables, tensor in jobs:
            targets = [variable.value for variable in variables]
            if targets[0].dtype in _HALF:
                self.update(rule, variables, tensor)
                continue
            if (size := size + tensor.numel()) > _BUNDLE:
                bundles.append([])
                size = tensor.numel()
            bundles[-1].append([tensor, *targets])
        for rows in filter(None, bundles):
            # Every rule works in place on its weight and state.
            rule(*(Bundle(list(column)) for column in zip(*rows, strict=True)))

    def scatter(self, variables: list[Variable], flat: Tensor) -> None:
        targets = [variable.value for variable in variables]
        torch._foreach_copy_(targets, torch._utils._unflatten_dense_tensors(flat, targets))


class Backend(base.Backend):
    xp = torch
    scalars = np
    reshape = staticmethod(torch.reshape)
    sqrt = staticmethod(operator.methodcaller("sqrt"))
    rsqrt = staticmethod(operator.methodcaller("rsqrt"))
    at_least = staticmethod(torch.clamp_min)
    matmul = staticmethod(torch.matmul)
    eigh = staticmethod(torch.linalg.eigh)

    def entry_point(self, function: Function) -> Function:
        return torch.compiler.disable(torch.no_grad()(function))

    def run(
        self,
        step: StepFunction,
        variables: list[Variable],
        arguments: tuple[list[Any], Tensor, Tensor],
        compiled: dict[Hashable, Any],
        key: Hashable,
    ) -> None:
        gradients, rate, decay = arguments
        step(Memory(), gradients, float(rate), decay)

    def as_gradient(self, gradient: Any, dtype: str) -> Any:
        if not (isinstance(gradient, torch.Tensor) and gradient.dtype is getattr(torch, dtype)):
            gradient = keras.ops.convert_to_tensor(gradient, dtype)
        return gradient.to_dense() if gradient.is_sparse else gradient

    def unshared(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [torch.as_tensor(getattr(x, "value", x)).detach().clone() for x in tensors]

    def scalar(self, value: Tensor, dtype: str) -> Tensor:
        return float(value)

    def on_cpu(self) -> bool:
        return keras.ops.zeros(()).is_cpu

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.stack(tensors) if len(tensors) > 1 else tensors[0][None]

    def unstack(self, x: Tensor, axis: int = 0) -> Sequence[Tensor]:
        return x.unbind(axis)

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        flat = torch._utils._flatten_dense_tensors(tensors)
        return flat if len(tensors) > 1 else flat.clone()

    def pad(self, x: Tensor, extra: Sequence[int]) -> Tensor:
        return torch.nn.functional.pad(x, [n for count in reversed(extra) for n in (0, count)])

    def finite_part(self, x: Tensor) -> Tensor:
        return x.nan_to_num_(0.0, 0.0, 0.0)

    def squared_norms(self, x: Tensor, axis: tuple[int, ...]) -> Tensor:
        return torch.linalg.vector_norm(x, dim=axis, keepdim=True).square_()

    def group_sums(self, x: Tensor, groups: np.ndarray) -> Tensor:
        index = torch.as_tensor(groups, device=x.device)
        return torch.zeros_like(x).index_add_(0, index, x)[index]

    def add_scaled(self, total: Tensor, x: Tensor, scale: Tensor) -> Tensor:
        if isinstance(scale, torch.Tensor):
            return total.addcmul_(x, scale)
        return total.add_(x, alpha=scale)

    def add_product(self, total: Tensor, x: Tensor, y: Tensor, scale: Tensor = None) -> Tensor:
        return total.addcmul_(x, y, value=1 if scale is None else scale)

    def add_quotient(self, total: Tensor, x: Tensor, y: Tensor, scale: Tensor) -> Tensor:
        return total.addcdiv_(x, y, value=scale)

    def blend(self, average: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return average.lerp_(x, weight)

    def ran_adagrad_kernel(self, g: Tensor, w: Tensor, h: Tensor, size: Tensor) -> bool:
        # The kernel walks raw memory.
        plain = type(g) is torch.Tensor and g.is_cpu
        if plain := plain and g.is_contiguous() and w.is_contiguous() and h.is_contiguous():
            torch._fused_adagrad_([w], [g], [h], _FIRST_STEP, lr=-size, **_NO_EXTRAS)
        return plain

    def norm(self, x: Tensor, axis: tuple[int, ...] | None = None) -> Tensor:
        if x.is_cpu:
            # Where looking at the result is free, rescale only after an overflow.
            norm = torch.linalg.vector_norm(x, dim=axis)
            if norm.max().item() < np.inf:
                return norm
        return torch.linalg.vector_norm(x * 2.0**-24, dim=axis) * 2.0**24


backend = Backend()
