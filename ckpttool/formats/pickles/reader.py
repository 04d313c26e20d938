"""Reading a pickle, or what is left of one."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np

from ckpttool.errors import DamageError
from ckpttool.formats.bounds import MALFORMED
from ckpttool.formats.pickles.budget import Budget
from ckpttool.formats.pickles.finishing import finished, finished_entry
from ckpttool.formats.pickles.machine import Machine
from ckpttool.formats.pickles.rows import TableStandIn
from ckpttool.formats.pickles.stand_ins import ArrayStandIn
from ckpttool.formats.source import Source


def read_pickle(
    source: Source,
    start: int = 0,
    end: int | None = None,
    *,
    tables: Collection[str] = (),
    integer_enums: Collection[str] = (),
    budget: Budget | None = None,
) -> tuple[Any, int]:
    """The value pickled at `start`, and the offset just past it.

    Arrays come back as lazy `Tensor`s, and in the outermost dicts a list under a key named in `tables` as a `Table`.
    The classes in `integer_enums`, given by dotted name, come back as `int`.
    """
    budget = budget or Budget()
    with source.open() as stream:
        stream.seek(start)
        try:
            value = Machine(source, stream, source.size if end is None else end, budget, tables, integer_enums).run()
            stop = stream.tell()
            budget.credit(stop - start)
            return finished(value, budget, tables), stop
        except EOFError as error:
            raise DamageError(source.path, "truncated", "the file is cut short") from error
        except MALFORMED as error:
            detail = f": {error}" if type(error) is ValueError else ""
            cause = f"the pickle is damaged at byte {stream.tell():,}{detail}"
            raise DamageError(source.path, "malformed", cause) from error


def salvage_dict(source: Source, start: int = 0, *, tables: Collection[str] = ()) -> dict[Any, Any]:
    """Of a damaged pickle of a dict, the entries that stand whole before the damage. A table may be cut short."""
    budget = Budget()
    entries: dict[Any, Any] = {}
    with source.open() as stream:
        stream.seek(start)
        machine = Machine(source, stream, source.size, budget, tables, ())
        try:
            content = machine.run()
            pairs = list(content.items()) if isinstance(content, dict) else []
        except (EOFError, DamageError, *MALFORMED):
            pairs = _whole_pairs(machine)
        budget.credit(stream.tell() - start)
        with suppress(*MALFORMED):
            for key, value in pairs:
                entries.update([finished_entry(budget.key(key), value, budget, tables, 1)])
    return entries


def _whole_pairs(machine: Machine) -> list[tuple[Any, Any]]:
    """After a failed run: the outermost dict's entries, with those that still wait on the stack to be set."""
    bottom, waiting, *_ = *machine.outer_stacks, machine.stack, []
    if not (bottom and isinstance(bottom[0], dict)):
        return []
    items = bottom[1:] or waiting
    pairs = [*bottom[0].items(), *zip(items[::2], items[1::2], strict=False)]
    # Any other value may still have been growing, unless the next key follows it.
    if pairs and len(items) % 2 == 0 and not isinstance(pairs[-1][1], ArrayStandIn | np.generic | TableStandIn):
        pairs.pop()
    return pairs
