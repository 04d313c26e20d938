"""What an entry of the history says about itself, so that listing the history reads no model."""

import json
import math
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from ckpttool.checkpoint import Checkpoint
from ckpttool.formats.bounds import read_json
from ckpttool.formats.source import Source
from ckpttool.segments import TrainingRecord
from ckpttool.store import disk
from ckpttool.store.staging import MALFORMED, Receipt, content_of, read_receipts, write_durably

_NAME = "entry.json"
_VERSION = 1
_LOSS_ROWS = 100


@dataclass(frozen=True)
class Progress:
    iteration: int | None = None
    loss: float | None = None
    """The mean of all losses over the last iterations of one segment, if finite. A single batch's is mostly noise."""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Progress":
        *_, rows = checkpoint.loss_history.blocks()
        record = TrainingRecord.of(checkpoint)
        segment = record.latest(checkpoint.iteration)
        rows = rows[-min(_LOSS_ROWS, len(segment) if segment else _LOSS_ROWS) :]
        losses = rows[:, [column for column in range(rows.shape[1]) if column not in record.metrics]]
        with np.errstate(over="ignore", invalid="ignore"):
            loss = float((losses if losses.size else rows).mean()) if rows.size else None
        return cls(checkpoint.iteration, _finite(loss))


@dataclass(frozen=True)
class Record:
    reason: str
    """Why the state was kept, in one lower-case word. docs/history.md lists them."""
    stem: str
    """The files keep this name when the model is renamed."""
    files: dict[str, Receipt]
    progress: Progress = Progress()
    label: str | None = None
    time: datetime = field(default_factory=lambda: datetime.now(UTC))


def write_record(folder: Path, record: Record) -> None:
    fields = {"version": _VERSION, **asdict(record), "time": record.time.isoformat()}
    disk.remove(folder / _NAME)
    write_durably(folder / _NAME, content_of(json.dumps(fields, indent=2).encode()))
    disk.sync_folder(folder)


def read_record(folder: Path) -> Record | None:
    """None if the record is gone, damaged or from a later ckpt. The entry's files may still be sound."""
    with suppress(*MALFORMED):
        match read_json(Source.at(folder / _NAME)):
            case {
                "version": int(version),
                "reason": str(reason),
                "stem": str(stem),
                "files": files,
                "progress": {"iteration": int() | None as iteration, "loss": float() | None as loss},
                "label": str() | None as label,
                "time": str(time),
            } if version <= _VERSION:
                kept = datetime.fromisoformat(time).astimezone(UTC)
                return Record(reason, stem, read_receipts(files, stem), Progress(iteration, _finite(loss)), label, kept)
    return None


def _finite(loss: float | None) -> float | None:
    return loss if loss is not None and math.isfinite(loss) else None
