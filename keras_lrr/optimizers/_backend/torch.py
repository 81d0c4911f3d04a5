"""Torch: the step runs eagerly and in place."""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import torch

from keras_lrr.optimizers._backend import base, hooks, interrupts, lapack, torch_shards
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


class State(base.State):
    def __init__(self, value_of: Callable[[Variable], Tensor]) -> None:
        self._value_of = value_of
        self._counts: np.ndarray | None = None

    def counts(self, counter: Variable, iterations: Tensor) -> np.ndarray:
        if self._counts is None:
            self._counts = self._value_of(counter).cpu().numpy().astype("int64")
        return self._counts

    def advance(self, counter: Variable, iterations: Tensor, steps: int | np.ndarray) -> None:
        value, self._counts = self._value_of(counter), None
        value += steps if isinstance(steps, int) else torch.as_tensor(steps, device=value.device)

    def sharing_a_rule(
        self, counter: Variable, positions: list[int], joined: bool
    ) -> list[list[int]]:
        # Torch's kernels take their coefficients as plain numbers.
        counts, groups = self.counts(counter, None).tolist(), dict[int, list[int]]()
        for i in positions:
            groups.setdefault(counts[i], []).append(i)
        return list(groups.values())

    def __getitem__(self, variable: Variable) -> Tensor:
        value = self._value_of(variable)
        return _widen(value) if value.ndim or value.is_floating_point() else value.item()

    def __setitem__(self, variable: Variable, value: Tensor) -> None:
        target = self._value_of(variable)
        if isinstance(value, int):
            target.fill_(value)
        elif value is not target and value.data_ptr() != target.data_ptr():
            target.copy_(value)

    def count(self, counter: Variable, flags: Tensor) -> None:
        self._value_of(counter).add_(flags.sum())

    def update(self, rule: Callable[..., Any], variables: list[Variable], tensor: Tensor) -> None:
        tensors = [tensor, *(self._value_of(variable) for variable in variables)]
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
            targets = [self._value_of(variable) for variable in variables]
            if targets[0].dtype in _HALF:
                self.update(rule, variables, tensor)
                continue
            if (size := size + tensor.numel()) > _BUNDLE:
                bundles.append([])
                size = tensor.numel()
            bundles[-1].append([tensor, *targets])
        for rows in filter(None, bundles):
            gradients, *columns = (Bundle(list(column)) for column in zip(*rows, strict=True))
            for column, value in zip(columns, rule(gradients, *columns), strict=True):
                if value is not column:
                    column.copy_(value)

    def rows(self, tensors: Sequence[Tensor], indices: Sequence[int]) -> list[list[Tensor]]:
        columns = [
            x.unbind() if torch.is_tensor(x) else x.tolist() if base.is_vector(x) else float(x)
            for x in tensors
        ]
        return [[x if isinstance(x, float) else x[i] for x in columns] for i in indices]

    def spread(
        self, vectors: Sequence[Tensor], owners: list[int], sizes: list[int]
    ) -> list[Tensor]:
        # The owners share a rule, and so have equal entries.
        return self.rows(vectors, owners[:1])[0]

    def scatter(self, variables: list[Variable], flat: Tensor) -> None:
        # Torch 2.6 cannot copy to an empty tensor of another shape.
        if targets := [x for x in map(self._value_of, variables) if x.numel()]:
            hooks.private("foreach_copy_")(targets, hooks.private("unflatten")(flat, targets))


class Backend(base.Backend):
    xp = torch
    scalars = np
    reshape = staticmethod(torch.reshape)
    sqrt = staticmethod(operator.methodcaller("sqrt"))
    rsqrt = staticmethod(operator.methodcaller("rsqrt"))
    at_least = staticmethod(torch.clamp_min)
    matmul = staticmethod(torch.matmul)

    @functools.cached_property
    def _device(self) -> torch.device:
        """Where the present step runs. `run` sets it."""
        return keras.ops.zeros(()).device

    def entry_point(self, function: Function) -> Function:
        # Ctrl-C would otherwise leave the weights partly updated, or without their constraints.
        whole = interrupts.delayed()(function)
        return torch.compiler.disable(torch.no_grad()(whole))

    def run(
        self,
        step: StepFunction,
        variables: list[Variable],
        arguments: tuple[list[Any], Tensor, Tensor],
        compiled: dict[Hashable, Any],
        key: Hashable,
    ) -> None:
        gradients, rate, decay = arguments
        self._device = gradients[0].device if gradients else self._device
        if torch_shards.in_use():
            gradients = list(map(torch_shards.whole, gradients))
            with torch_shards.gathered(variables) as values:
                step(State(values), gradients, float(rate), float(decay))
        else:
            step(State(hooks.value_reader(variables[0])), gradients, float(rate), float(decay))

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for device in ("cpu", "cuda", "mps", "xpu"):
                if torch.is_autocast_enabled(device):
                    undo.enter_context(torch.autocast(device, enabled=False))
            settings = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
            if lowered := [s for s in settings if s.fp32_precision not in ("none", "ieee")]:
                for setting in settings:
                    undo.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
            # The older switch cannot be read once only the newer ones have been used.
            with contextlib.suppress(RuntimeError):
                if (precision := torch.get_float32_matmul_precision()) != "highest":
                    undo.callback(torch.set_float32_matmul_precision, precision)
                    torch.set_float32_matmul_precision("highest")
            for setting in lowered:
                setting.fp32_precision = "ieee"
            yield

    def as_gradient(self, gradient: Any, dtype: str) -> Any:
        if not (isinstance(gradient, torch.Tensor) and gradient.dtype is getattr(torch, dtype)):
            gradient = keras.ops.convert_to_tensor(base.real(gradient), dtype)
        return gradient.to_dense() if gradient.is_sparse else gradient

    def unshared(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [torch.as_tensor(getattr(x, "value", x)).detach().clone() for x in tensors]

    def scalar(self, value: Tensor, dtype: str) -> Tensor:
        return float(value)

    def cast(self, values: Tensor, dtype: str) -> Tensor:
        if torch.is_tensor(values):
            return values.to(getattr(torch, dtype))
        return self.constant(values, dtype)

    def constant(self, values: np.ndarray, dtype: str) -> Tensor:
        # Several times as quick as Keras's conversion.
        return torch.from_numpy(np.array(values, dtype)).to(self._device)

    def eye(self, size: int, dtype: str) -> Tensor:
        return torch.eye(size, dtype=getattr(torch, dtype), device=self._device)

    def zeros(self, shape: Sequence[int], dtype: str) -> Tensor:
        return torch.zeros(tuple(shape), dtype=getattr(torch, dtype), device=self._device)

    def like(self, value: Tensor, other: Tensor) -> float:
        return float(value)

    def counts_as_floats(self, counts: np.ndarray, dtype: str) -> Tensor:
        # Nearly always the counts are equal, and one number is far quicker than an array.
        return float(counts[0]) if len(set(counts.tolist())) == 1 else counts.astype("float64")

    def needed_at_first(self, value: float, t: Tensor) -> float:
        return value * (t == 1)

    def raise_to(self, x: Tensor, least: Tensor) -> Tensor:
        return x.clamp_min_(least) if least else x

    def take(self, x: Tensor, indices: np.ndarray) -> Tensor:
        return x[indices]

    def eigh(self, x: Tensor) -> tuple[Tensor, Tensor]:
        try:
            # CUDA's float32 routine is several times less accurate than LAPACK's.
            values, vectors = torch.linalg.eigh(x.double() if x.is_cuda else x)
            return values.to(x.dtype), vectors.to(x.dtype)
        # One matrix fails the whole batch, and Apple's GPUs have no `eigh` at all.
        except torch.linalg.LinAlgError:
            if len(x) == 1:
                return x[:, 0] * np.nan, x * np.nan
            each = zip(*map(self.eigh, x.split(1)), strict=True)
            values, vectors = map(torch.cat, each)
            return values, vectors
        except NotImplementedError:
            on_host = lapack.eigh(x.cpu().numpy())
            return x.new_tensor(on_host[0]), x.new_tensor(on_host[1])

    def on_cpu(self) -> bool:
        return self._device.type == "cpu"

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.stack(tensors) if len(tensors) > 1 else tensors[0][None]

    def unstack(self, x: Tensor, axis: int = 0) -> Sequence[Tensor]:
        return x.unbind(axis)

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        flat = hooks.private("flatten")(tensors)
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
            hooks.private("fused_adagrad")([w], [g], [h], _FIRST_STEP, lr=-size, **_NO_EXTRAS)
        return plain

    def norm(self, x: Tensor, axis: tuple[int, ...] | None = None) -> Tensor:
        if x.is_cpu:
            # Where looking at the result is free, rescale only after an overflow.
            norm = torch.linalg.vector_norm(x, dim=axis)
            if norm.max().item() < np.inf:
                return norm
        return torch.linalg.vector_norm(x * 2.0**-24, dim=axis) * 2.0**24


backend = Backend()
