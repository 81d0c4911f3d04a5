"""ShampooW and Shampoo."""

import dataclasses
import functools
import math
from typing import Any

import keras

from keras_lrr import _checks
from keras_lrr.optimizers._backend import Tensor, Variable, backend
from keras_lrr.optimizers._core.elementwise import filled
from keras_lrr.optimizers._core.keras_hooks import label
from keras_lrr.optimizers._core.step import Step
from keras_lrr.optimizers._matrix.layout import Batch, Sides, as_blocks, as_matrix
from keras_lrr.optimizers._matrix.optimizer import (
    MatrixOptimizer,
    have_gradients,
    run_batch,
    stacked_gradients,
)
from keras_lrr.optimizers._matrix.shampoo_preconditioner import ShampooPreconditioner
from keras_lrr.optimizers.adagradw import Rescheduled

#: The most memory that factors and roots may take with `block_size=None`.
WHOLE_FACTOR_LIMIT_GIB = 4
#: With `squared`, an m × n update has this many times (m·n)^(1/4) as its norm. The plain rule's
#: updates are of about that size at the default intervals, so the two take similar rates.
SQUARED_NORM = 1.5


@dataclasses.dataclass
class _State:
    preconditioner: ShampooPreconditioner
    #: Each batch's running mean of gradients, shaped (batch, m, n), if there is momentum.
    momenta: dict[Batch, Variable]


@keras.saving.register_keras_serializable(package="keras_lrr")
class ShampooW(Rescheduled, MatrixOptimizer):
    """Shampoo with its built-in 1/√t decay undone, and with decoupled weight decay.

    For a gradient seen as a matrix G, with L and R starting at epsilon·I:

        on a statistics step:  L ← L + G·Gᵀ      R ← R + Gᵀ·G
        on a root step:        L̂ ← L^(−1/4)      R̂ ← R^(−1/4)
        W ← W − α·(√t · L̂·G·R̂ + λ·W)

    Vectors and scalars follow `AdaGradW`. Start from ten times AdamW's rate, with a schedule.

    >>> w = keras.Variable([[1.0, 0.0], [0.0, 1.0]])
    >>> gradient = keras.ops.array([[30.0, 0.0], [0.0, 2.0]])
    >>> ShampooW(0.5, weight_decay=0).apply([gradient], [w])
    >>> [round(float(x), 3) for x in w.numpy().diagonal()]
    [0.5, 0.5]

    Args:
        learning_rate: α: a number, a schedule or a callable.
        weight_decay: λ, or None.
        epsilon: The factors' starting diagonal, and the floor of their eigenvalues.
        statistics_interval: Statistics steps are its multiples and all steps before it.
        root_interval: Root steps are its multiples and the powers of two below it.
        block_size: A longer side keeps only diagonal blocks of its factor, and a side beyond
            8192 only the diagonal. None keeps every factor whole, up to 4 GiB in all.
        max_update_ratio: Bounds the norm of an m × n update at this many times
            √statistics_interval · (m·n)^(1/4), against stale roots. None turns the bound off.
        reschedule: False drops √t.
        decoupled: False adds λ·W to the gradient instead, after any clipping.
        momentum: Above 0, matrices precondition a Nesterov average of their gradients.
        statistics_decay: Below 1, each statistics step keeps only this share of L and R.
        squared: True takes the roots to the power −1/2, and gives each m × n update the norm
            1.5·(m·n)^(1/4), which leaves `max_update_ratio` nothing to do.
        **kwargs: Keras's base arguments, such as `clipnorm` and `use_ema`.

    Attributes:
        failed_roots: Once built, a variable that counts the blocks whose root came out
            non-finite. Such a block keeps the root that it had.
        bounded_updates: Once built, a variable that counts the updates, one for each matrix and
            step, that `max_update_ratio` scaled down.

    Reference: "Learning Rate Re-scheduling for AdaGrad", ICLR 2024 submission.
    """

    _batch_weights = 2**21
    _arguments = (
        "epsilon",
        "statistics_interval",
        "root_interval",
        "block_size",
        "max_update_ratio",
        "reschedule",
        "decoupled",
        "momentum",
        "statistics_decay",
        "squared",
    )

    def __init__(
        self,
        learning_rate: Any = 1e-2,
        weight_decay: float | None = 0.004,
        epsilon: float = 1e-4,
        statistics_interval: int = 10,
        root_interval: int = 500,
        block_size: int | None = 1152,
        max_update_ratio: float | None = 2.0,
        reschedule: bool = True,
        decoupled: bool = True,
        *,
        momentum: float = 0.0,
        statistics_decay: float = 1.0,
        squared: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            reschedule, decoupled, learning_rate=learning_rate, weight_decay=weight_decay, **kwargs
        )
        self.epsilon = _checks.epsilon("epsilon", epsilon)
        self.statistics_interval = _checks.whole("statistics_interval", statistics_interval)
        self.root_interval = _checks.whole("root_interval", root_interval)
        self.block_size = None if block_size is None else _checks.whole("block_size", block_size)
        if max_update_ratio is not None:
            max_update_ratio = _checks.positive("max_update_ratio", max_update_ratio)
        self.max_update_ratio = max_update_ratio
        self.momentum = _checks.beta("momentum", momentum)
        self.statistics_decay = _checks.fraction("statistics_decay", statistics_decay)
        self.squared = _checks.flag("squared", squared)

    def _slots(self) -> dict[str, float]:
        return {"squares": 1e-10}

    def _sides(self, variable: Variable) -> Sides | None:
        if (matrix := as_matrix(variable.shape)) is None:
            return None
        return as_blocks(matrix[0], self.block_size), as_blocks(matrix[1], self.block_size)

    def _matrix_words(self, sides: Sides) -> int:
        momentum = sides[0].length * sides[1].length if self.momentum else 0
        return momentum + 2 * sum(side.blocks * side.size**2 for side in sides)

    def _check_variables(self, variables: list[Variable]) -> None:
        def gib(variable: Variable) -> float:
            return self._state_bytes(variable) / 2**30 if self._sides(variable) else 0

        if self.block_size is None and (total := sum(map(gib, variables))) > WHOLE_FACTOR_LIMIT_GIB:
            largest = max(variables, key=gib)
            raise ValueError(
                f"With `block_size=None` the factors and roots would take {total:.1f} GiB, "
                f"{gib(largest):.1f} GiB of it for '{label(largest)}' of shape "
                f"{tuple(largest.shape)}. The limit is {WHOLE_FACTOR_LIMIT_GIB} GiB: "
                "pass a `block_size`, such as the default 1152."
            )

    def _build_preconditioner(self, batches: list[Batch], weights: dict[int, Variable]) -> None:
        self.failed_roots = self.add_variable((), dtype="int", name="failed_roots")
        self.bounded_updates = self.add_variable((), dtype="int", name="bounded_updates")
        self._state = state = _State(ShampooPreconditioner(self.epsilon), {})
        for number, batch in enumerate(batches):
            if self.momentum:
                shape, name = (len(batch.positions), *batch.matrix), f"momentum_{number}"
                state.momenta[batch] = self.add_variable(shape, filled(0), batch.dtype, name=name)
            state.preconditioner.add(self, batch)

    def _refresh(self, step: Step, batches: list[Batch]) -> None:
        memory, t, preconditioner = step.memory, step.t, self._state.preconditioner
        statistics_due = (t < self.statistics_interval) | (t % self.statistics_interval == 0)
        roots_due = ((t < self.root_interval) & (t & (t - 1) == 0)) | (t % self.root_interval == 0)
        statistics, roots = preconditioner.statistics, [self.failed_roots, *preconditioner.roots]

        def gather_statistics() -> None:
            for batch in batches:
                if self.statistics_decay < 1:
                    shares = (1 - self.statistics_decay) * have_gradients(step, batch.positions)
                    preconditioner.forget(memory, batch, shares)
                preconditioner.accumulate(memory, batch, self._gradient(step, batch))

        def refresh_roots() -> None:
            preconditioner.refresh(memory, self.squared, self.failed_roots)

        def catch_up() -> None:
            memory.when(statistics_due, gather_statistics, statistics)
            memory.when(roots_due, refresh_roots, roots)

        # A GPU stops to ask the host at each condition, so an ordinary step meets only one.
        memory.when(statistics_due | roots_due, catch_up, statistics + roots)

    def _update_matrices(self, step: Step, batches: list[Batch]) -> None:
        for batch in batches:
            state = [self.bounded_updates]
            state += [self._state.momenta[batch]] if batch in self._state.momenta else []
            run_batch(step, batch, functools.partial(self._update_batch, step, batch), state)

    def _update_batch(self, step: Step, batch: Batch) -> None:
        memory, (t, rate) = step.memory, step.scalars(batch.dtype)
        update = self._gradient(step, batch)
        if (mean := self._state.momenta.get(batch)) is not None:
            shares = (1 - self.momentum) * have_gradients(step, batch.positions)[:, None, None]
            share = backend.constant(shares, batch.dtype)
            memory[mean] = backend.blend(memory[mean], update, share)
            update = update + self.momentum * (memory[mean] - update)
        update = self._state.preconditioner.apply(memory, batch, update)
        gains = self._gains(step, update, batch, t)
        for i, u, gain in zip(batch.positions, backend.unstack(update), gains, strict=True):
            if i in step.gradients:
                self._descend(step, i, u, -rate * gain, rate, batch.dtype)

    def _gains(self, step: Step, update: Tensor, batch: Batch, t: Tensor) -> list[Tensor]:
        """What to multiply each matrix of the batch by: √t, unless its norm is set or bounded."""
        if self.statistics_decay < 1 and not self.squared:
            # Statistics that forget stop growing, and so must the factor that undoes their growth.
            t = backend.scalars.minimum(t, self.statistics_interval / (1 - self.statistics_decay))
        gain = self._gain(t)
        if self.squared:
            norm = gain / t**0.5 * (SQUARED_NORM * math.prod(batch.matrix) ** 0.25)
            return backend.unstack(norm / backend.at_least(backend.norm(update, (1, 2)), 1e-10))
        if self.max_update_ratio is None:
            return [gain] * len(batch.positions)
        bound = self.max_update_ratio * self.statistics_interval**0.5
        bound *= math.prod(batch.matrix) ** 0.25
        # The bound is on √t·U, with or without rescheduling.
        ratio = backend.norm(update, (1, 2)) * (t**0.5 / bound)
        step.memory.count(self.bounded_updates, ratio > 1)
        return backend.unstack(gain / backend.at_least(ratio, 1.0))

    def _descend(
        self, step: Step, i: int, update: Tensor, size: Tensor, rate: Tensor, dtype: str
    ) -> None:
        def rule(u: Tensor, w: Tensor) -> tuple[Tensor]:
            return (backend.add_scaled(w, u, size),)

        weight, strength = step.weights[i], step.strength([i], dtype) if self.decoupled else None
        update = backend.reshape(update, weight.shape)
        step.memory.update(step.with_decay(rule, strength, rate), [weight], update)

    def _gradient(self, step: Step, batch: Batch) -> Tensor:
        """The batch's gradients, with any coupled decay."""

        def with_decay(i: int, g: Tensor) -> Tensor:
            strength = None if self.decoupled else step.strength([i], batch.dtype)
            return g if strength is None else g + strength * step.memory[step.weights[i]]

        return stacked_gradients(step, batch, with_decay)


@keras.saving.register_keras_serializable(package="keras_lrr")
class Shampoo(ShampooW):
    """`ShampooW` with `reschedule` and `decoupled` off by default: the paper's baseline."""

    def __init__(
        self,
        learning_rate: Any = 1e-2,
        weight_decay: float | None = 0.004,
        epsilon: float = 1e-4,
        statistics_interval: int = 10,
        root_interval: int = 500,
        block_size: int | None = 1152,
        max_update_ratio: float | None = 2.0,
        reschedule: bool = False,
        decoupled: bool = False,
        **kwargs: Any,
    ) -> None:
        intervals = (statistics_interval, root_interval)
        limits = (block_size, max_update_ratio)
        super().__init__(
            learning_rate,
            weight_decay,
            epsilon,
            *intervals,
            *limits,
            reschedule,
            decoupled,
            **kwargs,
        )
