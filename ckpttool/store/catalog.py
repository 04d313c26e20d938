"""Every earlier state of a checkpoint, whether ckpt or DeepFaceLab kept it, and the names that users give them."""

import heapq
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from ckpttool.errors import InputError
from ckpttool.store import history
from ckpttool.store.consistency import undisturbed
from ckpttool.store.locate import find
from ckpttool.store.location import Location
from ckpttool.store.model_folder import ModelFolder
from ckpttool.store.record import read_record
from ckpttool.store.single_files import SingleFile
from ckpttool.store.site import Site
from ckpttool.text import some_of

LAST_GOOD = "last-good"
AUTOBACKUP = "autobackup"
UNKNOWN = "unknown"


@dataclass(frozen=True)
class Entry:
    id: str
    location: Location
    reason: str
    """Why it was kept: as its record says, `AUTOBACKUP`, or `UNKNOWN` where the record cannot be read."""
    time: datetime
    """When it was kept."""
    nbytes: int
    iteration: int | None = None
    loss: float | None = None
    label: str | None = None
    owner: Location | None = field(default=None, compare=False, repr=False)
    """The model in whose history it is."""

    @property
    def path(self) -> Path:
        return self.location.site.folder


def entries_of(location: Location) -> list[Entry]:
    """Newest first. Reads only records and summaries, so an autobackup has no loss here."""
    return undisturbed(location.site, lambda: _entries(location))


def _entries(location: Location) -> list[Entry]:
    kept = [_entry(location, entry_id, folder) for entry_id, folder in reversed(history.by_id(location.site).items())]
    backups = [_autobackup(location, folder) for folder in _newest_first(location.backups())]
    entries = heapq.merge(kept, backups, key=lambda entry: entry.time, reverse=True)
    return [replace(entry, owner=location) for entry in entries]


def find_entry(location: Location, ref: str, is_good: Callable[[Entry], bool]) -> Entry:
    """`ref` is an id, a label, an iteration or `last-good`, in this order. Of several, the newest good one wins."""
    entries = entries_of(location)
    if not entries:
        raise InputError(f"{location.path}: this model has no history yet. `ckpt snapshot` starts one.")
    if ref == LAST_GOOD:
        if good := next(filter(is_good, entries), None):
            return good
        raise InputError(f"{location.path}: no entry of its history is healthy. `ckpt repair` may still help.")
    digits = re.sub("[,_]", "", ref).lstrip("0")
    matches = (
        [entry for entry in entries if entry.id == ref]
        or [entry for entry in entries if entry.label == ref]
        or [entry for entry in entries if entry.iteration and str(entry.iteration) == digits]
    )
    if not matches:
        ids = some_of([entry.id for entry in entries], 5)
        raise InputError(f"{location.path}: its history has no id, label or iteration {ref!r}. `ckpt log` shows {ids}.")
    return matches[0] if len(matches) == 1 else next(filter(is_good, matches), matches[0])


def entry_by_id(location: Location, entry_id: str) -> Entry:
    return _entry(location, entry_id, history.by_id(location.site)[entry_id])


def moved(location: Location, site: Site) -> Location:
    """A location of the same kind at another site."""
    return replace(location, site=site, link=None) if isinstance(location, SingleFile) else replace(location, site=site)


def _entry(location: Location, entry_id: str, folder: Path) -> Entry:
    if (record := read_record(folder)) is None:
        return _unrecorded(location, entry_id, folder, UNKNOWN)
    copy, progress = moved(location, Site(folder, record.stem)), record.progress
    nbytes = sum(receipt.size for receipt in record.files.values())
    return Entry(entry_id, copy, record.reason, record.time, nbytes, progress.iteration, progress.loss, record.label)


def _autobackup(location: Location, folder: Path) -> Entry:
    entry = _unrecorded(location, f"auto-{folder.name}", folder, AUTOBACKUP)
    with suppress(ValueError, OverflowError, OSError):  # the MVE fork's names are local times, and survive copying
        return replace(entry, time=datetime.strptime(folder.name.partition("_")[0], "%Y%m%dT%H%M%S").astimezone(UTC))
    return entry


def _unrecorded(location: Location, entry_id: str, folder: Path, reason: str) -> Entry:
    copy, iteration, stamps = moved(location, location.site.within(folder)), None, {}
    with suppress(InputError):
        # Renaming a model does not rename the files inside its copies.
        copy = copy if copy.files() else find(folder)
        stamps = copy.stamps()
        if isinstance(copy, ModelFolder):
            iteration = copy.read_summary().iteration or copy.read_state().iteration
    seconds = max([0, *(modified / 1e9 for _, modified in stamps.values())])  # Windows converts no time before 1970
    nbytes = sum(size for size, _ in stamps.values())
    return Entry(entry_id, copy, reason, datetime.fromtimestamp(seconds, UTC), nbytes, iteration)


def _newest_first(folders: list[Path]) -> list[Path]:
    """DeepFaceLab counts its backups up from the newest, and the MVE fork names them by their time."""
    numbered = sorted(folder for folder in folders if folder.name.isdigit())
    return sorted(set(folders) - set(numbered), reverse=True) + numbered
