"""The base of the optimizers that precondition matrices, and leave vectors to `_rule`."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import keras
import numpy as np

from keras_lrr.optimizers._backend import Tensor, Variable, backend, hooks
from keras_lrr.optimizers._core.optimizer import RuleOptimizer
from keras_lrr.optimizers._core.step import Step
from keras_lrr.optimizers._core.variables import state_dtype
from keras_lrr.optimizers._matrix import summary
from keras_lrr.optimizers._matrix.layout import Batch, Partitions, into_batches


@dataclasses.dataclass
class _Layout:
    """Held apart from the optimizer, so that TensorFlow's checkpoints do not wrap the list."""

    batches: list[Batch]


class MatrixOptimizer(RuleOptimizer):
    #: The most weights in a batch, which bounds a step's temporary memory. It is part of the
    #: saved format.
    _batch_weights: ClassVar[int]
    # Compiling gains little on matrix products, and costs seconds and hundreds of megabytes.
    _fused_on_cpu = False

    def _sides(self, variable: Variable) -> Partitions | None:
        """How the variable is cut into blocks, or None if it follows the element-wise rule."""
        raise NotImplementedError

    def _matrix_words(self, sides: Partitions) -> int:
        """How many numbers of state a matrix needs."""
        raise NotImplementedError

    def _build_preconditioner(self, batches: list[Batch], weights: dict[int, Variable]) -> None:
        """Create the state of the matrices."""
        raise NotImplementedError

    def _refresh(self, step: Step, batches: list[Batch]) -> None:
        """Bring the preconditioner up to date, if this step is one of those that do."""
        raise NotImplementedError

    def _update_matrices(self, step: Step, batches: list[Batch]) -> None:
        """Update the batches, in each of which some member has a gradient."""
        raise NotImplementedError

    def summary(
        self,
        variables: keras.Layer | Sequence[Variable] | None = None,
        print_fn: Callable[[str], Any] = print,
    ) -> None:
        """Print each variable's matrix, blocks and state memory. Nothing is allocated.

        Args:
            variables: A model or its variables. By default, those that the optimizer is built for.
            print_fn: What to call with the table.
        """
        if variables is None and not self.built:
            raise ValueError("The optimizer has no variables yet: call `summary(model)`.")
        if isinstance(variables, keras.Layer) and not variables.built:
            raise ValueError("The model has no variables yet: build it, or give it an `Input`.")
        variables = getattr(variables, "trainable_variables", variables)
        weights = filter(self._follows_rule, self._plan.weights if variables is None else variables)
        print_fn(summary.table((w, self._sides(w), self._state_bytes(w)) for w in weights))

    def add_matrix_state(
        self, shape: Sequence[int], initializer: Any, name: str, batches: Sequence[Batch]
    ) -> Variable:
        """Create state for these batches. Under `ModelParallel` it is sharded if they are."""
        weights = hooks.trained_variables(self)
        layout = backend.layout_for(shape, [weights[i] for b in batches for i in b.positions])
        return self.add_variable(shape, initializer, batches[0].dtype, layout=layout, name=name)

    def _state_bytes(self, variable: Variable) -> int:
        sides = self._sides(variable)
        elements = math.prod(variable.shape)
        words = self._matrix_words(sides) if sides else len(self._slots()) * elements
        return words * np.dtype(state_dtype(variable)).itemsize

    def _build_matrices(self, weights: dict[int, Variable]) -> dict[int, Variable]:
        self._batching = _Layout(into_batches(weights, self._sides, self._batch_weights))
        self._build_preconditioner(self._batching.batches, weights)
        return {i: weight for i, weight in weights.items() if not self._sides(weight)}

    def _update(self, step: Step) -> None:
        with backend.full_precision():
            super()._update(step)

    def _before_update(self, step: Step) -> None:
        if batches := self._batches_with_gradients(step):
            self._refresh(step, batches)

    def _update_dense(self, step: Step) -> None:
        super()._update_dense(step)
        if batches := self._batches_with_gradients(step):
            self._update_matrices(step, batches)

    def _batches_with_gradients(self, step: Step) -> list[Batch]:
        given = step.gradients.keys()
        return [batch for batch in self._batching.batches if not given.isdisjoint(batch.positions)]


def stacked_gradients(
    step: Step, batch: Batch, change: Callable[[int, Tensor], Tensor] = lambda i, g: g
) -> Tensor:
    """Stack `change(position, gradient)` as (batch, m, n), with zeros for a missing gradient."""
    return backend.stack(
        [
            backend.reshape(change(i, step.gradients[i]), batch.matrix)
            if i in step.gradients
            else backend.zeros(batch.matrix, batch.dtype)
            for i in batch.positions
        ]
    )


def run_batch(step: Step, batch: Batch, update: Callable[[], None], writes: list[Variable]) -> None:
    """Run `update`, which assigns to nothing but the batch's weights and `writes`."""
    weights = [step.weights[i] for i in batch.positions]
    step.state.sequentially(update, writes + weights, step.iterations)
