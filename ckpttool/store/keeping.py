"""Drafting the history's next entry from the live files."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from ckpttool.errors import InputError
from ckpttool.store import disk, entry_ids
from ckpttool.store.commit import commit
from ckpttool.store.location import Location
from ckpttool.store.manifest import Manifest
from ckpttool.store.record import Progress, Record, write_record
from ckpttool.store.site import Site
from ckpttool.store.staging import Receipt, copy_of, filling, write_durably


def copy_files(location: Location, on_chunk: Callable[[int], object]) -> dict[str, Receipt]:
    """For files that stay live. Users copy over those in place, which would change a link too."""
    return _draft(location, {}, on_chunk, may_link=False)


def take_over_files(location: Location, known: Mapping[str, Receipt]) -> dict[str, Receipt]:
    """For files that the same commit replaces. Links cost nothing, and then are the files' only names."""
    return _draft(location, known, lambda _size: None, may_link=True)


def add_entry(site: Site, draft: Path, record: Record, drops: Iterable[str] = ()) -> str:
    """Commit a draft to the history, in place of the entries in `drops`, and give its id."""
    entry_id = next(entry_ids.unused(site))
    write_record(draft, record)
    commit(site, Manifest(site.stem, adds={f"{entry_id}-{record.reason}": draft.name}, drops=list(drops)))
    return entry_id


def progress_of(location: Location) -> Progress:
    try:
        return Progress.of(location.read().checkpoint)
    except InputError:
        return Progress()


def _draft(
    location: Location, known: Mapping[str, Receipt], on_chunk: Callable[[int], object], *, may_link: bool
) -> dict[str, Receipt]:
    files, draft = location.files(), location.site.within(location.site.keeping)
    receipts = {suffix: known.get(suffix, Receipt(path.stat().st_size)) for suffix, path in files.items()}
    with filling(draft, files):
        to_copy = {
            suffix: path
            for suffix, path in files.items()
            if not (may_link and _has_one_name(path) and disk.link(path, draft.path(suffix)))
        }
        disk.require_space(draft.folder, sum(receipts[suffix].size for suffix in to_copy))
        for suffix, path in to_copy.items():
            receipts[suffix] = write_durably(draft.path(suffix), copy_of(path, on_chunk))
        # The options that a model inherits. They belong to the folder, so `restore` does not bring them back.
        for path in sorted(location.path.glob("*_default_options.dat")):  # none, where the path is a file
            write_durably(draft.folder / path.name, copy_of(path))
    return receipts


def _has_one_name(path: Path) -> bool:
    return not path.is_symlink() and path.stat().st_nlink == 1
