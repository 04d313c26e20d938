"""Rows of numbers, such as a loss history, held as one array."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from ckpttool.tensor import Array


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
        blocks = [block for block in blocks if len(block)]
        widths = [block.shape[1] for block in blocks]
        if not blocks:
            return cls()
        if len(set(widths)) == 1:
            return cls(np.concatenate(blocks, dtype=np.float64))
        padded = [
            np.pad(block, [(0, 0), (0, max(widths) - block.shape[1])], constant_values=np.nan) for block in blocks
        ]
        row_widths = np.repeat(np.array(widths, np.uint8), [len(block) for block in blocks])
        return cls(np.concatenate(padded, dtype=np.float64), row_widths)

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
