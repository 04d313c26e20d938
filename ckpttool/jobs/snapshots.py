"""Keeping a verified copy of a model, and listing the copies."""

import logging
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from ckpttool.errors import InputError
from ckpttool.health.verification import Examination, examine
from ckpttool.jobs.progress import OnProgress
from ckpttool.jobs.soundness import in_short
from ckpttool.store import entry_ids
from ckpttool.store.access import AnyPath
from ckpttool.store.catalog import AUTOBACKUP, LAST_GOOD, Entry, entries_of, entry_by_id
from ckpttool.store.keeping import add_entry, copy_files, progress_of
from ckpttool.store.location import Location
from ckpttool.store.record import Progress, Record
from ckpttool.store.recovery import transaction
from ckpttool.store.remains import find_even_if_lost, other_history
from ckpttool.store.staging import Receipt
from ckpttool.store.writer import exclusively

_LABEL_CHARACTERS = 200
# An autobackup has no record, so its loss takes reading its whole loss history.
_AUTOBACKUP_ROWS = 3_000_000

log = logging.getLogger(__name__)


def snapshot(
    path: AnyPath,
    *,
    model: str | None = None,
    label: str | None = None,
    on_progress: OnProgress | None = None,
) -> Entry:
    """Copy the model into its history, unless it is damaged. `on_progress` gets the bytes done and the total."""
    if label is not None:
        _check_label(label)
    location = find_even_if_lost(Path(path), model)
    with exclusively(location), transaction(location):
        if not (stamps := location.stamps()):
            raise InputError(f"{location.path}: the model's files are gone. `ckpt restore` brings them back.")
        files, examination = _copy_and_examine(location, on_progress)
        if location.stamps() != stamps:
            raise InputError(f"{location.path}: the model was saved meanwhile, so nothing was kept. Try again.")
        for finding in examination.findings:
            if finding.is_error:
                raise InputError(f"No snapshot was taken of a damaged model. {finding.damage}") from finding.damage
            log.warning("%s.", in_short(finding))
        record = Record("snapshot", location.site.stem, files, Progress.of(examination.checkpoint), label)
        return entry_by_id(location, add_entry(location.site, location.site.keeping, record))


def history(path: AnyPath, *, model: str | None = None) -> list[Entry]:
    """Snapshots, kept saves and DeepFaceLab's autobackups, newest first."""
    location = find_even_if_lost(Path(path), model)
    if location.format == "safetensors" and (other := other_history(location)):
        log.warning("%s has more copies, with ids of their own. `ckpt convert` brings back any of its folders.", other)
    entries, rows = entries_of(location), 0
    for number, entry in enumerate(entries):
        if entry.reason == AUTOBACKUP and (rows := rows + (entry.iteration or 0)) <= _AUTOBACKUP_ROWS:
            entries[number] = replace(entry, loss=progress_of(entry.location).loss)
    return entries


def _check_label(label: str) -> None:
    if not label.strip() or len(label) > _LABEL_CHARACTERS:
        raise InputError(f"A label has 1 to {_LABEL_CHARACTERS} characters. Choose another.")
    if label == LAST_GOOD or entry_ids.ID.fullmatch(label):
        raise InputError(f"`ckpt restore` would not take {label!r} for a label. Choose another.")


def _copy_and_examine(location: Location, on_progress: OnProgress | None) -> tuple[dict[str, Receipt], Examination]:
    """Both at once: the copy mostly waits for the disk."""
    done, total, is_abandoned = 0, sum(size for size, _ in location.stamps().values()), threading.Event()

    def count(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        if on_progress:
            on_progress(done, total)

    def stop_if_abandoned(_done: int, _total: int) -> None:
        if is_abandoned.is_set():
            raise CancelledError

    with ThreadPoolExecutor(1, "examine") as background:
        examining = background.submit(examine, location, stop_if_abandoned)
        try:
            return copy_files(location, count), examining.result()
        finally:
            is_abandoned.set()
