"""AutoShampoo."""

import functools
import math
import re
from typing import Any

import keras
import numpy as np

from keras_lrr.optimizers._backend import Tensor, Variable, backend
from keras_lrr.optimizers._core.step import Rule, Step
from keras_lrr.optimizers._core.variables import filled
from keras_lrr.optimizers._matrix import blocks, kl_preconditioner
from keras_lrr.optimizers._matrix.averaging import Averaging, GradientSize, Phase, fade
from keras_lrr.optimizers._matrix.kl_preconditioner import BLOCK_SIZE, KLPreconditioner, Penalty
from keras_lrr.optimizers._matrix.layout import (
    Batch,
    Partitions,
    as_diagonal,
    as_even_blocks,
    as_matrix,
)
from keras_lrr.optimizers._matrix.optimizer import (
    MatrixOptimizer,
    run_batch,
    stacked_gradients,
)

xp = backend.xp

#: A side that is this many times the other keeps only its diagonal.
_LONG_SIDE = 6
#: The size of U, which for an m × n matrix is divided by (m·n)^(1/4). They put the best rate
#: near AdamW's.
_MATRIX_SIZE, _TABLE_SIZE, _VECTOR_SIZE = 120.0, 240.0, 15.0
#: The L2 penalty of a large matrix is this times λ·√t. It stops growing after this many updates.
_PENALTY, _PENALTY_GROWTH = 0.12, 6000
#: The penalty's gradient is at most this times λ of the loss's, so weights can grow if they must.
_PENALTY_SHARE = 0.05
#: A larger matrix overfits more, so its penalty grows with (m·n)^(1/4), up to this size.
_LARGE_MATRIX = 512**2
#: B whitens all of the penalty until the steps begin to fade, which suits pretrained weights. It
#: always does in a matrix with fewer rows than this, which often reads raw features.
_MANY_INPUTS = 64
#: A convolution with at most this many input channels reads an image, and has no penalty. The
#: penalty is strongest where the input hardly varies, which in an image is edges and colours.
_IMAGE_CHANNELS = 4


def _is_named(variable: Variable, endings: str) -> bool:
    # A raw `tf.Variable` has ":0" after its name.
    return bool(re.search(rf"({endings})(:\d+)?$", variable.name))


def _reads_images(variable: Variable) -> bool:
    return len(variable.shape) >= 4 and variable.shape[-2] <= _IMAGE_CHANNELS


def _is_refresh_step(t: Tensor) -> Tensor:
    return (t < 10) | ((t <= 200) & ((t & 3) == 0)) | ((t & 15) == 0)


def _inverse_norms(matrices: Tensor) -> Tensor:
    return backend.rsqrt(backend.squared_norms(matrices, (1, 2)) + 1e-30)


class _Matrices:
    """The state of all the matrices of one type. Its vectors have an entry for each matrix."""

    def __init__(
        self, optimizer: "AutoShampoo", batches: list[Batch], weights: dict[int, Variable]
    ) -> None:
        self.batches, self.dtype = batches, batches[0].dtype
        self.positions = np.array([i for batch in batches for i in batch.positions], "int32")

        def vector(name: str, dtype: str) -> Variable:
            shape = (len(self.positions),)
            return optimizer.add_variable(shape, filled(0), dtype, name=f"{name}_{self.dtype}")

        self.gradient_size = [vector(name, self.dtype) for name in GradientSize._fields]
        self.momenta = {
            i: optimizer.add_variable_from_reference(weights[i], "momentum", filled(0))
            for i in self.positions
        }
        self.preconditioner = KLPreconditioner(optimizer, batches)
        self.elements = np.array([math.prod(weights[i].shape) for i in self.positions])
        tables = [_is_named(weights[i], "embeddings") for i in self.positions]
        self.sizes = np.where(tables, _TABLE_SIZE, _MATRIX_SIZE) / self.elements**0.25
        largeness = np.minimum(self.elements / _LARGE_MATRIX, 1) ** 0.25
        self.penalties = _PENALTY * largeness / self.sizes


@keras.saving.register_keras_serializable(package="keras_lrr")
class AutoShampoo(MatrixOptimizer):
    """An optimizer with nothing to tune: use it in place of AdamW.

    It needs no schedule, run length or callback. Whenever training stops, the model holds the
    weights to use. For update number t of a matrix W, whose gradient is G:

        U = A·((G/√v + η·μ·W)·B + (1 − η)·μ·W), scaled to a size set by the shape of W
        M ← (M + ρ·U) · t/(t + 3)
        W ← W − α·(ℓ·ρ·U + (1 − ℓ)·(3/t)·M)

    v is the running mean of G², over all elements. A and B whiten the gradient's rows and
    columns. The last two lines keep W close to the running average of a point that takes steps
    of α·ρ·U, and both ρ and ℓ fade with t, which takes the place of a schedule. The L2 penalty
    μ is in proportion to λ, and its share η that B whitens fades too. For a vector, U is a multiple
    of g/√v, with a v for each element.

    Examples:
        >>> w = keras.Variable([1.0, 1.0])
        >>> AutoShampoo().apply([keras.ops.array([4.0, -4.0])], [w])
        >>> [round(float(x), 4) for x in w.numpy()]
        [0.9998, 1.0002]

    Args:
        learning_rate: α: a number, a schedule or a callable. It means about what it does in
            AdamW.
        weight_decay: λ, a multiple of the built-in penalty on matrices. It is not on AdamW's
            scale, so do not carry a value over. None or 0 turns the penalty off.
        **kwargs: Keras's base arguments, such as `clipnorm` and `use_ema`.

    References:
        This is the project's own combination of factors estimated by KL minimisation
        (Lin et al., arXiv 2509.03378), gradients taken near a running average (Defazio et al.,
        "The Road Less Scheduled", 2024), and steps whose size is set by the layer's shape, as in
        Muon.
    """

    # On a CPU, larger temporaries are mapped afresh at every step, which can double its time.
    _batch_weights = 2**21
    _largest_packed = math.inf

    def __init__(self, learning_rate: Any = 1e-3, weight_decay: Any = 1.0, **kwargs: Any) -> None:
        super().__init__(learning_rate, weight_decay=weight_decay, **kwargs)

    def _sides(self, variable: Variable) -> Partitions | None:
        matrix, is_table = as_matrix(variable.shape), _is_named(variable, "embeddings")
        if matrix is None and is_table and (items := math.prod(variable.shape)):
            # A table of one number for each item needs the penalty as much as a wider one.
            return as_diagonal(items), as_diagonal(1)
        if matrix is None or _is_named(variable, "bias|gamma|beta"):
            return None
        m, n = matrix
        # A convolution's rows are many only because they repeat its inputs for each position.
        has_positions = sum(axis > 1 for axis in variable.shape) > 2
        long_rows = is_table or (m > _LONG_SIDE * n and not has_positions)
        rows, columns = (
            as_diagonal(side) if long and side > BLOCK_SIZE else as_even_blocks(side, BLOCK_SIZE)
            for side, long in ((m, long_rows), (n, n > _LONG_SIDE * m))
        )
        return rows, columns

    def _may_decay(self, variable: Variable) -> bool:
        return self._sides(variable) is not None and not _reads_images(variable)

    def _slots(self) -> dict[str, float]:
        return dict.fromkeys((*GradientSize._fields, "momentum"), 0.0)

    def _matrix_words(self, sides: Partitions) -> int:
        return 2 + sides[0].length * sides[1].length + kl_preconditioner.words(sides)

    def _build_preconditioner(self, batches: list[Batch], weights: dict[int, Variable]) -> None:
        self._groups = [
            _Matrices(self, [batch for batch in batches if batch.dtype == dtype], weights)
            for dtype in dict.fromkeys(batch.dtype for batch in batches)
        ]

    def _rule_name(self) -> str:
        return "AutoShampoo"

    def _coefficients(self, step: Step, t: Tensor, rate: Tensor) -> tuple[Tensor, ...]:
        return (*Phase.at(t), rate)

    def _rule(self, *coefficients: Tensor) -> Rule:
        phase, rate = Phase(*coefficients[:-1]), coefficients[-1]

        def rule(g: Tensor, w: Tensor, *slots: Tensor) -> tuple[Tensor, ...]:
            *remembered, momentum = slots
            size = backend.sqrt(backend.finite_part(g * g))
            seen = GradientSize(*remembered).after(size, phase)
            averaging = Averaging.at(phase, seen.activity(size), rate)
            w, momentum = averaging.step(_VECTOR_SIZE * g * seen.inverse(), w, momentum)
            return w, *seen, momentum

        return rule

    def _refresh(self, step: Step, batches: list[Batch]) -> None:
        state, gradient_of = step.state, functools.partial(stacked_gradients, step)
        for group in self._groups:
            if writes := group.preconditioner.refreshed():
                t = backend.take(step.updates(), group.positions)
                due = _is_refresh_step(t) & step.given(group.positions)
                refresh = functools.partial(
                    group.preconditioner.refresh, state, gradient_of, t, due
                )
                state.once_for_all(
                    functools.partial(state.when, backend.scalars.any(due), refresh, writes)
                )

    def _update_matrices(self, step: Step, batches: list[Batch]) -> None:
        for group in self._groups:
            gradients = {batch: stacked_gradients(step, batch) for batch in group.batches}
            scalars = self._advance(step, group, list(gradients.values()))
            for batch in filter(batches.__contains__, group.batches):
                arguments = step, group, batch, gradients[batch], scalars
                state = [group.momenta[i] for i in batch.positions]
                state += group.preconditioner.diagonals(batch)
                run_batch(step, batch, functools.partial(self._update_batch, *arguments), state)

    def _advance(self, step: Step, group: _Matrices, gradients: list[Tensor]) -> Tensor:
        """Update v and u, and return the scalars that `_update_batch` needs, a row a matrix."""
        state, constant = step.state, functools.partial(backend.constant, dtype=group.dtype)
        given = step.given(group.positions)
        t = backend.cast(backend.take(step.updates(), group.positions), group.dtype)
        phase = Phase.at(t, xp)
        squares = blocks.concatenate([backend.squared_norms(g, (1, 2)) for g in gradients])
        squares = backend.reshape(squares, t.shape) * constant(1 / group.elements)
        size = backend.sqrt(backend.finite_part(squares))
        seen = GradientSize(*(state[variable] for variable in group.gradient_size)).after(
            size, phase
        )
        activity, inverse = seen.activity(size), seen.inverse()
        for variable, value in zip(group.gradient_size, seen, strict=True):
            if not given.all():
                value = xp.where(backend.constant(given, "bool"), value, state[variable])
            state[variable] = value

        decay, rate = (backend.scalar(x, group.dtype) for x in (step.decay, step.rate))
        decaying = np.array([i in step.decaying for i in group.positions])
        penalty = decay * constant(decaying * group.penalties)
        penalty = penalty * backend.sqrt(xp.clip(t, 0.0, _PENALTY_GROWTH))
        norm = constant(group.sizes * group.elements**0.5) * size * inverse
        early = xp.square(fade(phase.share, xp))
        return xp.stack(
            [t, activity, inverse, penalty, early, norm, *Averaging.at(phase, activity, rate)], 1
        )

    def _update_batch(
        self, step: Step, group: _Matrices, batch: Batch, g: Tensor, scalars: Tensor
    ) -> None:
        state, weights = step.state, [step.weights[i] for i in batch.positions]
        own = backend.unstack(scalars[group.preconditioner.members[batch], :, None, None], axis=1)
        t, activity, inverse, mu, early, norm, keep, gather, lead, follow = own
        g, penalty = g * inverse, None
        if step.decaying.intersection(batch.positions):
            w = backend.stack([backend.reshape(state[weight], batch.matrix) for weight in weights])
            most = backend.scalar(step.decay, batch.dtype) * _PENALTY_SHARE
            most = most * math.prod(batch.matrix) ** 0.5 * _inverse_norms(w)
            mu = xp.minimum(mu, most)
            if batch.matrix[0] >= _MANY_INPUTS:
                mu, penalty = early * mu, Penalty(w, (1 - early) * mu)
            g = backend.add_scaled(g, w, mu)
        # The scale that gives U its norm goes into the factors of the step.
        u = group.preconditioner.apply(state, batch, g, t, activity, penalty)
        scale = norm * _inverse_norms(u)
        factors = keep, backend.finite_part(gather * scale), lead * scale, follow
        rows = state.rows([u, *(backend.reshape(x, (-1,)) for x in factors)], range(len(weights)))
        for i, (direction, *scalar) in zip(batch.positions, rows, strict=True):
            if i in step.gradients:
                variables = [step.weights[i], group.momenta[i]]
                direction = backend.reshape(direction, variables[0].shape)
                if not state.ran_momentum_kernels(variables, direction, *scalar):
                    state.update(Averaging(*scalar).step, variables, direction)
