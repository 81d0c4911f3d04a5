"""What every optimizer here shares: arguments, accumulation, clipping, averaging and config.

A subclass names its state in `_slots` and gives its arithmetic in `_rule`.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, ClassVar

import keras
from keras import ops

from keras_lrr import _checks
from keras_lrr.optimizers._backend import Memory, Tensor, Variable, backend
from keras_lrr.optimizers._core.clipping import clip, on_values
from keras_lrr.optimizers._core.elementwise import Elementwise
from keras_lrr.optimizers._core.exclusions import Exclusions
from keras_lrr.optimizers._core.keras_hooks import KerasOptimizer, label, state_dtype
from keras_lrr.optimizers._core.step import Rule, Step

# Keras's own arguments, which it checks loosely or not at all.
_CHECKS: dict[str, Callable[[str, Any], float]] = {
    "weight_decay": _checks.non_negative,
    "clipnorm": _checks.non_negative,
    "global_clipnorm": _checks.non_negative,
    "clipvalue": _checks.non_negative,
    "loss_scale_factor": _checks.positive,
    "ema_momentum": _checks.fraction,
    "ema_overwrite_frequency": _checks.whole,
    "gradient_accumulation_steps": functools.partial(_checks.whole, minimum=2),
}
_COMPILED_IN = (*(name for name in _CHECKS if name != "weight_decay"), "decoupled")


@dataclasses.dataclass
class _Built:
    """Held apart from the optimizer, so that Keras and checkpoints track each variable once."""

    weights: list[Variable]
    dtypes: list[str]
    decaying: frozenset[int]
    elementwise: Elementwise
    accumulators: list[Variable]
    averages: dict[int, Variable]
    compiled: dict[Hashable, Any] = dataclasses.field(default_factory=dict)


class RuleOptimizer(KerasOptimizer):
    #: The subclass's constructor arguments, each kept in an attribute of its name.
    _arguments: ClassVar[tuple[str, ...]] = ()
    #: Whether the rule changes nothing where the gradient is zero, so that rows can be skipped.
    _skips_zeros: ClassVar[bool] = False
    #: Variables of up to this many elements share packed state. It is part of the saved format.
    _largest_packed: ClassVar[float] = 4096
    #: Whether weight decay acts on the variables that follow the element-wise rule.
    _decays_elementwise: ClassVar[bool] = True
    decoupled = True

    def __init__(self, learning_rate: Any, **kwargs: Any) -> None:
        for name, check in _CHECKS.items():
            if kwargs.get(name) is not None:
                kwargs[name] = check(name, kwargs[name])
        if not callable(learning_rate):
            learning_rate = _checks.non_negative("learning_rate", learning_rate)
        exclusions = kwargs.pop("weight_decay_exclusions", {})
        super().__init__(learning_rate=learning_rate, **kwargs)
        self._exclusions = Exclusions(**exclusions)

    def _slots(self) -> dict[str, float]:
        """The name and starting value of each word of state that a weight needs."""
        raise NotImplementedError

    def _rule(self, t: Tensor, rate: Tensor) -> Rule:
        """The rule of update number `t`, without weight decay."""
        raise NotImplementedError

    def exclude_from_weight_decay(
        self, var_list: Iterable[Variable] | None = None, var_names: Iterable[str] | None = None
    ) -> None:
        """Spare variables weight decay, decoupled or not. Call it before the first step.

        Args:
            var_list: The variables.
            var_names: Regular expressions, searched for in each variable's name ("bias"). One
                that matches no name is searched for in the paths ("encoder/dense/bias").
        """
        if self.built:
            raise ValueError(
                "`exclude_from_weight_decay()` must be called before the optimizer is built."
            )
        names = [var_names] if isinstance(var_names, str) else var_names
        self._exclusions = Exclusions(var_list or (), names or ())

    def get_config(self) -> dict[str, Any]:
        config = super().get_config() | {name: getattr(self, name) for name in self._arguments}
        if any((exclusions := self._exclusions.get_config()).values()):
            config["weight_decay_exclusions"] = exclusions
        return config

    def _build_state(self, variables: list[Variable]) -> None:
        trained = {i: v for i, v in enumerate(variables) if self._follows_rule(v)}
        elementwise = self._build_matrices(trained)
        spared = self._exclusions.resolve(variables, self._key)
        if not self._decays_elementwise:
            spared |= elementwise.keys()
        self._plan = _Built(
            weights=variables,
            dtypes=list(map(state_dtype, variables)),
            decaying=frozenset(trained.keys() - spared),
            elementwise=Elementwise(self, elementwise, self._slots(), self._largest_packed),
            accumulators=self._accumulators(),
            averages=self._averages(),
        )

    def _build_matrices(self, weights: dict[int, Variable]) -> dict[int, Variable]:
        """Create the state of any weights that follow a matrix rule, and return the others."""
        return weights

    def _apply(self, gradients: list[Any], positions: tuple[int, ...]) -> None:
        plan = self._plan
        if len(set(positions)) < len(positions):
            twice = next(label(plan.weights[i]) for i in positions if positions.count(i) > 1)
            raise ValueError(f"Pass each variable once, with the sum of its gradients: {twice}")
        pairs = zip(gradients, positions, strict=True)
        gradients = [backend.as_gradient(g, plan.dtypes[i]) for g, i in pairs]
        rate = self.learning_rate
        if isinstance(rate, keras.Variable):
            rate = rate.value
        decay = self.weight_decay or 0.0
        step = functools.partial(self._take_batch, positions, bool(decay))
        settings = [getattr(self, name) for name in _COMPILED_IN + self._arguments]
        variables = [*self.variables, *plan.weights]
        key = (positions, bool(decay), len(variables), *settings)
        backend.run(step, variables, (gradients, rate, decay), plan.compiled, key)

    def _take_batch(
        self,
        positions: tuple[int, ...],
        decays: bool,
        memory: Memory,
        gradients: list[Any],
        rate: Tensor,
        decay: Tensor,
    ) -> None:
        plan, every = self._plan, self.gradient_accumulation_steps
        batches = memory[self._batch_counter()]
        t = batches // every + 1 if every else batches + 1
        if scale := self.loss_scale_factor:
            gradients = [on_values(lambda x: x / scale, g) for g in gradients]

        def update(gradients: list[Any]) -> None:
            gradients = clip(gradients, self.clipnorm, self.global_clipnorm, self.clipvalue)
            by_position = dict(zip(positions, gradients, strict=True))
            decaying = plan.decaying if decays else frozenset()
            self._update(
                Step(memory, plan.weights, by_position, t, rate, decay, decaying, self.decoupled)
            )
            self._average(memory, t)

        if every:
            self._accumulate(memory, positions, gradients, batches, update)
        else:
            update(gradients)
        memory[self._batch_counter()] = batches + 1

    def _accumulate(
        self,
        memory: Memory,
        positions: tuple[int, ...],
        gradients: list[Any],
        batches: Tensor,
        update: Callable[[list[Any]], None],
    ) -> None:
        plan, every = self._plan, self.gradient_accumulation_steps
        totals = [plan.accumulators[i] for i in positions]
        for total, gradient in zip(totals, gradients, strict=True):
            memory[total] = memory[total] + backend.dense(gradient, total.shape)

        def apply_mean() -> None:
            update([memory[total] / every for total in totals])
            for total in totals:
                memory[total] = ops.zeros(total.shape, total.dtype)

        def start_averages() -> None:
            for i, average in plan.averages.items():
                memory[average] = memory[plan.weights[i]]

        if plan.averages:
            # `fit` ends by copying the averages in, even before the first real update.
            memory.when(batches == 0, start_averages, list(plan.averages.values()))
        memory.when((batches + 1) % every == 0, apply_mean, [*self.variables, *plan.weights])

    def _update(self, step: Step) -> None:
        elementwise = self._plan.elementwise
        sparse = elementwise.split_off_sparse(step, self._skips_zeros)
        self._before_update(step)
        step.memory.fused(lambda: self._update_dense(step))
        # Outside the compiled part, which each new number of rows would compile again.
        elementwise.update_rows(step, self._rule, sparse)

    def _before_update(self, step: Step) -> None:
        """Occasional work that the update needs and that is better left uncompiled."""

    def _update_dense(self, step: Step) -> None:
        self._plan.elementwise.update(step, self._rule)

    def _average(self, memory: Memory, t: Tensor) -> None:
        pairs = [(self._plan.weights[i], average) for i, average in self._plan.averages.items()]
        if not pairs:
            return

        def blend() -> None:
            for weight, average in pairs:
                later = backend.scalar(t > 1, average.dtype)
                share = 1 - later * self.ema_momentum
                memory[average] = backend.blend(memory[average], memory[weight], share)

        def overwrite() -> None:
            for weight, average in pairs:
                memory[weight] = memory[average]

        memory.fused(blend)
        if self.ema_overwrite_frequency:
            memory.when(t % self.ema_overwrite_frequency == 0, overwrite, [w for w, _ in pairs])
