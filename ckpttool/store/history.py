"""A checkpoint's history: listing its earlier states, finding one by reference, and adding and dropping them.

Each entry is a folder with a complete copy, which any command can open. It also holds a *record*: a JSON file with
the entry's reason, time, label, iteration, loss and file digests. DeepFaceLab's autobackups are listed as entries too,
but are not changed here. They have no record, so their iteration comes from the *summary*, the `summary.txt` that
DeepFaceLab writes beside a model. MVE is a fork of DeepFaceLab, which names its autobackups differently.
"""

import heapq
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from ckpttool.errors import DamageCode, DamageError, InputError
from ckpttool.formats.source import read_errors
from ckpttool.store.locations import locations_at
from ckpttool.store.locations.location import Location, read_consistently
from ckpttool.store.transaction import disk, entry_folders
from ckpttool.store.transaction.commit import commit, pending_manifest
from ckpttool.store.transaction.entry_folders import (
    EntryRecord,
    StoredScore,
    TrainingProgress,
    read_record,
    write_record,
)
from ckpttool.store.transaction.manifest import Manifest, is_published
from ckpttool.store.transaction.prefix import PREVIEW, Prefix
from ckpttool.store.transaction.recovery import transaction
from ckpttool.store.transaction.staging import FileDigest, content_of, copy_of, durable_folders, write_durably
from ckpttool.text import some_of

LAST_GOOD = "last-good"
AUTOBACKUP = "autobackup"
UNKNOWN = "unknown"
BEST = "best"
"""Both the reason and the label of the entry with a model's best score on held-out data."""

_LABEL_CHARACTERS = 200


@dataclass(frozen=True)
class Entry:
    """One earlier state in a model's history.

    Attributes:
        id: Names it in `restore` and in `PATH@REF`: "s7" for one of ckpt's own, "auto-01" for an autobackup.
        reason: Why it was kept, such as "snapshot", "replaced" or "autobackup". "unknown" if its record is unreadable.
        time: When it was kept, in UTC.
        nbytes: The size of its files.
        iteration: The model's iteration, if known.
        loss: The mean loss over its last iterations, if known.
        label: The label given to the snapshot, if any. `prune` never drops a labelled entry.
    """

    id: str
    location: Location
    reason: str
    time: datetime
    nbytes: int
    iteration: int | None = None
    loss: float | None = None
    label: str | None = None
    score: StoredScore | None = None
    """Its score on held-out data, if it was kept for that."""
    owner: Location | None = field(default=None, compare=False, repr=False)
    """The model in whose history it is."""

    @property
    def path(self) -> Path:
        """The folder that holds the copy."""
        return self.location.prefix.folder


# Reading the history


def list_entries(location: Location) -> list[Entry]:
    """Return the history, newest first. Only records and summaries are read, so autobackups have no `loss`."""

    def read() -> list[Entry]:
        folders = reversed(_folders_by_id(location.prefix).items())
        own = [_entry(location, entry_id, folder) for entry_id, folder in folders]
        backups = [_autobackup(location, folder) for folder in _newest_first(location.autobackups())]
        entries = heapq.merge(own, backups, key=lambda entry: entry.time, reverse=True)
        return [replace(entry, owner=location) for entry in entries]

    return read_consistently(location.prefix, read)


def has_history(location: Location) -> bool:
    """Return whether there is any entry, or an interrupted save, to go back to."""
    return bool(_folders_by_id(location.prefix) or location.autobackups()) or is_published(location.prefix)


def find_entry(location: Location, ref: str, is_healthy: Callable[[Entry], bool]) -> Entry:
    """Return the entry that `ref` names: `last-good`, or else an id, a label or an iteration, tried in this order.

    If several entries match, the newest healthy one wins.
    """
    entries = list_entries(location)
    if not entries:
        raise InputError(f"{location.path}: this model has no history yet. `ckpt snapshot` starts one.")
    if ref == LAST_GOOD:
        if healthy := next(filter(is_healthy, entries), None):
            return healthy
        raise InputError(f"{location.path}: no entry of its history is healthy. `ckpt repair` may still help.")
    if not (matches := entries_named(entries, ref)):
        ids = some_of([entry.id for entry in entries], 5)
        raise InputError(f"{location.path}: its history has no id, label or iteration {ref!r}. `ckpt log` shows {ids}.")
    return matches[0] if len(matches) == 1 else next(filter(is_healthy, matches), matches[0])


def entries_named(entries: list[Entry], ref: str) -> list[Entry]:
    """Return the entries with this id, or else this label, or else this iteration.

    A label that a user gave comes before the same one on a best save.
    """
    digits = re.sub("[,_]", "", ref).lstrip("0")
    return (
        [entry for entry in entries if entry.id == ref]
        or [entry for entry in entries if entry.label == ref and entry.reason != BEST]
        or [entry for entry in entries if entry.label == ref]
        or [entry for entry in entries if entry.iteration and str(entry.iteration) == digits]
    )


def best_entry(location: Location, conditions: str) -> Entry | None:
    """Return the entry that was kept for the best score under these conditions, if there is one."""
    return next((each for each in list_entries(location) if each.score and each.score.conditions == conditions), None)


def check_label(label: str) -> None:
    """Refuse a label that is blank, too long, or that `find_entry` would take for something else."""
    if not label.strip() or len(label) > _LABEL_CHARACTERS:
        raise InputError(f"A label has 1 to {_LABEL_CHARACTERS} characters. Choose another.")
    if label == LAST_GOOD or entry_folders.ID.fullmatch(label):
        raise InputError(
            f"The label {label!r} is reserved, as it reads as an entry's id or {LAST_GOOD}. Choose another."
        )


def changes_since_copied(entry: Entry) -> Iterator[DamageError]:
    """Yield an error for each of an entry's files that does not match the digest taken when it was copied."""
    if (record := read_record(entry.path)) is None:
        return
    for suffix, digest in record.files.items():
        if not digest.matches(path := entry.location.prefix.path(suffix)):
            cause = "the file has changed since it was kept" if path.exists() else "the file is missing"
            yield DamageError(path, DamageCode.CHECKSUM, cause)


def progress_of(location: Location) -> TrainingProgress:
    """Return the iteration and loss of a stored checkpoint. Both are None if it cannot be read."""
    try:
        return TrainingProgress.of(location.read().checkpoint)
    except InputError:
        return TrainingProgress()


def _folders_by_id(prefix: Prefix) -> dict[str, Path]:
    """Return the entries' folders, oldest first, as they will be once any committed save is finished."""
    folders = entry_folders.folders(prefix)
    with suppress(DamageError):  # the history is needed most when something is damaged
        if manifest := pending_manifest(prefix):
            pending = {entry_folders.id_of(name): prefix.sidecar / draft for name, draft in manifest.adds.items()}
            if manifest.former:
                folders = entry_folders.folders(Prefix(prefix.folder, manifest.former.stem)) | folders
            folders = {name: folder for name, folder in (pending | folders).items() if name not in manifest.drops}
    return {name: folders[name] for name in entry_folders.in_order(folders) if _has_files(folders[name])}


def _has_files(folder: Path) -> bool:
    try:
        return any(folder.glob("*"))
    except OSError:  # a running trainer is dropping it
        return False


def _entry(location: Location, entry_id: str, folder: Path) -> Entry:
    if (record := read_record(folder)) is None:
        return _entry_without_record(location, entry_id, folder, UNKNOWN)
    copy, progress = location.moved_to(Prefix(folder, record.stem)).covering(record.files), record.progress
    nbytes = sum(digest.size for digest in record.files.values())
    return Entry(
        entry_id,
        copy,
        record.reason,
        record.time,
        nbytes,
        progress.iteration,
        progress.loss,
        record.label,
        record.score,
    )


def _autobackup(location: Location, folder: Path) -> Entry:
    entry = _entry_without_record(location, f"auto-{folder.name}", folder, AUTOBACKUP)
    # The MVE fork names each backup by its local time, which unlike a file's time survives copying.
    with suppress(ValueError, OverflowError, OSError):
        return replace(entry, time=datetime.strptime(folder.name.partition("_")[0], "%Y%m%dT%H%M%S").astimezone(UTC))
    return entry


def _entry_without_record(location: Location, entry_id: str, folder: Path, reason: str) -> Entry:
    """Describe an entry from its files alone."""
    copy, iteration, stamps = location.moved_to(location.prefix.within(folder)), None, {}
    with suppress(InputError), read_errors(folder):
        # Renaming a model does not rename the files inside its copies.
        if not copy.files() and len(found := locations_at(folder)) == 1:
            [copy] = found
        stamps = copy.stamps()
        if copy.has_file_per_part:
            iteration = copy.read_summary().iteration or copy.read_state().iteration
    seconds = max([0, *(modified / 1e9 for _, modified in stamps.values())])  # Windows converts no time before 1970
    nbytes = sum(size for size, _ in stamps.values())
    return Entry(entry_id, copy, reason, datetime.fromtimestamp(seconds, UTC), nbytes, iteration)


def _newest_first(autobackups: list[Path]) -> list[Path]:
    """Sort autobackups. DeepFaceLab numbers them from the newest, and the MVE fork names them by their time."""
    numbered = sorted(folder for folder in autobackups if folder.name.isdigit())
    return sorted(set(autobackups) - set(numbered), reverse=True) + numbered


# Changing the history. The caller holds the lock.


@dataclass(frozen=True)
class EntryDraft:
    """A complete copy of a checkpoint that is not yet in the history. The end of the transaction discards it.

    Attributes:
        owner: The checkpoint whose history it is to join.
        location: The copy, inside the owner's sidecar folder.
        files: The digest of each copied file, by suffix.
    """

    owner: Location
    location: Location
    files: dict[str, FileDigest]

    def write_record(
        self, reason: str, progress: TrainingProgress, label: str | None = None, score: StoredScore | None = None
    ) -> None:
        """Write the record that makes the folder an entry, once a commit moves it into the history."""
        record = EntryRecord(reason, self.location.prefix.stem, self.files, progress, label, score)
        write_record(self.location.prefix.folder, record)

    def commit(
        self,
        reason: str,
        progress: TrainingProgress,
        *,
        label: str | None = None,
        score: StoredScore | None = None,
        drops: Iterable[str] = (),
    ) -> Entry:
        """Add the copy to the history, and in the same commit drop the entries with the ids in `drops`."""
        prefix = self.owner.prefix
        entry_id = entry_folders.next_id(prefix)
        self.write_record(reason, progress, label, score)
        adds = {f"{entry_id}-{reason}": self.location.prefix.folder.name}
        commit(prefix, Manifest(prefix.stem, adds=adds, drops=list(drops)))
        return _entry(self.owner, entry_id, _folders_by_id(prefix)[entry_id])

    def duplicates(self, entry: Entry) -> bool:
        """Return whether `entry` was made from the same bytes."""
        record = read_record(entry.path)
        return record is not None and record.files == self.files


def draft_copy(
    location: Location, on_chunk: Callable[[int], object] = lambda _size: None, *, owner: Location | None = None
) -> EntryDraft:
    """Copy a checkpoint's files into a draft for its own history, or for that of `owner`.

    These are real copies: users overwrite live files in place, which would change a hard link too.
    `on_chunk` is called with the size of each piece that has been copied.
    """
    return _draft(location, owner or location, {}, on_chunk, may_link=False)


def draft_replaced(location: Location, known: Mapping[str, FileDigest]) -> EntryDraft:
    """Hard-link the files that are about to be replaced into a draft, or copy them where the disk has no links.

    The commit that adds the draft must also replace the files, so that the links become their only names.
    `known` has any digests that the caller has already, since linked files are not read.
    """
    return _draft(location, location, known, lambda _size: None, may_link=True)


def drop_entries(location: Location, ids: Iterable[str]) -> None:
    """Delete these entries from the history, all or none."""
    with transaction(location.prefix, location.path):
        commit(location.prefix, Manifest(location.prefix.stem, drops=list(ids)))


def _draft(
    location: Location,
    owner: Location,
    known: Mapping[str, FileDigest],
    on_chunk: Callable[[int], object],
    *,
    may_link: bool,
) -> EntryDraft:
    files, draft = location.files(), location.prefix.within(owner.prefix.entry_draft)
    digests = {suffix: known.get(suffix, FileDigest(path.stat().st_size)) for suffix, path in files.items()}
    preview = location.read_preview()
    with durable_folders(draft, [*files, PREVIEW] if preview else files):
        to_copy = {
            suffix: path
            for suffix, path in files.items()
            if not (may_link and _has_one_name(path) and disk.link(path, draft.path(suffix)))
        }
        disk.require_space(draft.folder, sum(digests[suffix].size for suffix in to_copy))
        for suffix, path in to_copy.items():
            digests[suffix] = write_durably(draft.path(suffix), copy_of(path, on_chunk))
        if preview:
            write_durably(draft.path(PREVIEW), content_of(preview))
        # The copy needs these to open as the model did. They belong to the folder, so `restore` leaves them out.
        for path in location.shared_files():
            write_durably(draft.folder / path.name, copy_of(path))
    return EntryDraft(owner, location.moved_to(draft), digests)


def _has_one_name(path: Path) -> bool:
    return not path.is_symlink() and path.stat().st_nlink == 1
