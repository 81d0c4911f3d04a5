"""Saving and loading the state, and opening state of format 1.

Format 2 has all the variables of format 1, in the same order, and then a few more. It also names
what the state means, so that it is never loaded into a rule that would misread it.
"""

import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_lrr.optimizers._backend import Tensor, hooks
from keras_lrr.optimizers._core.settings import ConfiguredOptimizer

#: A count of updates that stands for `iterations`, which served every variable in format 1.
AS_ITERATIONS = -1
# A LossScaleOptimizer saves this many scalars ahead of the inner optimizer's variables.
_SCALER_VARIABLES = 4
_MEANING = "meaning"


class SavedOptimizer(ConfiguredOptimizer):
    """Its first added variable counts each variable's updates."""

    def _rule_name(self) -> str:
        """Name the rule, so that two optimizers have one name if they can share their state."""
        raise NotImplementedError

    def _values_for_format_1(self) -> list[float]:
        """Return a value for each added variable with which a run of format 1 goes on as it was."""
        return [AS_ITERATIONS]

    def _meaning(self) -> str:
        extras = {"use_ema": self.use_ema, "accumulation": self.gradient_accumulation_steps}
        return " with ".join([self._rule_name(), *(name for name, on in extras.items() if on)])

    def _check_meaning(self, saved: str) -> None:
        if saved != self._meaning():
            raise ValueError(
                f"The saved optimizer state is that of {saved}, and this optimizer is "
                f"{self._meaning()}. Use the same optimizer, or load the weights before `compile`."
            )

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        store[_MEANING] = np.frombuffer(self._meaning().encode(), "uint8")

    def load_own_variables(self, store: Any) -> None:
        keys = [str(i) for i in range(len(store.keys()) - (_MEANING in store))]
        shapes = [tuple(store[key].shape) for key in keys]
        if self._fits(shapes):
            if self.built and _MEANING in store:
                self._check_meaning(np.asarray(store[_MEANING], "uint8").tobytes().decode())
        elif not any(shapes[:_SCALER_VARIABLES]) and self._fits(shapes[_SCALER_VARIABLES:]):
            # Keras wraps us again only under the global policy, and else drops our state too.
            keys = keys[_SCALER_VARIABLES:]
            warnings.warn(
                f"Optimizer '{self.name}' was saved with loss scaling and will go on without. "
                "To keep it, set the dtype policy 'mixed_float16' before loading.",
                stacklevel=2,
            )
        else:
            # As with Keras's optimizers, the model still opens.
            reason = "it was saved with another rule, other settings or other trainable variables"
            if not self.built:
                reason = "it is not built. Call `optimizer.build(model.trainable_variables)` first"
            warnings.warn(
                f"Skipping variable loading for optimizer '{self.name}', because {reason}.",
                stacklevel=2,
            )
            return
        self._assign(len(keys), lambda i: store[keys[i]])

    def set_weights(self, weights: Sequence[Any]) -> None:
        if not (self.built and self._fits([tuple(np.shape(weight)) for weight in weights])):
            raise ValueError(
                "`set_weights` needs a built optimizer, and an array of the right shape for each "
                f"of its {len(self.variables)} variables. Received: {len(weights)} arrays"
            )
        self._assign(len(weights), weights.__getitem__)

    def _fits(self, shapes: list[tuple[int, ...]]) -> bool:
        wanted = [tuple(variable.shape) for variable in self.variables]
        return shapes in (wanted, wanted[: len(wanted) - len(self._added.variables)])

    def _assign(self, count: int, read: Callable[[int], Any]) -> None:
        for i, variable in enumerate(self.variables[:count]):
            variable.assign(read(i))
        if count < len(self.variables):
            self._assign_added(None)
        for counter in self._added.variables[:1]:
            counts, iterations = map(ops.convert_to_numpy, (counter, self.iterations))
            counter.assign(np.where(counts == AS_ITERATIONS, iterations, counts))

    def _assign_added(self, joined: Tensor | None) -> None:
        """Set the added variables from one vector, or without one for a run of format 1."""
        variables = self._added.variables
        sizes = [math.prod(variable.shape) for variable in variables]
        if joined is None:
            joined = np.repeat(self._values_for_format_1(), sizes)
        for variable, size, end in zip(variables, sizes, itertools.accumulate(sizes), strict=True):
            values = ops.cast(joined[end - size : end], variable.dtype)
            variable.assign(ops.reshape(values, variable.shape))

    # A `tf.train.Checkpoint` may be restored before the optimizer is built.

    def _checkpoint_values(self) -> dict[str, Tensor]:
        added = self._added.variables
        if hooks.private("exporting")():
            # A SavedModel has them as variables of their own, and needs only the shape here.
            added = [ops.zeros(variable.shape) for variable in added]
        parts = [ops.cast(ops.ravel(variable), "float64") for variable in added]
        joined = ops.concatenate(parts) if parts else ops.zeros((0,), "float64")
        return {_MEANING: ops.convert_to_tensor(self._meaning()), "added": joined}

    def _restore_begins(self) -> None:
        # Only a checkpoint of format 2 goes on to `_restore_values`.
        self._once_built(lambda: self._assign_added(None))

    def _restore_values(self, values: dict[str, Tensor]) -> None:
        if hooks.private("exporting")():
            return
        if hasattr(values[_MEANING], "numpy") and len(values["added"]):
            self._check_meaning(values[_MEANING].numpy().decode())
        if values["added"].shape[:1] == (0,):
            self._once_built(lambda: [v.assign(ops.zeros_like(v)) for v in self._added.variables])
        else:
            self._once_built(lambda: self._assign_added(values["added"]))

    def _once_built(self, restore: Callable[[], Any]) -> None:
        if self.built:
            restore()
        else:
            self._added.deferred_restore = restore


def _load_wrapper(original: Callable[..., None], wrapper: Any, store: Any) -> None:
    """Load only the wrapper's own variables. Keras then has those inside load theirs.

    Keras's own method would drop the loss scale of a file of format 1, which has fewer variables.
    """
    inside = list(hooks.inner_optimizers(wrapper))
    added = sum(len(each._added.variables) for each in inside if isinstance(each, SavedOptimizer))
    if len(wrapper.variables) - len(store.keys()) not in (0, added):
        return original(wrapper, store)
    inner = {id(variable) for each in inside for variable in each.variables}
    own = itertools.takewhile(lambda variable: id(variable) not in inner, wrapper.variables)
    for i, variable in enumerate(own):
        variable.assign(store[str(i)])


hooks.extend_wrappers("load_own_variables", _load_wrapper)
