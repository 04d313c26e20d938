"""The folders in which the history's entries are stored: their names, and the record inside each.

A name such as `s7-snapshot` is an id, which is never reused, and the reason for which the state was kept.
"""

import json
import math
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

import numpy as np

from ckpttool.checkpoint import Checkpoint
from ckpttool.formats.bounds import read_json
from ckpttool.formats.source import Source
from ckpttool.segments import TrainingRecord
from ckpttool.store.transaction import disk
from ckpttool.store.transaction.prefix import Prefix
from ckpttool.store.transaction.staging import MALFORMED, FileDigest, content_of, read_file_digests, write_durably

ID = re.compile(r"s[1-9][0-9]{0,17}")
NAME = re.compile(rf"{ID.pattern}-[a-z]+")

RECORD_FILE = "entry.json"
_VERSION = 1
_LOSS_ROWS = 100


def id_of(name: str) -> str:
    """Return the id in a folder's name."""
    return name.partition("-")[0]


def in_order(ids: Iterable[str]) -> list[str]:
    """Sort ids, oldest first."""
    return sorted(ids, key=_number)


def folders(prefix: Prefix) -> dict[str, Path]:
    """Return the history's folders by id, oldest first. The last may be empty: see `drop`."""
    found = {
        id_of(path.name): path for path in prefix.history.glob("s*") if NAME.fullmatch(path.name) and path.is_dir()
    }
    return {each: found[each] for each in in_order(found)}


def next_id(prefix: Prefix) -> str:
    """Return the id for the next entry."""
    return next(unused_ids(prefix))


def unused_ids(prefix: Prefix) -> Iterator[str]:
    """Yield the ids for the next entries."""
    return (f"s{number}" for number in count(max(map(_number, folders(prefix)), default=0) + 1))


def drop(prefix: Prefix, ids: Collection[str]) -> None:
    """Delete these entries. The newest folder is emptied but stays, so that its id is not given out again."""
    for age, (each, folder) in enumerate(reversed(folders(prefix).items())):
        if each in ids and age == 0 and not disk.is_link(folder):
            for child in sorted(folder.iterdir()):
                disk.remove_open(child, prefix.sidecar)
            disk.sync_folder(folder)
        elif each in ids or (age > 0 and not any(folder.iterdir())):
            disk.remove_open(folder, prefix.sidecar)
    disk.sync_folder(prefix.history)


def _number(entry_id: str) -> int:
    return int(entry_id[1:])


@dataclass(frozen=True)
class TrainingProgress:
    """How far a model was trained, as `ckpt log` shows it."""

    iteration: int | None = None
    loss: float | None = None
    """The mean of all losses over the last iterations of one segment, if finite. A single batch's is mostly noise."""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "TrainingProgress":
        *_, rows = checkpoint.loss_history.blocks()
        record = TrainingRecord.of(checkpoint)
        segment = record.latest(checkpoint.iteration)
        rows = rows[-min(_LOSS_ROWS, len(segment) if segment else _LOSS_ROWS) :]
        losses = rows[:, [column for column in range(rows.shape[1]) if column not in record.metrics]]
        with np.errstate(over="ignore", invalid="ignore"):
            loss = float((losses if losses.size else rows).mean()) if rows.size else None
        return cls(checkpoint.iteration, _finite(loss))


@dataclass(frozen=True)
class StoredScore:
    """A model's score on held-out data. Lower is better."""

    value: float
    conditions: str
    """A digest of the samples and of what was measured. Only scores with the same digest can be compared."""


@dataclass(frozen=True)
class EntryRecord:
    """The content of an entry's `entry.json`."""

    reason: str
    """Why the state was kept, in one lower-case word. docs/history.md lists them."""
    stem: str
    """The stem of the copied files, which stays the same when the model is renamed."""
    files: dict[str, FileDigest]
    progress: TrainingProgress = TrainingProgress()
    label: str | None = None
    score: StoredScore | None = None
    time: datetime = field(default_factory=lambda: datetime.now(UTC))


def write_record(folder: Path, record: EntryRecord) -> None:
    """Write the record into an entry's folder, durably."""
    fields = {"version": _VERSION, **asdict(record), "time": record.time.isoformat()}
    disk.remove(folder / RECORD_FILE)
    write_durably(folder / RECORD_FILE, content_of(json.dumps(fields, indent=2).encode()))
    disk.sync_folder(folder)


def read_record(folder: Path) -> EntryRecord | None:
    """Read an entry's record. Return None if it is missing, damaged or too new: the files may still be good."""
    with suppress(*MALFORMED):
        match read_json(Source.at(folder / RECORD_FILE)):
            case {
                "version": int(version),
                "reason": str(reason),
                "stem": str(stem),
                "files": files,
                "progress": {"iteration": int() | None as iteration, "loss": float() | None as loss},
                "label": str() | None as label,
                "time": str(time),
                **optional,
            } if version <= _VERSION:
                kept = datetime.fromisoformat(time).astimezone(UTC)
                return EntryRecord(
                    reason,
                    stem,
                    read_file_digests(files, stem),
                    TrainingProgress(iteration, _finite(loss)),
                    label,
                    _read_score(optional.get("score")),
                    kept,
                )
    return None


def _read_score(fields: object) -> StoredScore | None:
    match fields:
        case {"value": float(value), "conditions": str(conditions)} if math.isfinite(value):
            return StoredScore(value, conditions)
    return None


def _finite(loss: float | None) -> float | None:
    return loss if loss is not None and math.isfinite(loss) else None
