"""JAX: the step becomes a pure function of all variables, under `jit`."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import keras
import numpy as np
from jax import numpy as jnp
from jax.experimental.buffer_callback import buffer_callback

from keras_lrr.optimizers._backend import base, hooks, host, interrupts
from keras_lrr.optimizers._backend.base import Blocks, StepFunction, Tensor, Variable


def _widen(x: Tensor) -> Tensor:
    return x.astype("float32") if x.dtype in (jnp.float16, jnp.bfloat16) else x


class State(base.State):
    def __init__(self, variables: list[Variable], values: list[Tensor]) -> None:
        self.values = dict(zip(map(id, variables), values, strict=True))

    def __getitem__(self, variable: Variable) -> Tensor:
        return _widen(self.values[id(variable)])

    def __setitem__(self, variable: Variable, value: Tensor) -> None:
        self.values[id(variable)] = value.astype(self.values[id(variable)].dtype)

    def when(self, condition: Tensor, action: Callable[[], None], writes: list[Variable]) -> None:
        outside, keys = self.values, [id(variable) for variable in writes]

        def once(carry: tuple[Tensor, list[Tensor]]) -> tuple[Tensor, list[Tensor]]:
            self.values = outside | dict(zip(keys, carry[1], strict=True))
            action()
            return jnp.array(False), [self.values[key] for key in keys]

        # A loop of no or one turn works in place; `cond` copies through the untaken branch.
        start = (condition, [outside[key] for key in keys])
        _, values = jax.lax.while_loop(lambda carry: carry[0], once, start)
        self.values = outside | dict(zip(keys, values, strict=True))

    def sequentially(
        self, action: Callable[[], None], writes: list[Variable], count: Tensor
    ) -> None:
        # On a CPU, XLA keeps the temporaries of all independent work alive at once, in memory
        # that it maps afresh on every call. A loop that it cannot see through contains them.
        if backend.on_cpu() and sum(math.prod(v.shape) for v in writes) >= 2**16:
            self.when(count != base.NEVER, action, writes)
        else:
            action()

    def on_host(
        self,
        action: Callable[..., None],
        inputs: Sequence[Any],
        reads: list[Variable],
        writes: list[Variable],
    ) -> None:
        keys = [id(variable) for variable in (*writes, *reads)]

        def call(context: Any, results: list[Any], *values: Any, inputs: Any) -> None:
            arrays = dict(zip(keys, (*results, *values[len(results) :]), strict=True))
            host.run(action, lambda v: np.asarray(arrays[id(v)]), jax.tree.map(np.asarray, inputs))

        values = [self.values[key] for key in keys]
        results = buffer_callback(
            call,
            [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in values[: len(writes)]],
            vmap_method="sequential",
            input_output_aliases={i: i for i in range(len(writes))},
        )(*values, inputs=inputs)
        self.values.update(zip(keys, results, strict=False))

    def shared(self, function: Callable[..., Any], *batches: Tensor) -> Sequence[Tensor]:
        distribution, count = keras.distribution.distribution(), batches[0].shape[0]
        if distribution is None or (mesh := distribution.device_mesh.backend_mesh).size == 1:
            return function(*batches)
        # Copies of the last block fill the last share.
        extra = [(0, -count % mesh.size)]
        padded = [jnp.pad(x, extra + [(0, 0)] * (x.ndim - 1), "edge") for x in batches]
        by_block = jax.sharding.PartitionSpec(mesh.axis_names)
        results = jax.shard_map(
            function, mesh=mesh, in_specs=by_block, out_specs=by_block, check_vma=False
        )(*padded)
        whole = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
        return [jax.lax.with_sharding_constraint(x, whole)[:count] for x in results]

    def _hidden_rows(self, indices: Sequence[int]) -> Sequence[Tensor]:
        return self._hidden(indices) if len(indices) > 1 else indices

    def _hidden_starts(self, starts: Sequence[int]) -> Sequence[Tensor]:
        # A piece's kernel only copies, so a few of them are quick to compile.
        return self._hidden(starts) if len(starts) >= 8 else starts

    def _hidden(self, offsets: Sequence[int]) -> Sequence[Tensor]:
        if not backend.on_cpu():
            return offsets
        batches = next(iter(self.values.values()))
        never, numbers = batches == base.NEVER, np.array(offsets, "uint32")
        return list(jax.lax.cond(never, lambda: list(numbers + 1), lambda: list(numbers)))

    def _slice(self, x: Tensor, start: Tensor, size: int) -> Tensor:
        if isinstance(start, int):
            return jax.lax.slice_in_dim(x, start, start + size)
        return jax.lax.dynamic_slice_in_dim(x, start, size)

    def _take(self, x: Tensor, indices: np.ndarray) -> Tensor:
        return backend.take(x, indices)

    _reshape = staticmethod(jax.lax.reshape)


class Backend(base.Backend):
    xp = scalars = jnp
    reshape = staticmethod(jnp.reshape)
    stack = staticmethod(jnp.stack)
    unstack = staticmethod(jnp.unstack)
    sqrt = staticmethod(jax.lax.sqrt)
    rsqrt = staticmethod(jax.lax.rsqrt)
    at_least = staticmethod(jnp.maximum)
    matmul = staticmethod(functools.partial(jnp.matmul, precision="highest"))
    eigh = staticmethod(functools.partial(jnp.linalg.eigh, symmetrize_input=False))

    def run(
        self,
        step: StepFunction,
        variables: list[Variable],
        arguments: tuple[list[Any], Tensor, Tensor],
        compiled: dict[Hashable, Any],
        key: Hashable,
    ) -> None:
        def pure(values: list[Tensor], gradients: list[Any], *scalars: Tensor) -> list[Tensor]:
            state = State(variables, values)
            step(state, gradients, *scalars)
            return list(state.values.values())

        if key not in compiled:
            compiled[key] = jax.jit(pure, inline=True)
        values = compiled[key]([variable.value for variable in variables], *arguments)
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    def layout_for(self, shape: Sequence[int], weights: Sequence[Variable]) -> Any:
        for layout in filter(None, map(hooks.layout_of, weights)):
            # Older versions of Keras hold JAX's sharding, and newer ones their own layout.
            sharding = getattr(layout, "backend_layout", layout)
            if names := tuple(filter(None, keras.tree.flatten(tuple(sharding.spec)))):
                parts = math.prod(sharding.mesh.shape[name] for name in names)
                for axis in (axis for axis, length in enumerate(shape) if length % parts == 0):
                    spec = jax.sharding.PartitionSpec(*[None] * axis, names)
                    return jax.sharding.NamedSharding(sharding.mesh, spec)
        return None

    def is_tracing(self, gradients: list[Any]) -> bool:
        return any(isinstance(gradient, jax.core.Tracer) for gradient in gradients)

    def as_gradient(self, gradient: Any, dtype: str) -> Any:
        if isinstance(gradient, jax.Array) and gradient.dtype == dtype:
            return gradient
        dense = gradient.todense() if hasattr(gradient, "todense") else gradient
        return self.scalar(base.real(dense), dtype)

    def constant(self, values: np.ndarray, dtype: str) -> Tensor:
        return jnp.asarray(values, jax.dtypes.canonicalize_dtype(dtype))

    def eye(self, size: int, dtype: str) -> Tensor:
        return jnp.eye(size, dtype=jax.dtypes.canonicalize_dtype(dtype))

    def zeros(self, shape: Sequence[int], dtype: str) -> Tensor:
        return jnp.zeros(shape, jax.dtypes.canonicalize_dtype(dtype))

    def take(self, x: Tensor, indices: np.ndarray) -> Tensor:
        return x.at[indices].get(mode="promise_in_bounds")

    def pad(self, x: Tensor, extra: Sequence[int]) -> Tensor:
        return jax.lax.pad(x, np.zeros((), x.dtype), [(0, count, 0) for count in extra])

    def group_sums(self, x: Tensor, groups: np.ndarray) -> Tensor:
        return jax.ops.segment_sum(x, groups, int(groups.max()) + 1)[groups]

    def on_cpu(self) -> bool:
        return jax.default_backend() == "cpu"

    def shares_memory_with_host(self) -> bool:
        return self.on_cpu() and keras.distribution.distribution() is None

    def prefers_newton(self) -> bool:
        # A GPU's float32 `eigh` is several times less accurate than LAPACK's.
        return not self.on_cpu()

    def _loops_over(self, batch: Tensor) -> bool:
        # A batched LAPACK call waits for XLA's own threads, so as many such calls as there are
        # threads wait for ever. A single matrix stays on the calling thread.
        return bool(batch.shape[-1] > 1)

    def _loop(self, turn: Callable[..., Blocks], blocks: Tensor, flags: Tensor) -> Blocks:
        return jax.lax.fori_loop(0, len(blocks), lambda i, both: turn(i, *both), (blocks, flags))

    def _block(self, x: Tensor, i: Tensor) -> Tensor:
        return jax.lax.dynamic_slice_in_dim(x, i.astype("uint32"), 1)

    def _with_block(self, x: Tensor, i: Tensor, block: Tensor) -> Tensor:
        return jax.lax.dynamic_update_slice_in_dim(x, block, i.astype("uint32"), 0)

    def scalar(self, value: Tensor, dtype: str) -> Tensor:
        return jnp.asarray(value, jax.dtypes.canonicalize_dtype(dtype))


backend = Backend()
hooks.extend_train_functions(interrupts.protected_on_jax)
