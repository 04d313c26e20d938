"""Fresh values for a weight, drawn with NumPy so that a new model needs no TensorFlow."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from ckpttool.errors import InputError, suggest
from ckpttool.nn.conv_aware import convolution_aware
from ckpttool.tensor import Array, Shape

Initializer: TypeAlias = "Callable[[Shape, np.random.Generator], Array]"

_TRUNCATED_DEVIATION = 0.87962566  # of a standard normal within ±2


def zeros(shape: Shape, rng: "np.random.Generator") -> Array:
    return np.zeros(shape, np.float32)


def ones(shape: Shape, rng: "np.random.Generator") -> Array:
    return np.ones(shape, np.float32)


def constant(value: float) -> Initializer:
    return lambda shape, rng: np.full(shape, value, np.float32)


def normal(shape: Shape, rng: "np.random.Generator") -> Array:
    return rng.standard_normal(shape, np.float32)


def he_normal(shape: Shape, rng: "np.random.Generator") -> Array:
    values = normal(shape, rng)
    while (tails := np.abs(values) > 2).any():
        values[tails] = normal((int(tails.sum()),), rng)
    return values * (math.sqrt(2 / _fans(shape)[0]) / _TRUNCATED_DEVIATION)


def glorot_uniform(shape: Shape, rng: "np.random.Generator") -> Array:
    limit = math.sqrt(6 / sum(_fans(shape)))
    values = rng.random(shape, np.float32)
    values -= 0.5
    values *= 2 * limit
    return values


BY_NAME: dict[str, Initializer] = {
    "zeros": zeros,
    "ones": ones,
    "normal": normal,
    "glorot_uniform": glorot_uniform,
    "he_normal": he_normal,
    "ca": convolution_aware,
}


def resolve(initializer: "str | Initializer", shape: Shape, argument: str = "initializer") -> Initializer:
    """The function that `initializer` names. Values are drawn late, so a shape that it cannot fill is refused here."""
    if not callable(initializer):
        if str(initializer) not in BY_NAME:
            raise InputError(f"{argument} cannot be {initializer!r}. {suggest(str(initializer), BY_NAME)}")
        initializer = BY_NAME[initializer]
    if initializer is convolution_aware and (len(shape) != 4 or math.prod(shape) == 1):
        raise InputError(
            f"{argument} cannot be 'ca' for the shape {shape}: it fills kernels with four axes and several values."
        )
    return initializer


def _fans(shape: Shape) -> tuple[int, int]:
    if len(shape) < 2:
        return math.prod(shape), math.prod(shape)
    window = math.prod(shape[:-2])
    return window * shape[-2], window * shape[-1]
