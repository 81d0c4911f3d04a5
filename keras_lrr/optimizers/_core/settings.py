"""An optimizer's settings: their checks, what may change later, and the config."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import keras

from keras_lrr import _checks
from keras_lrr.optimizers._backend import Tensor, Variable
from keras_lrr.optimizers._backend.hooks import HookedOptimizer
from keras_lrr.optimizers._core.exclusions import Exclusions

Check = Callable[[str, Any], Any]
Schedule = keras.optimizers.schedules.LearningRateSchedule


def _decay(name: str, value: Any) -> Any:
    if _checks.is_variable(value):
        _checks.non_negative(name, keras.ops.convert_to_numpy(value))
        return value
    return value if callable(value) else _checks.non_negative(name, value)


# Keras's own arguments, which it checks loosely or not at all.
_BASE: dict[str, Check] = {
    "weight_decay": _checks.optional(_decay),
    "clipnorm": _checks.optional(_checks.non_negative),
    "global_clipnorm": _checks.optional(_checks.non_negative),
    "clipvalue": _checks.optional(_checks.non_negative),
    "loss_scale_factor": _checks.optional(_checks.positive),
    "use_ema": _checks.flag,
    "ema_momentum": _checks.fraction,
    "ema_overwrite_frequency": _checks.optional(_checks.whole),
    "gradient_accumulation_steps": _checks.optional(functools.partial(_checks.whole, minimum=2)),
}


class _Compiled(dict):
    """The steps that a backend has compiled, and whether one is part of a caller's function."""

    traced = False


class ConfiguredOptimizer(HookedOptimizer):
    #: The subclass's constructor arguments with their checks. Each is kept in an attribute.
    _arguments: ClassVar[dict[str, Check]] = {}
    #: The settings that decide which state there is or what it means.
    _fixed_by_build: ClassVar[tuple[str, ...]] = ("use_ema", "gradient_accumulation_steps")

    def __init__(self, learning_rate: Any, **kwargs: Any) -> None:
        kwargs |= {name: _BASE[name](name, kwargs[name]) for name in _BASE.keys() & kwargs.keys()}
        if not callable(learning_rate):
            learning_rate = _checks.non_negative("learning_rate", learning_rate)
        exclusions = kwargs.pop("weight_decay_exclusions", {})
        object.__setattr__(self, "_compiled", _Compiled())
        super().__init__(learning_rate=learning_rate, **kwargs)
        self._exclusions = Exclusions(**exclusions)
        if isinstance(self.weight_decay, keras.Variable):
            # JAX passes only the optimizer's own variables to a compiled step.
            self._track_variable(self.weight_decay)

    def __setattr__(self, name: str, value: Any) -> None:
        if check := self._arguments.get(name) or _BASE.get(name):
            value = check(name, value)
            if getattr(self, "built", False):
                self._check_change(name, getattr(self, name), value)
        super().__setattr__(name, value)

    def _check_change(self, name: str, old: Any, new: Any) -> None:
        """Raise unless the next step can use the new value."""
        has_variable = _checks.is_variable(old) or _checks.is_variable(new)
        if old is new or (not has_variable and old == new):
            return
        if has_variable or name in self._fixed_by_build or self._changes_state(name, old, new):
            reason = "the optimizer's state was built for the old value"
        elif self._compiled.traced:
            reason = "the old value is compiled into the training step"
        else:
            return self._compiled.clear()
        advice = "Make a new optimizer"
        if name == "weight_decay":
            advice += " with a schedule, or with a `keras.Variable` to `assign` to"
        raise ValueError(
            f"`{name}` cannot be changed now, because {reason}. {advice}. Received: {name}={new!r}"
        )

    def _changes_state(self, name: str, old: Any, new: Any) -> bool:
        """Return whether this particular change needs other state."""
        return False

    def _current_decay(self) -> Tensor | None:
        decay = self.weight_decay
        if isinstance(decay, Schedule):
            return decay(self._batch_counter())
        if _checks.is_variable(decay):
            return keras.ops.convert_to_tensor(decay)
        return decay() if callable(decay) else decay or None

    def exclude_from_weight_decay(
        self, var_list: Iterable[Variable] | None = None, var_names: Iterable[str] | None = None
    ) -> None:
        """Spare variables weight decay of any kind. Call it before the first step.

        The exclusions are saved in a `.keras` file.

        Args:
            var_list: The variables.
            var_names: Regular expressions, searched for in each variable's name ("bias"). One
                that matches no name is searched for in the paths ("encoder/dense/bias"). Each
                alternative of "a|b" counts on its own, and one that matches nothing gives a
                warning.
        """
        if self.built:
            raise ValueError(
                "`exclude_from_weight_decay()` must be called before the optimizer is built."
            )
        names = [var_names] if isinstance(var_names, str) else var_names
        self._exclusions = Exclusions(var_list or (), names or ())

    def get_config(self) -> dict[str, Any]:
        config = super().get_config() | {name: getattr(self, name) for name in self._arguments}
        if _checks.is_variable(decay := self.weight_decay):
            value = float(keras.ops.convert_to_numpy(decay))
            # Only Keras's kind of variable is among the optimizer's own.
            config["weight_decay"] = (
                {"variable": value} if isinstance(decay, keras.Variable) else value
            )
        elif callable(decay):
            config["weight_decay"] = keras.saving.serialize_keras_object(decay)
        if any((exclusions := self._exclusions.get_config()).values()):
            config["weight_decay_exclusions"] = exclusions
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        if isinstance(decay := config.get("weight_decay"), dict):
            if "variable" in decay:
                decay = keras.Variable(decay["variable"], trainable=False, name="weight_decay")
            else:
                decay = keras.saving.deserialize_keras_object(decay, custom_objects)
            config = config | {"weight_decay": decay}
        return super().from_config(dict(config), custom_objects)
