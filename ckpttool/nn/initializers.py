"""Fresh values for a weight, drawn with NumPy so that a new model needs no TensorFlow."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from ckpttool.errors import InputError, suggest
from ckpttool.tensor import Array, Shape

Initializer: TypeAlias = "Callable[[Shape, np.random.Generator], Array]"


def zeros(shape: Shape, rng: "np.random.Generator") -> Array:
    return np.zeros(shape, np.float32)


def ones(shape: Shape, rng: "np.random.Generator") -> Array:
    return np.ones(shape, np.float32)


def glorot_uniform(shape: Shape, rng: "np.random.Generator") -> Array:
    limit = math.sqrt(6 / sum(_fans(shape)))
    values = rng.random(shape, np.float32)
    values -= 0.5
    values *= 2 * limit
    return values


_BY_NAME: dict[str, Initializer] = {initializer.__name__: initializer for initializer in (zeros, ones, glorot_uniform)}


def resolve(initializer: "str | Initializer") -> Initializer:
    if callable(initializer):
        return initializer
    if initializer not in _BY_NAME:
        raise InputError(f"There is no initializer {initializer!r}. {suggest(initializer, _BY_NAME)}")
    return _BY_NAME[initializer]


def _fans(shape: Shape) -> tuple[int, int]:
    if len(shape) < 2:
        return math.prod(shape), math.prod(shape)
    window = math.prod(shape[:-2])
    return window * shape[-2], window * shape[-1]
