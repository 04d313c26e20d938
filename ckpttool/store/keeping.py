"""Drafting the history's next entry from the live files."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from ckpttool import limits
from ckpttool.errors import InputError
from ckpttool.formats.source import Source
from ckpttool.store import disk, entry_ids
from ckpttool.store.commit import commit
from ckpttool.store.location import Location
from ckpttool.store.manifest import Manifest
from ckpttool.store.record import Progress, Record, write_record
from ckpttool.store.site import PREVIEW, Site
from ckpttool.store.staging import Receipt, content_of, copy_of, filling, write_durably


def copy_files(
    location: Location, on_chunk: Callable[[int], object] = lambda _size: None, *, owner: Site | None = None
) -> dict[str, Receipt]:
    """Copy a model's files into the draft of the next entry in its own history, or in that of `owner`.

    These are real copies. Users copy over live files in place, which would change a hard link too.
    """
    return _draft(location, owner or location.site, {}, on_chunk, may_link=False)


def take_over_files(location: Location, known: Mapping[str, Receipt]) -> dict[str, Receipt]:
    """For files that the same commit replaces. Links cost nothing, and then are the files' only names."""
    return _draft(location, location.site, known, lambda _size: None, may_link=True)


def add_entry(site: Site, draft: Path, record: Record, drops: Iterable[str] = ()) -> str:
    """Commit a draft to the history, in place of the entries in `drops`, and give its id."""
    entry_id = next(entry_ids.unused(site))
    write_record(draft, record)
    commit(site, Manifest(site.stem, adds={f"{entry_id}-{record.reason}": draft.name}, drops=list(drops)))
    return entry_id


def preview_of(location: Location) -> bytes | None:
    """Return the picture that was saved with the model, if there is one and it can be read."""
    try:
        source = Source.at(location.site.path(PREVIEW))
        return source.read(0, min(source.size, limits.PICTURE_BYTES))
    except InputError:
        return None


def progress_of(location: Location) -> Progress:
    try:
        return Progress.of(location.read().checkpoint)
    except InputError:
        return Progress()


def _draft(
    location: Location, owner: Site, known: Mapping[str, Receipt], on_chunk: Callable[[int], object], *, may_link: bool
) -> dict[str, Receipt]:
    files, draft = location.files(), location.site.within(owner.keeping)
    receipts = {suffix: known.get(suffix, Receipt(path.stat().st_size)) for suffix, path in files.items()}
    preview = preview_of(location)
    with filling(draft, [*files, PREVIEW] if preview else files):
        to_copy = {
            suffix: path
            for suffix, path in files.items()
            if not (may_link and _has_one_name(path) and disk.link(path, draft.path(suffix)))
        }
        disk.require_space(draft.folder, sum(receipts[suffix].size for suffix in to_copy))
        for suffix, path in to_copy.items():
            receipts[suffix] = write_durably(draft.path(suffix), copy_of(path, on_chunk))
        if preview:
            write_durably(draft.path(PREVIEW), content_of(preview))
        # The options that a model inherits. They belong to the folder, so `restore` does not bring them back.
        for path in sorted(location.path.glob("*_default_options.dat")):  # none, where the path is a file
            write_durably(draft.folder / path.name, copy_of(path))
    return receipts


def _has_one_name(path: Path) -> bool:
    return not path.is_symlink() and path.stat().st_nlink == 1
