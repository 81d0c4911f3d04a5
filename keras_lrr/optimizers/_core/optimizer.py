"""The order of a step, for every optimizer here: unscale, accumulate, clip, update, average.

A subclass names its state in `_slots`, and gives its arithmetic in `_coefficients` and `_rule`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import keras
from keras import ops

from keras_lrr.optimizers._backend import State, Tensor, Variable, backend, hooks, xp
from keras_lrr.optimizers._core.clipping import clip, on_values
from keras_lrr.optimizers._core.elementwise import Elementwise
from keras_lrr.optimizers._core.saving import SavedOptimizer
from keras_lrr.optimizers._core.step import Rule, Step
from keras_lrr.optimizers._core.variables import (
    check_real,
    check_shape,
    filled,
    label,
    state_dtype,
)


@dataclasses.dataclass
class _Built:
    """Held apart from the optimizer, so that Keras and checkpoints track each variable once."""

    weights: list[Variable]
    dtypes: list[str]
    #: For each weight, the number of updates that its state has seen.
    updates: Variable
    decaying: frozenset[int]
    elementwise: Elementwise
    accumulators: list[Variable]
    averages: dict[int, Variable]


class RuleOptimizer(SavedOptimizer):
    #: Whether the rule changes nothing where the gradient is zero, so that rows can be skipped.
    _skips_zeros: ClassVar[bool] = False
    #: Variables of up to this many elements share packed state. It is part of the saved format.
    _largest_packed: ClassVar[float] = 4096
    #: Whether the update is worth compiling on a CPU, where the step around it is not compiled.
    _fused_on_cpu: ClassVar[bool] = True
    decoupled = True

    def _slots(self) -> dict[str, float]:
        """Return the name and starting value of each number of state that a weight needs."""
        raise NotImplementedError

    def _coefficients(self, step: Step, t: Tensor, rate: Tensor) -> tuple[Tensor, ...]:
        """Return the arguments of `_rule` for update number `t`, which may be a vector."""
        raise NotImplementedError

    def _rule(self, *coefficients: Tensor) -> Rule:
        """Return the element-wise rule, without weight decay."""
        raise NotImplementedError

    def _may_decay(self, variable: Variable) -> bool:
        """Return whether weight decay acts on `variable`, unless the user has excluded it."""
        return True

    def _check_variables(self, variables: list[Variable]) -> None:
        """Raise, before anything is allocated, if `variables` cannot be trained."""

    def _build_matrices(self, weights: dict[int, Variable]) -> dict[int, Variable]:
        """Create the state of any weights that follow a matrix rule, and return the others."""
        return weights

    def build(self, variables: Sequence[Variable]) -> None:
        variables = list(variables)
        if self.built:
            self._positions(variables)
            return
        backend.check_distribution()
        trained = {i: v for i, v in enumerate(variables) if self._follows_rule(v)}
        for variable in trained.values():
            check_real(variable)
        self._check_variables(variables)
        spared = self._exclusions.resolve(variables, self._key)
        super().build(variables)
        # "int" is int64 on TensorFlow, which keeps int32 variables off the GPU.
        updates = self._add_after_format_1((len(variables),), filled(0), "int", name="updates")
        elementwise = self._build_matrices(trained)
        self._plan = _Built(
            weights=variables,
            dtypes=list(map(state_dtype, variables)),
            updates=updates,
            decaying=frozenset(i for i in trained.keys() - spared if self._may_decay(trained[i])),
            elementwise=Elementwise(self, elementwise, self._slots(), self._largest_packed),
            accumulators=self._accumulators(),
            averages=self._averages(),
        )
        if keras.backend.backend() == "tensorflow":
            self._narrow_averages(variables)
        if restore := self._added.deferred_restore:
            backend.outside_graphs(restore)

    def add_variable(self, *arguments: Any, **keywords: Any) -> Variable:
        with backend.creating_state():
            return super().add_variable(*arguments, **keywords)

    def add_variable_from_reference(
        self, reference_variable: Variable, name: str | None = None, initializer: Any = "zeros"
    ) -> Variable:
        with backend.creating_state(), backend.beside(reference_variable):
            return self.add_variable(
                shape=reference_variable.shape,
                initializer=initializer,
                dtype=state_dtype(reference_variable),
                name=f"{label(reference_variable)}_{name}".replace("/", "_").replace(":", "_"),
                layout=hooks.layout_of(reference_variable),
            )

    @backend.entry_point
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        if len(grads) == 0:
            return
        if trainable_variables is None and not self.built:
            return super().apply(grads)  # Raises Keras's own error.
        variables = self._plan.weights if trainable_variables is None else list(trainable_variables)
        if len(grads) != len(variables):
            raise ValueError(
                "`grads` needs one entry for each variable. "
                f"Received: {len(grads)} gradients for {len(variables)} variables"
            )
        if not self.built:
            self.build(variables)
        grads, variables = self._pairs_for_the_rule(grads, variables)
        plan, positions = self._plan, self._positions(variables)
        if len(set(positions)) < len(positions):
            twice = next(label(plan.weights[i]) for i in positions if positions.count(i) > 1)
            raise ValueError(f"Pass each variable once, with the sum of its gradients: {twice}")
        gradients = []
        for gradient, variable, i in zip(grads, variables, positions, strict=True):
            check_shape(gradient, variable)
            gradients.append(backend.as_gradient(gradient, plan.dtypes[i]))
        rate, decay = self.learning_rate, self._current_decay()
        rate = rate.value if isinstance(rate, keras.Variable) else rate
        decays, everything = decay is not None, [*self.variables, *plan.weights]
        step = functools.partial(self._take_batch, positions, decays)
        arguments, key = (gradients, rate, decay if decays else 0.0), (positions, len(everything))
        self._compiled.traced |= backend.is_tracing(gradients)
        backend.run(step, everything, arguments, self._compiled, key)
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
        if not (self.use_ema and self.built):
            return
        updates = ops.convert_to_numpy(self._plan.updates)
        for variable, i in zip(var_list, self._positions(var_list), strict=True):
            if updates[i] and (average := self._plan.averages.get(i)) is not None:
                # A copy, since JAX's `fit` cannot donate one buffer twice.
                variable.assign(ops.cast(average.value * 1, variable.dtype))

    def _take_batch(
        self,
        positions: tuple[int, ...],
        decays: bool,
        state: State,
        gradients: list[Any],
        rate: Tensor,
        decay: Tensor,
    ) -> None:
        plan, every = self._plan, self.gradient_accumulation_steps
        batches = state[self._batch_counter()]
        if scale := self.loss_scale_factor:
            gradients = [on_values(lambda x: x / scale, g) for g in gradients]

        def update(gradients: list[Any]) -> None:
            gradients = clip(gradients, self.clipnorm, self.global_clipnorm, self.clipvalue)
            step = Step(
                state=state,
                weights=plan.weights,
                gradients=dict(zip(positions, gradients, strict=True)),
                counter=plan.updates,
                iterations=batches // every if every else batches,
                rate=rate,
                decay=decay,
                decaying=plan.decaying if decays else frozenset(),
                decoupled=self.decoupled,
            )
            self._update(step)
            self._average(step)

        if every:
            self._accumulate(state, positions, gradients, batches, update)
        else:
            update(gradients)
        state[self._batch_counter()] = batches + 1

    def _accumulate(
        self,
        state: State,
        positions: tuple[int, ...],
        gradients: list[Any],
        batches: Tensor,
        update: Callable[[list[Any]], None],
    ) -> None:
        plan, every = self._plan, self.gradient_accumulation_steps
        totals = [plan.accumulators[i] for i in positions]
        for total, gradient in zip(totals, gradients, strict=True):
            state[total] = state[total] + backend.dense(gradient, total.shape)

        def apply_mean() -> None:
            update([state[total] / every for total in totals])
            for total in totals:
                state[total] = ops.zeros(total.shape, total.dtype)

        def start_averages() -> None:
            for i, average in plan.averages.items():
                state[average] = state[plan.weights[i]]

        if plan.averages:
            # `SwapEMAWeights` may swap the averages in before the first real update.
            fresh = xp.all(state[plan.updates] == 0)
            state.when(fresh, start_averages, list(plan.averages.values()))
        state.when((batches + 1) % every == 0, apply_mean, [*self.variables, *plan.weights])

    def _update(self, step: Step) -> None:
        elementwise = self._plan.elementwise
        sparse = elementwise.split_off_sparse(step, self._skips_zeros)
        self._before_update(step)
        row_rules = elementwise.rules(
            step, functools.partial(self._all_coefficients, step), self._rule, sparse
        )

        def update_dense() -> None:
            self._update_dense(step)
            step.count()

        if self._fused_on_cpu or not backend.on_cpu():
            step.state.fused(update_dense)
        else:
            update_dense()
        # Outside the compiled part, which each new number of rows would compile again.
        for pack, rule in zip(sparse, row_rules, strict=True):
            [i] = pack.positions
            step.state.update_rows(rule, [step.weights[i], *pack.slots], step.gradients[i])

    def _before_update(self, step: Step) -> None:
        """Do occasional work that the update needs and that is better left uncompiled."""

    def _update_dense(self, step: Step) -> None:
        self._plan.elementwise.update(
            step, functools.partial(self._all_coefficients, step), self._rule
        )

    def _all_coefficients(self, step: Step, dtype: str) -> tuple[Tensor, ...]:
        t = backend.counts_as_floats(step.updates(), dtype)
        return self._coefficients(step, t, backend.scalar(step.rate, dtype))

    def _average(self, step: Step) -> None:
        state, averages = step.state, self._plan.averages
        if not averages:
            return

        def blend() -> None:
            # An average starts from the weight as its first update leaves it.
            started = state.counts(step.counter, step.iterations) > 1
            rows = state.rows([started], list(averages))
            for (i, average), [later] in zip(averages.items(), rows, strict=True):
                share = 1 - backend.scalar(later, average.dtype) * self.ema_momentum
                state[average] = backend.blend(state[average], state[step.weights[i]], share)

        def overwrite() -> None:
            for i, average in averages.items():
                state[step.weights[i]] = state[average]

        state.fused(blend)
        if every := self.ema_overwrite_frequency:
            weights = [step.weights[i] for i in averages]
            state.when((step.iterations + 1) % every == 0, overwrite, weights)
