"""The whole loss history of a model in training, for another thread to read while it grows."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ckpttool.checkpoint import Table
from ckpttool.tensor import Array


@dataclass(frozen=True, order=True)
class Mark:
    """An iteration that stands out on a loss curve. A "change" is the first one with other options or data."""

    iteration: int
    kind: Literal["save", "change", "collapse"]


@dataclass(frozen=True)
class LossHistory:
    """The losses of every iteration up to one moment. It shares the model's memory, and later steps do not change it.

    Attributes:
        names: The name of each column.
        last: The iteration of the last row.
        stored: The older rows. They may have other columns than `names`, if a fork of DeepFaceLab trained them.
        recent: The rows since then.
    """

    names: tuple[str, ...]
    last: int
    stored: Table
    recent: Array

    def __len__(self) -> int:
        return len(self.stored) + len(self.recent)

    @property
    def first(self) -> int:
        """The iteration of the first row. It is below 1 if the model's iteration count was set back."""
        return self.last - len(self) + 1

    def rows(self, first: int, last: int) -> Array:
        """Return the rows that there are of these iterations, inclusive, with a column for each of `names`.

        A loss that was not recorded is NaN. Rows are copied only if the range includes both older and recent ones.
        """
        start, stop, width = max(first - self.first, 0), max(last - self.first + 1, 0), len(self.names)
        older = self.stored.values[start:stop, :width]
        recent = self.recent[max(start - len(self.stored), 0) : max(stop - len(self.stored), 0)]
        if not len(older):
            return recent
        if older.shape[1] < width:
            older = np.pad(older, [(0, 0), (0, width - older.shape[1])], constant_values=np.nan)
        return np.concatenate([older, recent]) if len(recent) else older
