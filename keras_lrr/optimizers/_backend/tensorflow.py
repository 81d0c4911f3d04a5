"""TensorFlow: replicas, sparse gradients, and XLA where Keras runs without it."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_lrr.optimizers._backend import base
from keras_lrr.optimizers._backend.base import Function, Rows, StepFunction, Tensor, Variable


def _widen(x: Tensor) -> Tensor:
    if x.dtype not in (tf.float16, tf.bfloat16):
        return x
    return tf.cast(x, tf.float32)


def _in_xla() -> bool:
    return bool(tf.__internal__.get_enclosing_xla_context())


def sum_over_replicas(tensors: list[Any]) -> list[Any]:
    if not tf.distribute.has_strategy() or tf.distribute.in_cross_replica_context():
        return tensors
    return tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, tensors)


def finite_on_all_replicas(gradients: Sequence[Any]) -> Tensor:
    values = [g.values if hasattr(g, "values") else g for g in gradients if g is not None]
    finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(x)) for x in values])
    [overflows] = sum_over_replicas([tf.cast(~finite, tf.float32)])
    return overflows == 0


def _copies_beside(anchor: tf.Variable, variables: list[Any]) -> list[tf.Variable]:
    """Of each mirrored variable, the copy on the replica where `anchor` is the first's copy."""
    copies = [getattr(variable, "values", [variable]) for variable in variables]
    replica = next((i for i, copy in enumerate(copies[0]) if copy is anchor), 0)
    return [each[replica] for each in copies]


class Memory(base.Memory):
    def __init__(self, variables: list[Variable], copies: list[tf.Variable]) -> None:
        self.copies = dict(zip(map(id, variables), copies, strict=True))

    def __getitem__(self, variable: Variable) -> Tensor:
        return _widen(self.copies[id(variable)].value())

    def __setitem__(self, variable: Variable, value: Tensor) -> None:
        copy = self.copies[id(variable)]
        if value.dtype != copy.dtype:
            value = tf.cast(value, copy.dtype)
        copy.assign(value, read_value=False)

    def when(self, condition: Tensor, action: Callable[[], None], writes: list[Variable]) -> None:
        # An inlined branch is walked node by node even when it is not taken.
        branch = tf.function(action, autograph=False, experimental_attributes={"_noinline": True})
        tf.cond(condition, action if _in_xla() else branch, lambda: None)

    def fused(self, action: Callable[[], None]) -> None:
        if _in_xla():
            action()
        else:
            tf.function(action, autograph=False, jit_compile=True)()

    def update_rows(self, rule: Callable[..., Any], variables: list[Variable], rows: Rows) -> None:
        rows = backend.sum_repeats(rows)
        copies = [self.copies[id(variable)] for variable in variables]
        before = [_widen(copy.sparse_read(rows.indices)) for copy in copies]
        for copy, old, new in zip(copies, before, rule(rows.values, *before), strict=True):
            # Adding changes, unlike writing values, is right for an index that repeats.
            change = tf.cast(tf.where(new == old, tf.zeros_like(new), new - old), copy.dtype)
            copy.scatter_add(tf.IndexedSlices(change, rows.indices))

    def scatter(self, variables: list[Variable], flat: Tensor) -> None:
        pieces = tf.split(flat, [math.prod(variable.shape) for variable in variables])
        for variable, piece in zip(variables, pieces, strict=True):
            self[variable] = backend.reshape(piece, variable.shape)


class Backend(base.Backend):
    stack = staticmethod(tf.stack)
    unstack = staticmethod(tf.unstack)
    sqrt = staticmethod(tf.sqrt)
    rsqrt = staticmethod(tf.math.rsqrt)
    at_least = staticmethod(tf.maximum)
    matmul = staticmethod(tf.matmul)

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
                step(Memory(variables, _copies_beside(anchor, shared)), gradients, *scalars)

            if not tf.executing_eagerly():
                return traced(*arguments)
            if (key, id(anchor)) not in compiled:
                function = tf.function(traced, autograph=False, reduce_retracing=True)
                compiled[key, id(anchor)] = function
            return compiled[key, id(anchor)](*arguments)

        gradients, rate, decay = arguments
        gradients = sum_over_replicas(gradients)
        scalars = [tf.convert_to_tensor(x, dtype_hint=tf.float64) for x in (rate, decay)]
        shared = [v.value if isinstance(v, keras.Variable) else v for v in variables]
        if not tf.distribute.has_strategy():
            return on_device(shared[0], gradients, *scalars)

        def on_all_devices(strategy: tf.distribute.Strategy, *arguments: Any) -> None:
            strategy.extended.update(shared[0], on_device, arguments, group=False)

        strategy = tf.distribute.get_strategy()
        if tf.distribute.in_cross_replica_context():
            return on_all_devices(strategy, gradients, *scalars)
        merge_call = tf.__internal__.distribute.interim.maybe_merge_call
        return merge_call(on_all_devices, strategy, gradients, *scalars)

    def as_gradient(self, gradient: Any, dtype: str) -> Any:
        if isinstance(gradient, tf.SparseTensor):
            gradient = tf.sparse.to_dense(gradient)
        elif not isinstance(gradient, tf.IndexedSlices | tf.distribute.DistributedValues):
            gradient = tf.convert_to_tensor(gradient)
        return gradient if gradient.dtype == dtype else tf.cast(gradient, dtype)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return x if tuple(x.shape) == tuple(shape) else tf.reshape(x, shape)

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

    def on_cpu(self) -> bool:
        return not tf.config.list_logical_devices("GPU")

    def _loop(self, function: Callable[..., Any], batches: list[Tensor]) -> Any:
        types = (batches[0].dtype, tf.bool)
        return tf.map_fn(function, batches, fn_output_signature=types, parallel_iterations=1)

    def eigh(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not self.on_cpu():
            return tf.linalg.eigh(x)
        # TensorFlow's CPU kernel is several times slower than NumPy's LAPACK.
        values, vectors = tf.numpy_function(np.linalg.eigh, [x], [x.dtype] * 2, stateful=False)
        return tf.ensure_shape(values, x.shape[:-1]), tf.ensure_shape(vectors, x.shape)

    def exact_matmul(self, x: Tensor, y: Tensor) -> Tensor:
        if not _in_xla():
            return tf.matmul(x, y)
        # Only XLA's own operation can turn TF32 off for one product.
        from tensorflow.compiler.tf2xla.python import xla
        from tensorflow.compiler.xla import xla_data_pb2 as proto

        batch = list(range(x.shape.rank - 2))
        axes = proto.DotDimensionNumbers(
            lhs_batch_dimensions=batch,
            rhs_batch_dimensions=batch,
            lhs_contracting_dimensions=[len(batch) + 1],
            rhs_contracting_dimensions=[len(batch)],
        )
        highest = proto.PrecisionConfig(operand_precision=[proto.PrecisionConfig.HIGHEST] * 2)
        return xla.dot_general(x, y, axes, highest)

    def prefers_newton(self) -> bool:
        # XLA's eigh is 100× slower on CPU than the plain one, which cannot be compiled.
        return _in_xla()


backend = Backend()
