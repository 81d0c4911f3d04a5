"""Argument checks. Each returns a plain Python value, so that configs serialize."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import keras
import numpy as np


def is_variable(value: Any) -> bool:
    return hasattr(value, "assign")


def optional(check: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    """Return a check that also lets None pass."""
    return lambda name, value: None if value is None else check(name, value)


def _number(name: str, value: Any, wanted: str, accepts: Callable[[float], bool]) -> float:
    plain = value
    # A variable is refused, because later assignments to it would be ignored.
    if getattr(value, "shape", None) == () and not is_variable(value):
        plain = keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else value
        plain = np.asarray(plain).item()
    is_number = isinstance(plain, numbers.Real) and not isinstance(plain, bool)
    if not (is_number and math.isfinite(plain) and accepts(float(plain))):
        raise ValueError(f"`{name}` must be {wanted}. Received: {name}={value!r}")
    return float(plain)


def positive(name: str, value: Any) -> float:
    return _number(name, value, "a finite number above 0", lambda x: x > 0)


def non_negative(name: str, value: Any) -> float:
    return _number(name, value, "a finite number, 0 or more", lambda x: x >= 0)


def fraction(name: str, value: Any) -> float:
    return _number(name, value, "a number from 0 to 1", lambda x: 0 <= x <= 1)


def beta(name: str, value: Any) -> float:
    return _number(name, value, "at least 0 and below 1", lambda x: 0 <= x < 1)


def epsilon(name: str, value: Any) -> float:
    # Below the smallest normal float32 it is flushed to zero, and a zero gradient gives 0/0.
    wanted = "a finite number above 0 that float32 can hold (1.2e-38 or more)"
    return _number(name, value, wanted, lambda x: x >= float(np.finfo("float32").tiny))


def whole(name: str, value: Any, minimum: int = 1) -> int:
    wanted = f"a whole number, {minimum} or more"
    value = value.numpy() if is_variable(value) else value
    return int(_number(name, value, wanted, lambda x: x >= minimum and x.is_integer()))


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(f"`{name}` must be True or False. Received: {name}={value!r}")
    return bool(value)
