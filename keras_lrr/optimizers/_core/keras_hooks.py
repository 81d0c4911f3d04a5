"""Every use of Keras's private optimizer attributes, so that a new Keras breaks one file."""

import inspect
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import keras

from keras_lrr.optimizers._backend import Tensor, Variable, backend

# A LossScaleOptimizer saves this many scalars ahead of the inner optimizer's variables.
_SCALER_VARIABLES = 4


def state_dtype(variable: Variable) -> str:
    """State and arithmetic are never half precision, where squares underflow."""
    return "float64" if keras.backend.standardize_dtype(variable.dtype) == "float64" else "float32"


def label(variable: Variable) -> str:
    """The variable's path; a raw `tf.Variable` has only a name."""
    return getattr(variable, "path", variable.name)


def _check_shape(gradient: Any, variable: Variable) -> None:
    # Packing flattens, so a gradient of the wrong shape could pass unnoticed.
    # On TensorFlow a shape may be partly unknown; it is then checked when the step runs.
    shape = getattr(gradient, "shape", None)
    if shape is None or shape == variable.shape:
        return
    if not (hasattr(shape, "is_compatible_with") and shape.is_compatible_with(variable.shape)):
        raise ValueError(
            f"The gradient of '{label(variable)}' must have its shape, {tuple(variable.shape)}. "
            f"Received: shape={tuple(shape)}"
        )


class _Narrowed:
    """A float32 average as `SwapEMAWeights` needs it on TensorFlow: in its variable's type."""

    def __init__(self, average: Variable, dtype: Any) -> None:
        self.average, self.dtype = average, dtype

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Tensor:
        return keras.ops.cast(self.average, self.dtype)

    def assign(self, value: Tensor) -> None:
        self.average.assign(keras.ops.cast(keras.ops.convert_to_tensor(value), self.average.dtype))


def _mend_enclosing_loss_scaler() -> None:
    """Make the `LossScaleOptimizer` that is building us, if any, look at every replica.

    It looks at the first alone, so an overflow on another reaches the weights, and workers
    that disagree wait for each other for ever. Only the wrapper can skip a step and lower the
    scale, `compile` adds it unasked, and it gives the inner optimizer no reference to itself:
    the call stack is the one place to find it. No other optimizer's wrapper is touched.
    """
    from keras_lrr.optimizers._backend.tensorflow import finite_on_all_replicas

    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "build" else None
        if isinstance(caller, keras.optimizers.LossScaleOptimizer):
            caller.check_finite = backend.entry_point(finite_on_all_replicas)
            return


class KerasOptimizer(keras.optimizers.Optimizer):
    """Keras's optimizer, with everything after its checks handed to `_apply` in one call."""

    def _apply(self, gradients: list[Any], positions: tuple[int, ...]) -> None:
        """Take one batch's gradients for the built variables at `positions`, and count it."""
        raise NotImplementedError

    def _build_state(self, variables: list[Variable]) -> None:
        """Create the rule's own variables."""
        raise NotImplementedError

    def _check_variables(self, variables: list[Variable]) -> None:
        """Raise, before anything is allocated, if `variables` cannot be trained."""

    def build(self, variables: Sequence[Variable]) -> None:
        if keras.backend.backend() == "tensorflow":
            _mend_enclosing_loss_scaler()
        if self.built:
            self._check_variables_are_known(variables)
            return
        variables = list(variables)
        self._check_variables(variables)
        super().build(variables)
        self._build_state(variables)
        if keras.backend.backend() == "tensorflow":
            for i, average in self._averages().items():
                if average.dtype != variables[i].dtype:
                    self._model_variables_moving_average[i] = _Narrowed(average, variables[i].dtype)

    def add_variable_from_reference(
        self, reference_variable: Variable, name: str | None = None, initializer: Any = "zeros"
    ) -> Variable:
        return self.add_variable(
            shape=reference_variable.shape,
            initializer=initializer,
            dtype=state_dtype(reference_variable),
            name=f"{label(reference_variable)}_{name}".replace("/", "_").replace(":", "_"),
            layout=getattr(reference_variable, "_layout", None),
        )

    @backend.entry_point
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        if len(grads) == 0:
            return
        if trainable_variables is not None:
            variables = list(trainable_variables)
        elif self.built:
            variables = list(self._trainable_variables)
        else:
            return super().apply(grads)  # Raises Keras's own error.
        if len(grads) != len(variables):
            raise ValueError(
                "`grads` needs one entry for each variable. "
                f"Received: {len(grads)} gradients for {len(variables)} variables"
            )
        if not self.built:
            self.build(variables)
        grads, variables = self._filter_empty_gradients(grads, variables)
        grads, variables = self._overwrite_variables_directly_with_gradients(grads, variables)
        try:
            positions = tuple(map(self._get_variable_index, variables))
        except KeyError:
            self._check_variables_are_known(variables)
            raise
        for gradient, variable in zip(grads, variables, strict=True):
            _check_shape(gradient, variable)
        self._apply(grads, positions)
        for variable in variables:
            if variable.constraint is not None:
                variable.assign(variable.constraint(variable))

    def stateless_apply(
        self, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> tuple[list[Tensor], list[Tensor]]:
        return super().stateless_apply(
            backend.unshared(optimizer_variables), grads, backend.unshared(trainable_variables)
        )

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        # Keras pairs by order, which fails once a layer is frozen, and does not cast.
        if self.use_ema and self.built:
            averages = self._averages()
            for variable in var_list:
                if (average := averages.get(self._get_variable_index(variable))) is not None:
                    # A copy, since JAX's `fit` cannot donate one buffer twice.
                    variable.assign(keras.ops.cast(average.value * 1, variable.dtype))

    def load_own_variables(self, store: Any) -> None:
        saved = [tuple(store[str(i)].shape) for i in range(len(store.keys()))]
        wanted = [tuple(variable.shape) for variable in self.variables]
        if saved == [()] * _SCALER_VARIABLES + wanted:
            # Keras wraps us again only under the global policy, and else drops our state too.
            warnings.warn(
                f"Optimizer '{self.name}' was saved with loss scaling and will go on without. "
                "To keep it, set the dtype policy 'mixed_float16' before loading.",
                stacklevel=2,
            )
            store = {str(i): store[str(i + _SCALER_VARIABLES)] for i in range(len(wanted))}
        elif saved != wanted and len(saved) == len(wanted):
            # Keras skips the state of another set of variables when the count differs. Packed
            # state can differ in shape alone, which would keep the model from opening.
            warnings.warn(
                f"Skipping variable loading for optimizer '{self.name}', because it was saved "
                "with other settings or another set of trainable variables.",
                stacklevel=2,
            )
            return
        super().load_own_variables(store)

    def _key(self, variable: Variable) -> Hashable:
        return self._var_key(variable)

    def _batch_counter(self) -> Variable:
        return self._iterations

    def _accumulators(self) -> list[Variable]:
        return list(self._accumulated_gradients) if self.gradient_accumulation_steps else []

    def _averages(self) -> dict[int, Variable]:
        averages = self._model_variables_moving_average if self.use_ema else []
        return {i: getattr(a, "average", a) for i, a in enumerate(averages) if a is not None}

    def _follows_rule(self, variable: Variable) -> bool:
        """False for the float8 scales, which Keras overwrites with their gradient."""
        return not self._overwrite_variable_with_gradient(variable)
