"""Checkpoints on disk: finding them, reading them beside a running trainer, saving them atomically, and their history.

The rest of ckpt uses only the names below. Inside, each row imports only from the rows under it:

    runs/             the checkpoints of another program's whole run: finding, grouping and deleting them
    find.py           from a user's path to the `Location` of an existing checkpoint
    destinations.py   from a user's path to a `Location` to write
    renaming.py       a save under another name
    snapshot_requests.py  asking the run that holds the lock for a snapshot
    writer.py         the `Writer`, which replaces a checkpoint and keeps the old one
    plain_files.py    writing what is not a checkpoint, such as a report, whole or not at all
    history.py        earlier states: listing them, resolving a reference, adding and dropping entries
    locations/        how a checkpoint's files are arranged, behind the `Location` interface
    transaction/      the lock, the commit protocol that survives a crash, and every change to the disk
"""

from ckpttool.store.destinations import AnyPath, destination, file_destination, training_destination
from ckpttool.store.find import (
    file_exists,
    find_candidates,
    find_checkpoint,
    history_with,
    other_history,
    read_checkpoint,
    refuse_entry,
    split_reference,
)
from ckpttool.store.history import (
    AUTOBACKUP,
    LAST_GOOD,
    UNKNOWN,
    Entry,
    EntryDraft,
    best_entry,
    changes_since_copied,
    check_label,
    draft_copy,
    drop_entries,
    find_entry,
    list_entries,
    progress_of,
)
from ckpttool.store.locations.location import STATE, Location, ReadResult, Stamps, read_consistently
from ckpttool.store.locations.save_info import Digest, Digester, SaveInfo, altered_keys
from ckpttool.store.plain_files import write_atomically, write_folder
from ckpttool.store.renaming import open_renaming_writer
from ckpttool.store.runs.contents import Contents, QuickReader, read_contents
from ckpttool.store.runs.records import best_by_lightning, best_by_trainer, latest_by_tensorflow, link_targets
from ckpttool.store.runs.removal import begin_removal, delete_checkpoint, strip_checkpoint
from ckpttool.store.runs.search import Run, RunCheckpoint, find_runs
from ckpttool.store.snapshot_requests import answering_requests, request_snapshot, takes_requests
from ckpttool.store.transaction.disk import require_space
from ckpttool.store.transaction.entry_folders import StoredScore, TrainingProgress
from ckpttool.store.transaction.manifest import fingerprint
from ckpttool.store.transaction.recovery import BusyError
from ckpttool.store.writer import Writer, locked_transaction, open_writer, write_lock

__all__ = [
    "AUTOBACKUP",
    "LAST_GOOD",
    "STATE",
    "UNKNOWN",
    "AnyPath",
    "BusyError",
    "Contents",
    "Digest",
    "Digester",
    "Entry",
    "EntryDraft",
    "Location",
    "QuickReader",
    "ReadResult",
    "Run",
    "RunCheckpoint",
    "SaveInfo",
    "Stamps",
    "StoredScore",
    "TrainingProgress",
    "Writer",
    "altered_keys",
    "answering_requests",
    "begin_removal",
    "best_by_lightning",
    "best_by_trainer",
    "best_entry",
    "changes_since_copied",
    "check_label",
    "delete_checkpoint",
    "destination",
    "draft_copy",
    "drop_entries",
    "file_destination",
    "file_exists",
    "find_candidates",
    "find_checkpoint",
    "find_entry",
    "find_runs",
    "fingerprint",
    "history_with",
    "latest_by_tensorflow",
    "link_targets",
    "list_entries",
    "locked_transaction",
    "open_renaming_writer",
    "open_writer",
    "other_history",
    "progress_of",
    "read_checkpoint",
    "read_consistently",
    "read_contents",
    "refuse_entry",
    "request_snapshot",
    "require_space",
    "split_reference",
    "strip_checkpoint",
    "takes_requests",
    "training_destination",
    "write_atomically",
    "write_folder",
    "write_lock",
]
