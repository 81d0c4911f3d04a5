"""ShampooW and Shampoo."""

import functools
import math
from typing import Any, ClassVar

import keras

from keras_lrr import _checks
from keras_lrr.optimizers._backend import Tensor, Variable, backend, xp
from keras_lrr.optimizers._core.settings import Check
from keras_lrr.optimizers._core.step import Step
from keras_lrr.optimizers._core.variables import filled, label
from keras_lrr.optimizers._matrix import layout, vanishing
from keras_lrr.optimizers._matrix.layout import Batch, Partitions
from keras_lrr.optimizers._matrix.optimizer import MatrixOptimizer, run_batch, stacked_gradients
from keras_lrr.optimizers._matrix.shampoo_preconditioner import ShampooPreconditioner
from keras_lrr.optimizers.adagradw import Rescheduled

#: The most memory that factors and roots may take with `block_size=None`.
WHOLE_FACTOR_LIMIT_GIB = 4
#: With `squared`, an m × n update has this many times (m·n)^(1/4) as its norm. The plain rule's
#: updates are of about that size at the default intervals, so the two take similar rates.
SQUARED_NORM = 1.5
#: The paper's epsilon and its h₀ for vectors, which were the defaults of state format 1.
PAPER_EPSILON, _PAPER_START = 1e-4, 1e-10
#: By default, h₀ is this fraction of the mean square of the matrices' gradients.
_RELATIVE_START = 1e-8


@keras.saving.register_keras_serializable(package="keras_lrr")
class ShampooW(Rescheduled, MatrixOptimizer):
    """Shampoo with its built-in 1/√t decay undone, and with decoupled weight decay.

    For a gradient seen as a matrix G, with L and R starting at epsilon·I:

        on a statistics step:  L ← L + G·Gᵀ      R ← R + Gᵀ·G
        on a root step:        L̂ ← L^(−1/4)      R̂ ← R^(−1/4)
        W ← W − α·(√t · L̂·G·R̂ + λ·W)

    Vectors and scalars follow `AdaGradW`. Start from ten times AdamW's rate, with a schedule.

    Examples:
        >>> w = keras.Variable([[1.0, 0.0], [0.0, 1.0]])
        >>> gradient = keras.ops.array([[30.0, 0.0], [0.0, 2.0]])
        >>> ShampooW(0.5, weight_decay=0).apply([gradient], [w])
        >>> [round(float(x), 2) for x in w.numpy().diagonal()]
        [0.5, 0.5]

    Args:
        learning_rate: α: a number, a schedule or a callable.
        weight_decay: λ: a number, a variable, a schedule or None.
        epsilon: The factors' starting diagonal, and the floor of their eigenvalues. A number is
            absolute, as the paper's 1e-4 is. None takes 1e-4 of each factor's mean eigenvalue,
            or 3e-2 with `squared`, so that the scale of the loss changes nothing.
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

    References:
        "Learning Rate Re-scheduling for AdaGrad", ICLR 2024 submission.
    """

    _batch_weights = 2**21
    _arguments: ClassVar[dict[str, Check]] = {
        "epsilon": _checks.optional(_checks.epsilon),
        "statistics_interval": _checks.whole,
        "root_interval": _checks.whole,
        "block_size": _checks.optional(_checks.whole),
        "max_update_ratio": _checks.optional(_checks.positive),
        **Rescheduled._arguments,
        "momentum": _checks.beta,
        "statistics_decay": _checks.fraction,
        "squared": _checks.flag,
    }
    _fixed_by_build = (
        *Rescheduled._fixed_by_build,
        *("epsilon", "block_size", "statistics_decay", "squared"),
    )

    def __init__(
        self,
        learning_rate: Any = 1e-2,
        weight_decay: Any = 0.004,
        epsilon: float | None = None,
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
        self.epsilon, self.block_size = epsilon, block_size
        self.statistics_interval, self.root_interval = statistics_interval, root_interval
        self.max_update_ratio, self.momentum = max_update_ratio, momentum
        self.statistics_decay, self.squared = statistics_decay, squared

    def _changes_state(self, name: str, old: Any, new: Any) -> bool:
        return name == "momentum" and not (old and new)

    def _rule_name(self) -> str:
        switches = {"squared=True": self.squared, "statistics_decay<1": self.statistics_decay < 1}
        return f"ShampooW({', '.join(name for name, on in switches.items() if on)})"

    def _values_for_format_1(self) -> list[float]:
        return [*super()._values_for_format_1(), 0, 0, 0, self.epsilon or PAPER_EPSILON]

    def _slots(self) -> dict[str, float]:
        return {"squares": _PAPER_START if self.epsilon else 0.0}

    def _coefficients(self, step: Step, t: Tensor, rate: Tensor) -> tuple[Tensor, ...]:
        if self.epsilon:
            return -rate * self._gain(t), backend.needed_at_first(_PAPER_START, t)
        # h₀ keeps a bias still whose gradient is only rounding, as it is before batch norm.
        usual = step.state[self._preconditioner.usual_sizes]
        start = xp.sum(usual * usual) * (_RELATIVE_START / max(usual.shape[0], 1)) + vanishing.TINY
        start = xp.where(self._preconditioner.epsilon(step.state) > 0, _PAPER_START, start)
        return -rate * self._gain(t), backend.like(start, t)

    def _sides(self, variable: Variable) -> Partitions | None:
        if (matrix := layout.as_matrix(variable.shape)) is None:
            return None
        rows, columns = (layout.as_blocks(length, self.block_size) for length in matrix)
        return rows, columns

    def _matrix_words(self, sides: Partitions) -> int:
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
        preconditioner, momenta = ShampooPreconditioner(self, batches), {}
        for number, batch in enumerate(batches):
            if self.momentum:
                shape, name = (len(batch.positions), *batch.matrix), f"momentum_{number}"
                momenta[batch] = self.add_matrix_state(shape, filled(0), name, [batch])
            preconditioner.add(self, batch)
        self._preconditioner, self._momentum_of = preconditioner, momenta.__getitem__

    def _refresh(self, step: Step, batches: list[Batch]) -> None:
        positions = self._preconditioner.positions
        t, given = backend.take(step.updates(), positions), step.given(positions)
        statistics_due = (t < self.statistics_interval) | (t % self.statistics_interval == 0)
        roots_due = ((t < self.root_interval) & (t & (t - 1) == 0)) | (t % self.root_interval == 0)
        due = statistics_due & given, roots_due & given

        def refresh(step: Step, t: Tensor, statistics: Tensor, roots: Tensor) -> None:
            gradients = {batch: functools.partial(self._gradient, step, batch) for batch in batches}
            interval = self.statistics_interval
            self._preconditioner.refresh(step.state, gradients, t, statistics, roots, interval)

        reads, writes = self._preconditioner.used_by_refresh(batches)
        reads += [] if self.decoupled else [step.weights[i] for i in positions]
        catch_up = functools.partial(step.on_host, refresh, (t, *due), positions, reads, writes)
        # A GPU stops to ask the host at each condition, so an ordinary step meets only one.
        step.state.when(backend.scalars.any(due[0] | due[1]), catch_up, writes)

    def _update_matrices(self, step: Step, batches: list[Batch]) -> None:
        positions, dtype = self._preconditioner.positions, self._preconditioner.dtype
        t = backend.cast(backend.take(step.updates(), positions), dtype)
        if self.statistics_decay < 1 and not self.squared:
            # Statistics that forget stop growing, and so must the factor that undoes their growth.
            t = xp.clip(t, 0.0, self.statistics_interval / (1 - self.statistics_decay))
        root_t = backend.sqrt(t)
        sizes = -backend.scalar(step.rate, dtype) * (root_t if self.reschedule else xp.ones_like(t))
        if self.squared or self.statistics_decay < 1:
            # Such steps do not shrink by themselves when the gradient vanishes.
            sizes = sizes * (1 - step.state[self._preconditioner.faded])
        for batch in batches:
            writes = [self.bounded_updates, *([self._momentum_of(batch)] if self.momentum else [])]
            run_batch(
                step,
                batch,
                functools.partial(self._update_batch, step, batch, root_t, sizes),
                writes,
            )

    def _update_batch(self, step: Step, batch: Batch, root_t: Tensor, sizes: Tensor) -> None:
        state, preconditioner = step.state, self._preconditioner
        members, rate = preconditioner.members[batch], backend.scalar(step.rate, batch.dtype)
        update = g = self._gradient(step, batch)
        if self.momentum:
            mean, given = self._momentum_of(batch), step.given(batch.positions)
            share = 1 - self.momentum
            if not given.all():
                share = backend.constant(share * given[:, None, None], batch.dtype)
            state[mean] = backend.blend(state[mean], g, share)
            update = g + self.momentum * (state[mean] - g)
        update = preconditioner.apply(state, batch, update)
        root_t, sizes = (backend.cast(x[members], batch.dtype) for x in (root_t, sizes))
        sizes = self._bounded(step, batch, update, root_t, sizes)
        rows = state.rows([update, sizes], range(len(batch.positions)))
        for i, (u, size) in zip(batch.positions, rows, strict=True):
            if i in step.gradients:
                self._descend(step, i, u, size, rate, batch.dtype)

    def _bounded(
        self, step: Step, batch: Batch, u: Tensor, root_t: Tensor, sizes: Tensor
    ) -> Tensor:
        """Return the step sizes that give √t·U its set norm, or keep it within its bound."""
        unit = math.prod(batch.matrix) ** 0.25
        if self.squared:
            squares = backend.reshape(backend.squared_norms(u, (1, 2)), sizes.shape)
            return sizes / root_t * backend.rsqrt(squares + vanishing.TINY) * (SQUARED_NORM * unit)
        if self.max_update_ratio is None:
            return sizes
        bound = self.max_update_ratio * self.statistics_interval**0.5 * unit
        ratio = backend.norm(u, (1, 2)) * root_t / bound
        step.state.count(self.bounded_updates, ratio > 1)
        return sizes / backend.at_least(ratio, 1.0)

    def _descend(
        self, step: Step, i: int, update: Tensor, size: Tensor, rate: Tensor, dtype: str
    ) -> None:
        def rule(u: Tensor, w: Tensor) -> tuple[Tensor]:
            return (backend.add_scaled(w, u, size),)

        weight, strength = step.weights[i], step.strength([i], dtype) if self.decoupled else None
        update = backend.reshape(update, weight.shape)
        step.state.update(step.with_decay(rule, strength, rate), [weight], update)

    def _gradient(self, step: Step, batch: Batch) -> Tensor:
        """Return the batch's gradients, with any coupled decay."""

        def with_decay(i: int, g: Tensor) -> Tensor:
            strength = None if self.decoupled else step.strength([i], batch.dtype)
            return g if strength is None else g + strength * step.state[step.weights[i]]

        return stacked_gradients(step, batch, with_decay)


@keras.saving.register_keras_serializable(package="keras_lrr")
class Shampoo(ShampooW):
    """`ShampooW` with `reschedule` and `decoupled` off by default: the paper's baseline.

    Args:
        learning_rate: α: a number, a schedule or a callable.
        weight_decay: λ, which by default is added to the gradient as an L2 penalty.
        epsilon: As in `ShampooW`.
        statistics_interval: As in `ShampooW`.
        root_interval: As in `ShampooW`.
        block_size: As in `ShampooW`.
        max_update_ratio: As in `ShampooW`.
        reschedule: True multiplies the step by √t.
        decoupled: True adds λ·W to the step instead of to the gradient.
        **kwargs: The other arguments of `ShampooW`, and Keras's base arguments.
    """

    def __init__(
        self,
        learning_rate: Any = 1e-2,
        weight_decay: Any = 0.004,
        epsilon: float | None = None,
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
