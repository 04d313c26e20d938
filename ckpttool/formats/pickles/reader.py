"""Reading a pickle into plain values and lazy tensors, and salvaging what is left of a damaged one."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import numpy as np

from ckpttool.errors import DamageCode, DamageError
from ckpttool.formats.bounds import MALFORMED, require_depth
from ckpttool.formats.pickles import rows
from ckpttool.formats.pickles.machine import Budget, Machine
from ckpttool.formats.pickles.rows import TableStandIn
from ckpttool.formats.pickles.stand_ins import ArrayStandIn, Span, loaded
from ckpttool.formats.source import Source
from ckpttool.tensor import Tensor


def read_pickle(
    source: Source,
    start: int = 0,
    end: int | None = None,
    *,
    tables: Collection[str] = (),
    integer_enums: Collection[str] = (),
    budget: Budget | None = None,
) -> tuple[Any, int]:
    """Read one pickle. Arrays become lazy `Tensor`s.

    Args:
        source: The file.
        start: The offset at which the pickle starts.
        end: The offset by which it must end. The default is the end of the file.
        tables: Keys whose lists of rows are read in bulk, as a `Table`. This applies only in the outermost dicts.
        integer_enums: The dotted names of enum classes to read as `int`.
        budget: The quotas to draw on, if several pickles share them or the default ones are too small.

    Returns:
        The value, and the offset just after the pickle.

    Raises:
        DamageError: The pickle is truncated or malformed, exceeds a limit, or names code.
    """
    budget = budget or Budget()
    with source.open() as stream, pickle_errors(source, stream):
        stream.seek(start)
        value = Machine(source, stream, source.size if end is None else end, budget, tables, integer_enums).run()
        stop = stream.tell()
        budget.credit(stop - start)
        return _resolve(value, budget, tables), stop


@contextmanager
def pickle_errors(source: Source, stream: BinaryIO) -> Iterator[None]:
    """Turn the errors of a `Machine` that reads `stream` into a `DamageError`."""
    try:
        yield
    except EOFError as error:
        raise DamageError(source.path, DamageCode.TRUNCATED, "the file is cut short") from error
    except MALFORMED as error:
        detail = f": {error}" if type(error) is ValueError else ""
        cause = f"the pickle is damaged at byte {stream.tell():,}{detail}"
        raise DamageError(source.path, DamageCode.MALFORMED, cause) from error


def salvage_dict(source: Source, start: int = 0, *, tables: Collection[str] = ()) -> dict[Any, Any]:
    """Return the entries of a damaged pickled dict that are complete before the damage. A table may be partial."""
    budget = Budget()
    entries: dict[Any, Any] = {}
    with source.open() as stream:
        stream.seek(start)
        machine = Machine(source, stream, source.size, budget, tables, ())
        try:
            content = machine.run()
            pairs = list(content.items()) if isinstance(content, dict) else []
        except (EOFError, DamageError, *MALFORMED):
            pairs = _complete_entries(machine)
        budget.credit(stream.tell() - start)
        with suppress(*MALFORMED):
            for key, value in pairs:
                entries.update([_resolve_entry(budget.key(key), value, budget, tables, 1)])
    return entries


def _complete_entries(machine: Machine) -> list[tuple[Any, Any]]:
    """Return the outermost dict's entries after a failed run, including those still on the stack."""
    bottom, waiting, *_ = *machine.outer_stacks, machine.stack, []
    if not (bottom and isinstance(bottom[0], dict)):
        return []
    items = bottom[1:] or waiting
    pairs = [*bottom[0].items(), *zip(items[::2], items[1::2], strict=False)]
    # Unless another key follows it, the last value may be incomplete. Keep it only if it is an array, scalar or table.
    if pairs and len(items) % 2 == 0 and not isinstance(pairs[-1][1], ArrayStandIn | np.generic | TableStandIn):
        pairs.pop()
    return pairs


def _resolve(value: Any, budget: Budget, tables: Collection[str], depth: int = 0) -> Any:
    """Replace the stand-ins in the machine's result with their values, and charge the result's size to `budget`."""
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
            return dict(_resolve_entry(key, item, budget, tables, depth + 1) for key, item in value.items())
        case list() | tuple() | set():
            require_depth(depth)
            kind = list if isinstance(value, list) else type(value)
            return kind([_resolve(item, budget, tables, depth + 1) for item in _expand_runs(value)])
    raise ValueError("it holds something that is not data")


def _resolve_entry(key: Any, value: Any, budget: Budget, tables: Collection[str], depth: int) -> tuple[Any, Any]:
    """Resolve a dict's key and value. The value becomes a `Table` if the key is in `tables`."""
    key = _resolve(key, budget, (), depth)
    if isinstance(value, list) and isinstance(key, str) and key in tables:
        budget.values.spend(len(value))
        return key, rows.table_of(value, budget.nbytes.spend)
    return key, _resolve(value, budget, (), depth)


def _expand_runs(items: Collection[Any]) -> Iterator[Any]:
    """Yield a list's items with each `Run` as single rows, for a list that was read in bulk but is not a table."""
    for item in items:
        yield from item.read().tolist() if isinstance(item, rows.Run) else (item,)
