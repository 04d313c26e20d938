"""`PATH@REF`: an entry of a model's history, given in place of a path."""

from collections.abc import Callable
from pathlib import Path

from ckpttool.errors import InputError
from ckpttool.store.catalog import Entry, find_entry
from ckpttool.store.entry_paths import split_reference, unchangeable
from ckpttool.store.location import Location
from ckpttool.store.remains import find_even_if_lost
from ckpttool.store.site import SIDECAR


def referenced(path: Path, model: str | None, is_good: Callable[[Entry], bool]) -> Location | None:
    """The entry that `path` names, or None if it is a plain path."""
    if (reference := split_reference(path)) is None:
        return None
    base, ref = reference
    return find_entry(find_even_if_lost(base, model), ref, is_good).location


def refuse_entry(target: Path) -> None:
    """For a path that is to be written. A new `model@s3` would hide that entry; any other name with an @ is free."""
    if _names_entry(target) or any(folder.match(f"*{SIDECAR}/history") for folder in target.absolute().parents):
        raise unchangeable(target)


def _names_entry(path: Path) -> bool:
    try:
        return referenced(path, None, lambda _entry: True) is not None
    except InputError:
        return False
