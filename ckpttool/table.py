"""Rows of numbers, such as a loss history, held as one array."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from ckpttool.tensor import Array, Shape


@dataclass(frozen=True, eq=False)
class Table:
    """`values` is float64, one row an entry.

    Where rows differ in length (a fork that began to record a third loss), the short ones are padded with
    NaN and `widths` holds each row's own length.
    """

    values: Array = field(default_factory=lambda: np.empty((0, 0)))
    widths: Array | None = None

    @classmethod
    def stack(cls, blocks: Sequence[Array]) -> "Table":
        """The rows of several two-dimensional arrays, end to end."""
        return cls.gather([block.shape for block in blocks], blocks)

    @classmethod
    def gather(cls, shapes: Sequence[Shape], blocks: Iterable[Array]) -> "Table":
        """As `stack`, with one block in memory at a time."""
        counts, widths = [shape[0] for shape in shapes if shape[0]], [shape[1] for shape in shapes if shape[0]]
        values, start = np.empty((sum(counts), max(widths, default=0))), 0
        for block in filter(len, blocks):
            rows, start = values[start : start + len(block)], start + len(block)
            rows[:, : block.shape[1]], rows[:, block.shape[1] :] = block, np.nan
        return cls(values, np.repeat(np.array(widths, np.uint8), counts) if len(set(widths)) > 1 else None)

    def __len__(self) -> int:
        return len(self.values)

    def blocks(self) -> Iterator[Array]:
        """Runs of equally long rows, without padding."""
        if self.widths is None:
            yield self.values
            return
        edges = [0, *(np.flatnonzero(np.diff(self.widths)) + 1), len(self)]
        for start, stop in pairwise(edges):
            yield self.values[start:stop, : self.widths[start]]

    def extended(self, rows: Sequence[Sequence[float]]) -> "Table":
        return Table.stack([*self.blocks(), np.array(rows, np.float64)])
