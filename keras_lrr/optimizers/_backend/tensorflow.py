"""TensorFlow: replicas, sparse gradients, and XLA where Keras runs without it."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_lrr.optimizers._backend import base, hooks, host, lapack
from keras_lrr.optimizers._backend.base import (
    Blocks,
    Function,
    Rows,
    StepFunction,
    Tensor,
    Variable,
)

# Work on fewer numbers than this may run beside other work.
_LARGE = 2**19


def _widen(x: Tensor) -> Tensor:
    if x.dtype not in (tf.float16, tf.bfloat16):
        return x
    return tf.cast(x, tf.float32)


def _in_xla() -> bool:
    return bool(hooks.private("xla_context")())


@functools.cache
def _has_xla(device: str) -> bool:
    """Return whether XLA can compile for the device. It cannot for Apple's GPUs, for example."""
    try:
        with tf.init_scope(), tf.device(device):
            tf.function(tf.negative, autograph=False, jit_compile=True)(tf.constant(1.0))
    except tf.errors.OpError:
        return False
    return True


def _uses_tf32() -> bool:
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    capable = any(each.get("compute_capability", (0,)) >= (8,) for each in details)
    return capable and tf.config.experimental.tensor_float_32_execution_enabled()


def _should_compile(variables: Iterable[tf.Variable]) -> bool:
    """Return whether to give the update to XLA, in a training step that runs without it."""
    devices = {variable.device for variable in variables}
    if len(devices) > 1:
        return False
    # Keras leaves XLA off by itself on a CPU and under a strategy. Elsewhere the user has.
    return (backend.on_cpu() or tf.distribute.has_strategy()) and _has_xla(devices.pop())


def sum_over_replicas(tensors: list[Any]) -> list[Any]:
    if not tf.distribute.has_strategy() or tf.distribute.in_cross_replica_context():
        return tensors
    return tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, tensors)


@tf.autograph.experimental.do_not_convert
def _finite_on_all_replicas(original: Any, wrapper: Any, gradients: Sequence[Any]) -> Tensor:
    """Replace the check of `LossScaleOptimizer`, which looks at the first replica alone.

    An overflow on another would reach the weights, and workers that disagree would wait for ever.
    """
    values = [g.values if hasattr(g, "values") else g for g in gradients if g is not None]
    finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(x)) for x in values])
    [overflows] = sum_over_replicas([tf.cast(~finite, tf.float32)])
    return overflows == 0


class State(base.State):
    def __init__(self, variables: list[Variable], anchor: tf.Variable) -> None:
        """`anchor` is this replica's copy of the first variable."""
        values = (v.value if isinstance(v, keras.Variable) else v for v in variables)
        mirrors = [getattr(value, "values", [value]) for value in values]
        self._mirrors = dict(zip(map(id, variables), mirrors, strict=True))
        self._replica = next((i for i, copy in enumerate(mirrors[0]) if copy is anchor), 0)
        self._devices, self._writes_all = [copy.device for copy in mirrors[0]], False
        self.copies = {key: each[self._replica] for key, each in self._mirrors.items()}
        self._waits: dict[tf.Graph, list[Tensor]] = {}

    def __getitem__(self, variable: Variable) -> Tensor:
        return _widen(self.copies[id(variable)].value())

    def __setitem__(self, variable: Variable, value: Tensor) -> None:
        copy = self.copies[id(variable)]
        if value.dtype != copy.dtype:
            value = tf.cast(value, copy.dtype)
        for each in self._mirrors[id(variable)] if self._writes_all else [copy]:
            each.assign(value, read_value=False)

    def once_for_all(self, action: Callable[[], None]) -> None:
        # The first replica's step hands out the work and assigns to every copy. The others' steps
        # are traced later, so they wait for those assignments.
        if _in_xla():
            action()  # Compiled code cannot reach another device's variables.
        elif self._replica == 0:
            self._writes_all = True
            action()
            self._writes_all = False

    def on_host(
        self,
        action: Callable[..., None],
        inputs: Sequence[Any],
        reads: list[Variable],
        writes: list[Variable],
    ) -> None:
        given = {id(variable): self[variable] for variable in reads}, inputs
        tensors = tf.nest.flatten(given)

        def call(*values: Tensor) -> None:
            flat = list(map(hooks.memory_of, values[: len(tensors)]))
            arrays, inputs = tf.nest.pack_sequence_as(given, flat)
            owned: dict[int, Tensor] = {}

            def array_of(variable: Variable) -> np.ndarray:
                if (key := id(variable)) not in arrays:
                    # A tensor that was read from the variable earlier must keep its values.
                    # Assigning the copy at once frees the old memory.
                    owned[key] = tf.raw_ops.DeepCopy(x=self.copies[key].value())
                    self.copies[key].assign(owned[key], read_value=False)
                    arrays[key] = hooks.memory_of(owned[key])
                return arrays[key]

            host.run(action, array_of, inputs)
            # A variable that has ever been read sparsely does not share what is assigned to it.
            for key, value in owned.items():
                self.copies[key].assign(value, read_value=False)

        # The handles make TensorFlow keep the call in order with every other use of the variables.
        tf.py_function(call, tensors + [self.copies[id(v)].handle for v in writes], [])

    def shared(self, function: Callable[..., Any], *batches: Tensor) -> Sequence[Tensor]:
        count, replicas = batches[0].shape[0], len(self._devices)
        if replicas == 1 or not self._writes_all:
            return function(*batches)
        shares = []
        for rows in filter(len, np.array_split(range(count), replicas)):
            # Each call starts with another replica, so that small ones are spread too.
            self._devices.append(device := self._devices.pop(0))
            with tf.device(device):
                shares.append(function(*(x[rows[0] : rows[-1] + 1] for x in batches)))
        return [tf.concat(parts, 0) for parts in zip(*shares, strict=True)]

    def counts(self, counter: Variable, iterations: Tensor) -> Tensor:
        # A checkpoint of format 1 has no counts. Restoring one leaves them negative.
        return tf.where(self[counter] < 0, iterations, self[counter])

    def when(self, condition: Tensor, action: Callable[[], None], writes: list[Variable]) -> None:
        # An inlined branch is walked node by node even when it is not taken.
        branch = tf.function(action, autograph=False, experimental_attributes=hooks.NOT_INLINED)
        tf.cond(condition, action if _in_xla() else branch, lambda: None)

    def sequentially(
        self, action: Callable[[], None], writes: list[Variable], count: Tensor
    ) -> None:
        if _in_xla() or sum(math.prod(v.shape) for v in writes) < _LARGE:
            return action()
        # TensorFlow would start all independent work at once, and so hold all its temporaries.
        graph = tf.compat.v1.get_default_graph()
        with tf.control_dependencies(self._waits.get(graph, [])):
            action()
        # This cheap use of a variable comes after every earlier assignment to it.
        self._waits[graph] = [self.copies[id(v)].is_initialized() for v in writes]

    def fused(self, action: Callable[[], None]) -> None:
        if _in_xla() or not _should_compile(self.copies.values()):
            action()
        else:
            tf.function(action, autograph=False, jit_compile=True)()

    def update_rows(self, rule: Callable[..., Any], variables: list[Variable], rows: Rows) -> None:
        rows = backend.sum_repeats(rows)
        copies = [self.copies[id(variable)] for variable in variables]
        before = [_widen(copy.sparse_read(rows.indices)) for copy in copies]
        # The first entry of an index that repeats has the row's whole gradient.
        repeats = rows.indices == tf.concat([[-1], rows.indices], 0)[:-1]
        repeats = tf.reshape(repeats, [-1] + [1] * (before[0].shape.rank - 1))
        for copy, old, new in zip(copies, before, rule(rows.values, *before), strict=True):
            unchanged = repeats | (new == old)
            change = tf.cast(tf.where(unchanged, tf.zeros_like(new), new - old), copy.dtype)
            copy.scatter_add(tf.IndexedSlices(change, rows.indices))

    def ran_momentum_kernels(self, variables: list[Variable], u: Tensor, *factors: Tensor) -> bool:
        w, momentum = (self.copies[id(variable)] for variable in variables)
        if _in_xla() or w.dtype != u.dtype:
            return False
        keep, gather, lead, follow = factors
        tf.raw_ops.ResourceApplyGradientDescent(var=w.handle, alpha=-lead, delta=u)
        gathered = tf.math.multiply_no_nan(u, gather)
        tf.raw_ops.ResourceApplyMomentum(
            var=w.handle, accum=momentum.handle, lr=-follow, grad=gathered, momentum=keep
        )
        return True

    def scatter(self, variables: list[Variable], flat: Tensor) -> None:
        if _in_xla():
            return super().scatter(variables, flat)
        pieces = tf.split(flat, [math.prod(variable.shape) for variable in variables])
        for variable, piece in zip(variables, pieces, strict=True):
            self[variable] = backend.reshape(piece, variable.shape)

    def rows(self, tensors: Sequence[Tensor], indices: Sequence[int]) -> list[list[Tensor]]:
        if _in_xla():
            return super().rows(tensors, indices)
        columns = [tf.unstack(x) if base.is_vector(x) else x for x in tensors]
        return [[x[i] if isinstance(x, list) else x for x in columns] for i in indices]

    def _hidden_rows(self, indices: Sequence[int]) -> Sequence[Tensor]:
        # Each index comes from itself without its lowest set bit. In one long chain, the last
        # rows would come so late that their weights' state had left the cache.
        return self._hidden(indices, lambda i: i & (i - 1)) if len(indices) >= 4 else indices

    def _hidden_starts(self, starts: Sequence[int]) -> Sequence[Tensor]:
        # A piece's kernel only copies, so a few of them are quick to compile.
        previous = {b: a for a, b in itertools.pairwise(starts) if a < b}
        return self._hidden(starts, previous.__getitem__) if len(starts) >= 16 else starts

    def _hidden(self, offsets: Sequence[int], source: Callable[[int], int]) -> Sequence[Tensor]:
        """Compute each number from the smaller one that `source` gives for it.

        That takes one kernel for each distinct difference. A branch, as on JAX, compiles slower.
        """
        if not (_in_xla() and backend.on_cpu()):
            return offsets
        zero = tf.cast(next(iter(self.copies.values())).value() == base.NEVER, tf.int32)
        limit = zero + 2**30

        @functools.cache
        def hide(offset: int) -> Tensor:
            value = hide(source(offset)) + (offset - source(offset)) if offset else zero
            # XLA would fold a chain of sums, but it computes a remainder once and keeps it.
            return tf.truncatemod(value, limit)

        return list(map(hide, offsets))

    def _slice(self, x: Tensor, start: Tensor, size: int) -> Tensor:
        begin = [start] + [0] * (x.shape.rank - 1)
        # `tf.slice` would compile again for each value of a start that is not a constant.
        cut = tf.slice if isinstance(start, int) else hooks.private("xla_slice")
        return cut(x, begin, [size, *x.shape[1:]])

    _take, _reshape = staticmethod(tf.gather), staticmethod(tf.reshape)


class Backend(base.Backend):
    stack = staticmethod(tf.stack)
    unstack = staticmethod(tf.unstack)
    sqrt = staticmethod(tf.sqrt)
    rsqrt = staticmethod(tf.math.rsqrt)
    at_least = staticmethod(tf.maximum)

    def entry_point(self, function: Function) -> Function:
        return tf.autograph.experimental.do_not_convert(function)

    def run(
        self,
        step: StepFunction,
        variables: list[Variable],
        arguments: tuple[list[Any], Tensor, Tensor],
        compiled: dict[Hashable, Any],
        key: Hashable,
    ) -> None:
        def on_device(anchor: tf.Variable, *arguments: Any) -> None:
            def traced(gradients: list[Any], *scalars: Tensor) -> None:
                gradients = [
                    Rows(g.values, g.indices) if isinstance(g, tf.IndexedSlices) else g
                    for g in gradients
                ]
                step(State(variables, anchor), gradients, *scalars)

            if not tf.executing_eagerly():
                return traced(*arguments)
            if (key, id(anchor)) not in compiled:
                function = tf.function(traced, autograph=False, reduce_retracing=True)
                compiled[key, id(anchor)] = function
            return compiled[key, id(anchor)](*arguments)

        gradients, rate, decay = arguments
        gradients = sum_over_replicas(gradients)
        scalars = [tf.convert_to_tensor(x, dtype_hint=tf.float64) for x in (rate, decay)]
        first = variables[0].value
        if not tf.distribute.has_strategy():
            return on_device(first, gradients, *scalars)

        def on_all_devices(strategy: tf.distribute.Strategy, *arguments: Any) -> None:
            strategy.extended.update(first, on_device, arguments, group=False)

        strategy = tf.distribute.get_strategy()
        if tf.distribute.in_cross_replica_context():
            return on_all_devices(strategy, gradients, *scalars)
        return hooks.private("merge_call")(on_all_devices, strategy, gradients, *scalars)

    def is_tracing(self, gradients: list[Any]) -> bool:
        return not tf.executing_eagerly()

    def check_distribution(self) -> None:
        strategy, kinds = tf.distribute.get_strategy(), tf.distribute
        mirrors = kinds.MirroredStrategy | kinds.MultiWorkerMirroredStrategy
        single = kinds.OneDeviceStrategy | kinds.experimental.CentralStorageStrategy
        if kinds.has_strategy() and not isinstance(strategy, mirrors | single):
            raise ValueError(
                "keras_lrr's optimizers do not support this strategy. Use MirroredStrategy or "
                "MultiWorkerMirroredStrategy, or on a TPU the JAX backend. "
                f"Received: {type(strategy).__name__}"
            )

    def outside_graphs(self, action: Callable[[], Any]) -> None:
        with tf.init_scope():
            if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
                tf.distribute.get_replica_context().merge_call(lambda _: action())
            else:
                action()

    def creating_state(self) -> AbstractContextManager[Any]:
        # Before 3.16, Keras makes variables inside the traced step. Their starting values then
        # become constants of its graph, which TensorFlow copies many times over.
        return tf.init_scope()

    def beside(self, variable: Variable) -> AbstractContextManager[Any]:
        value = variable.value if isinstance(variable, keras.Variable) else variable
        return contextlib.nullcontext() if tf.distribute.has_strategy() else tf.device(value.device)

    def as_gradient(self, gradient: Any, dtype: str) -> Any:
        if isinstance(gradient, tf.SparseTensor):
            gradient = tf.sparse.to_dense(gradient)
        elif not isinstance(gradient, tf.IndexedSlices | tf.distribute.DistributedValues):
            gradient = tf.convert_to_tensor(gradient)
        return gradient if gradient.dtype == dtype else tf.cast(base.real(gradient), dtype)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return x if tuple(x.shape) == tuple(shape) else tf.reshape(x, shape)

    def take(self, x: Tensor, indices: np.ndarray) -> Tensor:
        return tf.gather(x, indices)

    def dense(self, gradient: Any, shape: Sequence[int]) -> Tensor:
        if isinstance(gradient, Rows):
            gradient = tf.math.unsorted_segment_sum(gradient.values, gradient.indices, shape[0])
        return gradient if gradient.shape.is_fully_defined() else tf.ensure_shape(gradient, shape)

    def sum_repeats(self, gradient: Any) -> Any:
        if not isinstance(gradient, Rows):
            return gradient
        # Sorting keeps the shapes static, which `tf.unique` does not, so this compiles too.
        indices = tf.sort(gradient.indices)
        first = tf.searchsorted(indices, gradient.indices)
        return Rows(tf.math.unsorted_segment_sum(gradient.values, first, tf.size(first)), indices)

    def add_to_diagonals(self, x: Tensor, amounts: Tensor) -> Tensor:
        return tf.linalg.set_diag(x, tf.linalg.diag_part(x) + tf.squeeze(amounts, -2))

    def finite_part(self, x: Tensor) -> Tensor:
        return tf.where(tf.math.is_finite(x), x, tf.zeros((), x.dtype))

    def squared_norms(self, x: Tensor, axis: tuple[int, ...]) -> Tensor:
        if _in_xla():
            return super().squared_norms(x, axis)
        # This kernel does not write the squares to memory.
        return tf.square(tf.math.reduce_euclidean_norm(x, axis, keepdims=True))

    def on_cpu(self) -> bool:
        return not tf.config.list_logical_devices("GPU")

    def shares_memory_with_host(self) -> bool:
        return self.on_cpu() and not _in_xla() and not tf.distribute.has_strategy()

    def _loop(self, turn: Callable[..., Blocks], blocks: Tensor, flags: Tensor) -> Blocks:
        if not _in_xla():
            blocks, flags = (tf.raw_ops.DeepCopy(x=x) for x in (blocks, flags))
        _, blocks, flags = tf.while_loop(
            lambda i, *_: i < blocks.shape[0],
            lambda i, *both: (i + 1, *turn(i, *both)),
            (0, blocks, flags),
            parallel_iterations=1,
        )
        return blocks, flags

    def _block(self, x: Tensor, i: Tensor) -> Tensor:
        return tf.gather(x, tf.reshape(i, [1]))

    def _with_block(self, x: Tensor, i: Tensor, block: Tensor) -> Tensor:
        if _in_xla():
            return tf.tensor_scatter_nd_update(x, tf.reshape(i, [1, 1]), block)
        # Scattering would copy all the blocks for each one. This overwrites `_loop`'s own copy.
        return tf.raw_ops.InplaceUpdate(x=x, i=tf.reshape(i, [1]), v=block)

    def eigh(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not self.on_cpu():
            return tf.linalg.eigh(x)
        # TensorFlow's CPU kernel is several times slower than LAPACK.
        values, vectors = tf.numpy_function(lapack.eigh, [x], [x.dtype] * 2, stateful=False)
        return tf.ensure_shape(values, x.shape[:-1]), tf.ensure_shape(vectors, x.shape)

    def matmul(self, x: Tensor, y: Tensor) -> Tensor:
        if self.on_cpu():
            return tf.matmul(x, y)
        # Only XLA's own operation can turn TF32 off for one product.
        if not _in_xla():
            wide = tf.float64 if _uses_tf32() else x.dtype
            return tf.cast(tf.matmul(tf.cast(x, wide), tf.cast(y, wide)), x.dtype)
        proto = hooks.private("xla_messages")
        batch = list(range(x.shape.rank - 2))
        axes = proto.DotDimensionNumbers(
            lhs_batch_dimensions=batch,
            rhs_batch_dimensions=batch,
            lhs_contracting_dimensions=[len(batch) + 1],
            rhs_contracting_dimensions=[len(batch)],
        )
        highest = proto.PrecisionConfig(operand_precision=[proto.PrecisionConfig.HIGHEST] * 2)
        return hooks.private("xla_dot")(x, y, axes, highest)

    def prefers_newton(self) -> bool:
        # XLA's eigh is 100× slower on CPU than the plain one, which cannot be compiled.
        return _in_xla()


backend = Backend()
hooks.extend_wrappers("check_finite", _finite_on_all_replicas)
