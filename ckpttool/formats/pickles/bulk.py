"""Passing over the rows of a table many at a time."""

import pickle
from typing import Any, BinaryIO

from ckpttool.formats.bounds import Allowance
from ckpttool.formats.pickles import rows
from ckpttool.formats.pickles.memo import Memo
from ckpttool.formats.pickles.stand_ins import DTypeStandIn, scalar
from ckpttool.tensor import DType


class BulkReader:
    """Takes over just after a row's first opcode. The runs that it gives are read from `stream` later."""

    def __init__(self, stream: BinaryIO, memo: Memo, steps: Allowance) -> None:
        self.stream, self.memo, self.steps = stream, memo, steps

    def run(self) -> rows.Run | None:
        """The row that has just been opened, with all that follow in the same layout."""
        start, window = self._window(pickle.EMPTY_LIST)
        layout = rows.Layout.of(window, self._scalar_type)
        if layout is None:
            return None
        count, stride = rows.repeats(window, layout.sample, layout.mask), len(layout.sample)
        self.stream.seek(start + count * stride)

        def fetch(number: int) -> Any:
            self.steps.spend(rows.RUN_STEPS)
            row, entry = divmod(number, len(layout.memo))
            return layout.memoized(self._read(start + row * stride, stride), entry)

        if layout.memo:
            put = window[layout.memo[0]]
            first = self.memo.size if put == pickle.MEMOIZE else rows.memo_index(put)
            self.memo.put_range(first, count * len(layout.memo), fetch)
        return rows.Run(count, len(layout.columns), lambda: layout.values(self._read(start, count * stride)))

    def repetitions(self, row: list[Any], reference: bytes) -> rows.Run:
        """The row that `reference` has just named, as often as it stands there. `[row] * n` is pickled so."""
        start, window = self._window(reference)
        count = rows.repeats(window, reference, b"\xff" * len(reference))
        self.stream.seek(start + count * len(reference))
        return rows.repeated(row, count)

    def _window(self, taken: bytes) -> tuple[int, bytes]:
        self.steps.spend(rows.RUN_STEPS)
        start = self.stream.tell() - len(taken)
        return start, self._read(start, rows.WINDOW_BYTES)

    def _read(self, offset: int, length: int) -> bytes:
        position = self.stream.tell()
        self.stream.seek(offset)
        data = self.stream.read(length)
        self.stream.seek(position)
        return data

    def _scalar_type(self, function: int, argument: int) -> DType | None:
        dtype = self.memo.values.get(argument)
        is_float = isinstance(dtype, DTypeStandIn) and dtype.dtype.kind == "f"
        return dtype.dtype if dtype and is_float and self.memo.values.get(function) is scalar else None
