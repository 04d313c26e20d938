"""Checks of a layer's arguments. Each gives the value back, or refuses it by the argument's name."""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np

from ckpttool.errors import InputError
from ckpttool.tensor import DType


def refusal(argument: str, value: object, expected: str) -> InputError:
    return InputError(f"{argument} must be {expected}, not {value!r}.")


def integer(argument: str, value: Any, least: int = 1, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= (most or np.inf):
        raise refusal(argument, value, f"one integer from {least} " + (f"to {most}" if most else "up"))
    return int(value)


def positive(argument: str, value: Any) -> float:
    return _number(argument, value, "a number above 0", lambda number: 0 < number < np.inf)


def fraction(argument: str, value: Any) -> float:
    return _number(argument, value, "a number from 0 to 1", lambda number: 0 <= number <= 1)


def flag(argument: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise refusal(argument, value, "True or False")
    return bool(value)


def float_dtype(value: Any) -> DType:
    """Takes a name, or a dtype of NumPy or TensorFlow."""
    name = getattr(value, "name", getattr(value, "__name__", value))
    if name not in ("float32", "float16"):
        raise refusal("dtype", value, "float32 or float16")
    return np.dtype(str(name))


def _number(argument: str, value: Any, expected: str, accepts: Callable[[float], bool]) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not accepts(float(value)):
        raise refusal(argument, value, expected)
    return float(value)
