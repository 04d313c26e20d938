"""The values that a pickle may refer to again."""

import bisect
from collections.abc import Callable
from typing import Any

from ckpttool import limits
from ckpttool.formats.bounds import require_at_most


class Memo:
    def __init__(self) -> None:
        self.values: dict[int, Any] = {}
        self.size = 0
        self._ranges: list[tuple[range, Callable[[int], Any]]] = []

    def put(self, index: int, value: Any) -> None:
        require_at_most(index, limits.PICKLE_MEMO_INDEX, "for a memo index")
        self.size += index not in self.values
        self.values[index] = value

    def put_range(self, first: int, count: int, fetch: Callable[[int], Any]) -> None:
        """The entries of rows that were passed over in bulk. `fetch` counts them from 0."""
        self._ranges.append((range(first, first + count), fetch))
        self.size += count

    def get(self, index: int) -> Any:
        if index not in self.values:
            indices, fetch = self._ranges[bisect.bisect(self._ranges, index, key=lambda entry: entry[0].start) - 1]
            if index not in indices:
                raise KeyError(index)
            self.values[index] = fetch(index - indices.start)
        return self.values[index]
