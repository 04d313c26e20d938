"""Lists of short lists of floats, read and written in bulk.

A loss history has millions of rows, which is too many opcodes for a Python loop. But its rows are
pickled alike, byte for byte apart from the numbers, so a run of them is a strided array.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from ckpttool import limits
from ckpttool.table import Table
from ckpttool.tensor import Array, Tensor

WINDOW_BYTES = 1 << 15  # holds one of pickle's batches of 1,000 rows
_BATCH_ROWS = 10_000
_FLOAT_BYTES = 9
# EMPTY_LIST, a memo opcode or none, then MARK BINFLOAT... APPENDS or BINFLOAT APPEND.
_ROW = re.compile(rb"\](?P<memo>q.|r.{4}|\x94|)(?:\((?P<many>(?:G.{8})+)e|(?P<one>G.{8})a)", re.DOTALL)


@dataclass(frozen=True)
class Run:
    """Consecutive rows. `memo` is the first row's memo opcode with its argument; the others count on from it."""

    values: Array
    nbytes: int
    memo: bytes


class TableStandIn(list[Any]):
    """A list that is being read as a table: its items are `Run`s and single rows."""

    def finish(self) -> Table:
        blocks = [item.values if isinstance(item, Run) else _single_row(item) for item in self]
        if sum(map(len, blocks)) > limits.HISTORY_ROWS:
            raise ValueError(f"a table has more than {limits.HISTORY_ROWS:,} rows")
        if any(block.shape[1] > limits.HISTORY_COLUMNS for block in blocks):
            raise ValueError(f"a table has more than {limits.HISTORY_COLUMNS} columns")
        return Table.stack(blocks)


def match_run(window: bytes) -> Run | None:
    """The rows of one layout that `window` starts with."""
    first = _ROW.match(window)
    if first is None:
        return None
    group = "many" if first["many"] else "one"
    width = len(first[group]) // _FLOAT_BYTES
    run = _run_pattern(first["memo"][:1], len(first["memo"]), width, group == "many").match(window)
    assert run is not None
    shape, strides = (run.end() // first.end(), width), (first.end(), _FLOAT_BYTES)
    values = np.ndarray(shape, ">f8", window, first.start(group) + 1, strides)
    return Run(values.astype(np.float64), run.end(), first["memo"])


def pickled_rows(table: Table) -> Iterator[bytes]:
    """The opcodes that append the table's rows to the list on top of the stack."""
    for block in table.blocks():
        width = block.shape[1]
        template = np.frombuffer(b"](" + b"G".ljust(_FLOAT_BYTES) * width + b"e", np.uint8)
        for start in range(0, len(block), _BATCH_ROWS):
            values = block[start : start + _BATCH_ROWS]
            rows = np.tile(template, (len(values), 1))
            np.ndarray(values.shape, ">f8", rows, 3, (template.size, _FLOAT_BYTES))[...] = values
            yield b"(" + rows.tobytes() + b"e"


@cache
def _run_pattern(memo_opcode: bytes, memo_bytes: int, width: int, marked: bool) -> re.Pattern[bytes]:
    memo = re.escape(memo_opcode) + b"." * (memo_bytes - 1)
    floats = rb"G.{8}" * width
    return re.compile(rb"(?:\]%b%b)++" % (memo, rb"\(%be" % floats if marked else floats + b"a"), re.DOTALL)


def _single_row(row: Any) -> Array:
    tensor = getattr(row, "tensor", row)
    if isinstance(tensor, Tensor) and tensor.size <= limits.HISTORY_COLUMNS:
        return tensor.read().astype(np.float64).reshape(1, -1)
    items = row if isinstance(row, list | tuple) else [row]
    if not all(isinstance(item, int | float | np.integer | np.floating) for item in items):
        raise ValueError("a table holds something other than numbers")
    return np.array([items], np.float64)
