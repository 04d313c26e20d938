"""Values of fewer than 8 bits. In a file they stand end to end, lowest bit first; in memory each has a byte."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ckpttool.tensor import Array, Tensor


def packed(tensor: Tensor) -> Iterable[Array]:
    """The chunks as they are stored."""
    return _regrouped(tensor.chunks(), tensor.bits, 8) if tensor.bits < 8 else tensor.chunks()


def unpacked(stored: Tensor) -> Tensor:
    """Give each value a byte of its own, in a tensor whose chunks are the stored bytes."""
    if stored.bits >= 8:
        return stored
    return replace(stored, chunks=lambda: (c.view(stored.dtype) for c in _regrouped(stored.chunks(), 8, stored.bits)))


def _regrouped(chunks: Iterable[Array], old: int, new: int) -> Iterator[Array]:
    """The same bits, `new` of them to a byte in place of `old`."""
    group = math.lcm(old, new) // old
    left_over = np.empty(0, np.uint8)
    for chunk in chunks:
        data = np.concatenate([left_over, chunk.view(np.uint8)])
        data, left_over = np.split(data, [data.size - data.size % group])
        words = np.zeros(data.size // group, np.uint32)
        for place in range(group):
            words |= data[place::group].astype(np.uint32) << place * old
        values = [(words >> shift & 2**new - 1).astype(np.uint8) for shift in range(0, group * old, new)]
        yield np.stack(values, axis=1).reshape(-1)
