"""Every use of a private part of Keras, TensorFlow or torch, so that a new release breaks one file.

tests/optimizers/test_hooks.py checks each of them.
"""

import functools
import operator
import pkgutil
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import keras

Variable = Any

#: The private functions and modules of Keras and its backends.
PRIVATE = {
    "xla_context": "tensorflow:__internal__.get_enclosing_xla_context",
    "merge_call": "tensorflow:__internal__.distribute.interim.maybe_merge_call",
    "exporting": "tensorflow.python.saved_model.save_context:in_save_context",
    "xla_dot": "tensorflow.compiler.tf2xla.python.xla:dot_general",
    "xla_slice": "tensorflow.compiler.tf2xla.python.xla:dynamic_slice",
    "xla_messages": "tensorflow.compiler.xla.xla_data_pb2",
    "array_adapter": "keras.src.trainers.data_adapters.array_data_adapter:ArrayDataAdapter",
    "flatten": "torch._utils:_flatten_dense_tensors",
    "unflatten": "torch._utils:_unflatten_dense_tensors",
    "fused_adagrad": "torch:_fused_adagrad_",
    **{
        f"foreach_{name}": f"torch:_foreach_{name}"
        for name in (
            *("add", "sub", "mul", "sqrt", "rsqrt", "copy_"),
            *("add_", "mul_", "lerp_", "addcmul_", "addcdiv_", "clamp_min_"),
        )
    },
}
#: Keeps TensorFlow from inlining a function.
NOT_INLINED = {"_noinline": True}


@functools.cache
def private(name: str) -> Any:
    return pkgutil.resolve_name(PRIVATE[name])


def layout_of(variable: Variable) -> Any:
    """Return how `keras.distribution` has laid the variable out, if it has."""
    return getattr(variable, "_layout", None)


def memory_of(tensor: Any) -> Any:
    """Return an array that shares the memory of an eager TensorFlow tensor, and can write to it."""
    if tensor.shape.rank:
        return tensor._numpy()
    # A scalar would come as a copy. Reshaping shares the memory.
    return keras.ops.reshape(tensor, (1,))._numpy().reshape(())


def hold_jax_state(model: keras.Model, state: Sequence[Any]) -> None:
    """Put the values that a training step takes or returns where `jax_state_sync` finds them."""
    kinds = ("trainable", "non_trainable", "optimizer", "metrics")
    vars(model)["_jax_state"] = {f"{k}_variables": x for k, x in zip(kinds, state, strict=True)}


def value_reader(counter: Variable) -> Callable[[Variable], Any]:
    """Return the quickest way to a variable's tensor. `counter` shows if a scope replaces them.

    On torch, the checks in `Variable.value` would take a third of a small model's step.
    """
    return operator.attrgetter("_value" if counter.value is counter._value else "value")


def trained_variables(optimizer: keras.Optimizer) -> list[Variable]:
    """Return the variables that any Keras optimizer was built for."""
    return list(optimizer._trainable_variables)


def rate_of(optimizer: keras.Optimizer) -> Any:
    """Return the schedule or the variable behind any Keras optimizer's `learning_rate`."""
    return optimizer._learning_rate


def inner_optimizers(optimizer: Any) -> Iterator[Any]:
    """Yield the optimizers that do the work, under any loss scaling or `MultiOptimizer`."""
    if hasattr(optimizer, "inner_optimizer"):
        yield from inner_optimizers(optimizer.inner_optimizer)
    elif hasattr(optimizer, "optimizers"):
        for member in optimizer.optimizers:
            yield from inner_optimizers(member)
    else:
        yield optimizer


class _Narrowed:
    """A float32 average as `SwapEMAWeights` needs it on TensorFlow: in its variable's type."""

    def __init__(self, average: Variable, dtype: Any) -> None:
        self.average, self.dtype = average, dtype

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Any:
        return keras.ops.cast(self.average, self.dtype)

    def assign(self, value: Any) -> None:
        self.average.assign(keras.ops.cast(keras.ops.convert_to_tensor(value), self.average.dtype))


class _Added:
    """Holds the variables that format 2 added, where TensorFlow's checkpoints do not see them."""

    def __init__(self) -> None:
        self.variables: list[Variable] = []
        self.collecting = False
        self.deferred_restore: Callable[[], Any] | None = None


class HookedOptimizer(keras.optimizers.Optimizer):
    """Keras's optimizer, with a name of ours for each private part that we use."""

    def __init__(self, **kwargs: Any) -> None:
        object.__setattr__(self, "_added", _Added())
        super().__init__(**kwargs)

    def _key(self, variable: Variable) -> Hashable:
        return self._var_key(variable)

    def _positions(self, variables: Sequence[Variable]) -> tuple[int, ...]:
        """Return where the variables stand among those that the optimizer was built for."""
        try:
            return tuple(map(self._get_variable_index, variables))
        except KeyError:
            self._check_variables_are_known(variables)
            raise

    def _pairs_for_the_rule(self, grads: Any, variables: Any) -> tuple[list[Any], list[Variable]]:
        """Drop the variables without a gradient, and let Keras overwrite the float8 scales."""
        pairs = self._filter_empty_gradients(grads, variables)
        return self._overwrite_variables_directly_with_gradients(*pairs)

    def _follows_rule(self, variable: Variable) -> bool:
        """Return False for the float8 scales, which Keras overwrites with their gradient."""
        return not self._overwrite_variable_with_gradient(variable)

    def _batch_counter(self) -> Variable:
        return self._iterations

    def _accumulators(self) -> list[Variable]:
        return list(self._accumulated_gradients) if self.gradient_accumulation_steps else []

    def _averages(self) -> dict[int, Variable]:
        averages = self._model_variables_moving_average if self.use_ema else []
        return {i: getattr(a, "average", a) for i, a in enumerate(averages) if a is not None}

    def _narrow_averages(self, variables: Sequence[Variable]) -> None:
        for i, average in self._averages().items():
            if average.dtype != variables[i].dtype:
                self._model_variables_moving_average[i] = _Narrowed(average, variables[i].dtype)

    # The variables that format 2 added come last in `variables`. In a TensorFlow checkpoint they
    # are values of the optimizer itself, because a checkpoint of format 1 would otherwise leave
    # objects unmatched, and fail `assert_consumed`.

    @property
    def variables(self) -> list[Variable]:
        return self._variables + self._added.variables

    def _add_after_format_1(self, *arguments: Any, **keywords: Any) -> Variable:
        """Call `add_variable` for state that format 1 does not have."""
        self._added.collecting = True
        try:
            return self.add_variable(*arguments, **keywords)
        finally:
            self._added.collecting = False

    def _track_variable(self, variable: Variable) -> None:
        if self._added.collecting:
            self._added.variables.append(variable)
        else:
            super()._track_variable(variable)

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = super()._trackable_children(save_type, **kwargs)
        added = self._added.variables if save_type == "savedmodel" else []
        return children | {variable.name: variable for variable in added}

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        # Only a restore passes the cache. It asks for the children before it restores any value.
        if name == "_variables" and cached_dependencies is not None:
            self._restore_begins()
        return super()._lookup_dependency(name, cached_dependencies)

    def _serialize_to_tensors(self) -> dict[str, Any]:
        return self._checkpoint_values()

    def _restore_from_tensors(self, restored_tensors: dict[str, Any]) -> None:
        self._restore_values(restored_tensors)


def _is_ours(optimizer: Any) -> bool:
    return any(isinstance(inner, HookedOptimizer) for inner in inner_optimizers(optimizer))


def extend_train_functions(extension: Callable[..., Any]) -> None:
    """Have a model that is compiled with one of ours train with `extension(model, function)`."""
    original = keras.Model.make_train_function

    @functools.wraps(original)
    def make(model: keras.Model, force: bool = False) -> None:
        before = model.train_function
        original(model, force)
        if model.train_function is not before and _is_ours(model.optimizer):
            model.train_function = extension(model, model.train_function)

    keras.Model.make_train_function = make


def extend_wrappers(method: str, extension: Callable[..., Any]) -> None:
    """Have Keras's wrappers call `extension(original, wrapper, argument)` if they wrap one of ours.

    `compile` adds a `LossScaleOptimizer` unasked, and it gives the optimizer inside no reference
    to itself, so its class is the only place to reach it. Other wrappers behave as before.
    """

    def extended(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def call(wrapper: Any, argument: Any) -> Any:
            if _is_ours(wrapper):
                return extension(original, wrapper, argument)
            return original(wrapper, argument)

        return call

    for wrapper in (keras.optimizers.LossScaleOptimizer, keras.optimizers.MultiOptimizer):
        if hasattr(wrapper, method):
            setattr(wrapper, method, extended(getattr(wrapper, method)))
