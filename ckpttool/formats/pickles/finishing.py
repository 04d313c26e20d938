"""From what the machine has built, with its stand-ins and shared references, to a tree of plain values."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from ckpttool.formats.bounds import require_depth
from ckpttool.formats.pickles import rows
from ckpttool.formats.pickles.budget import Budget
from ckpttool.formats.pickles.payloads import Span, loaded
from ckpttool.formats.pickles.stand_ins import ArrayStandIn
from ckpttool.tensor import Tensor


def finished(value: Any, budget: Budget, tables: Collection[str], depth: int = 0) -> Any:
    """`tables` are keys of the outermost dicts."""
    budget.values.spend()
    match value:
        case float() | None:
            return value
        case int():
            budget.nbytes.spend(value.bit_length() // 8)
            return value
        case str() | bytes() | Span():
            length = value.length if isinstance(value, Span) else len(value)
            budget.nbytes.spend(length)
            budget.text.spend(length)
            return loaded(value)
        case ArrayStandIn(tensor=Tensor() as tensor) | (Tensor() as tensor):
            budget.nbytes.spend(tensor.nbytes)
            return tensor
        case np.generic():
            return value
        case dict():
            require_depth(depth)
            return dict(finished_entry(key, item, budget, tables, depth + 1) for key, item in value.items())
        case list() | tuple() | set():
            require_depth(depth)
            kind = list if isinstance(value, list) else type(value)
            return kind([finished(item, budget, tables, depth + 1) for item in _unfolded(value)])
    raise ValueError("it holds something that is not data")


def finished_entry(key: Any, value: Any, budget: Budget, tables: Collection[str], depth: int) -> tuple[Any, Any]:
    key = finished(key, budget, (), depth)
    if isinstance(value, list) and isinstance(key, str) and key in tables:
        budget.values.spend(len(value))
        return key, rows.table_of(value, budget.nbytes.spend)
    return key, finished(value, budget, (), depth)


def _unfolded(items: Collection[Any]) -> Iterator[Any]:
    """A list that was read in bulk may turn out to be no table."""
    for item in items:
        yield from item.read().tolist() if isinstance(item, rows.Run) else (item,)
