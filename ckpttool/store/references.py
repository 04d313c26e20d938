"""`PATH@REF`: an entry of a model's history, given in place of a path."""

from collections.abc import Callable
from pathlib import Path

from ckpttool.errors import InputError
from ckpttool.store.catalog import Entry, find_entry
from ckpttool.store.locate import split_reference, unchangeable
from ckpttool.store.location import Location
from ckpttool.store.remains import find_even_if_lost


def referenced(path: Path, model: str | None, is_good: Callable[[Entry], bool]) -> Location | None:
    """The entry that `path` names, or None if it is a plain path."""
    if (reference := split_reference(path)) is None:
        return None
    base, ref = reference
    return find_entry(find_even_if_lost(base, model), ref, is_good).location


def refuse_entry(destination: Path) -> None:
    """A new folder named `model@s3` would hide that entry. Any other name with an @ in it is free."""
    try:
        is_entry = referenced(destination, None, lambda _entry: True)
    except InputError:
        return
    if is_entry:
        raise unchangeable(destination)
