"""Factors on the rate. `xp` is NumPy or TensorFlow, so that a reported rate comes from the same lines as a used one."""

import math
from collections.abc import Callable
from typing import Any

DECAYS: dict[str, Callable[[Any, float, Any], Any]] = {
    "exponential": lambda xp, rate, periods: rate**periods,
    "natural_exp": lambda xp, rate, periods: xp.exp(-rate * periods),
    "inverse_time": lambda xp, rate, periods: 1 / (1 + rate * periods),
}


def cosine(xp: Any, count: Any, period: int) -> Any:
    return (1 + xp.cos(count * (2 * math.pi / period))) / 2
