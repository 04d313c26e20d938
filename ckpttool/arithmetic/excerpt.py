"""The values of a tensor that NumPy would print: all of a small one, and the corners of a large one."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckpttool.tensor import Array, Tensor

_THRESHOLD, _EDGE = 1000, 3  # NumPy's defaults
_MOST_VALUES = 100_000  # NumPy abridges only long axes, and a tensor may have many short ones


@dataclass(frozen=True)
class Excerpt:
    """A tensor's values, in which a long axis may be cut down to its first three items, one more, and its last three.

    That one stands for all that are left out. It lets NumPy print the array just as it would print the whole tensor.
    """

    values: Array
    is_abridged: bool

    def text(self, width: int) -> str:
        """Return the values as NumPy prints them, in lines of at most `width` characters."""
        return np.array2string(self.values, width, threshold=0 if self.is_abridged else _THRESHOLD, edgeitems=_EDGE)

    def lists(self) -> Any:
        """Return the values as nested lists, with "..." where items are left out."""

        def marked(items: Any) -> Any:
            if not isinstance(items, list):
                return items
            return ["..." if len(items) > 2 * _EDGE and at == _EDGE else marked(item) for at, item in enumerate(items)]

        return marked(self.values.tolist()) if self.is_abridged else self.values.tolist()


def excerpt_of(tensor: Tensor) -> Excerpt | None:
    """Read a tensor in one streaming pass and return its excerpt, or None if even that would be too long."""
    if tensor.is_float and not issubclass(tensor.dtype.type, np.floating):
        tensor = tensor.astype(np.dtype(np.float32))  # NumPy does not align or round bfloat16 and float8
    if tensor.size <= _THRESHOLD:
        return Excerpt(tensor.read() if tensor.size else np.empty(0, tensor.dtype), is_abridged=False)
    axes = [
        range(side) if side <= 2 * _EDGE else [*range(_EDGE + 1), *range(side - _EDGE, side)] for side in tensor.shape
    ]
    if math.prod(map(len, axes)) > _MOST_VALUES:
        return None
    positions = np.zeros(1, np.int64)
    for side, axis in zip(tensor.shape, axes, strict=True):
        positions = np.add.outer(positions * side, axis).ravel()
    pieces, start = [], 0
    for chunk in tensor.chunks():
        first, last = np.searchsorted(positions, [start, start + chunk.size])
        pieces.append(chunk[positions[first:last] - start])
        start += chunk.size
    return Excerpt(np.concatenate(pieces).reshape(list(map(len, axes))), is_abridged=True)
