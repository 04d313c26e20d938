"""Saving the result of an edit or an average."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from ckpttool.checkpoint import Checkpoint
from ckpttool.formats.detect import Format
from ckpttool.jobs.adapting import carried_over
from ckpttool.jobs.progress import OnProgress, counted
from ckpttool.store.access import AnyPath
from ckpttool.store.destinations import destination
from ckpttool.store.location import Location
from ckpttool.store.references import refuse_entry
from ckpttool.store.writer import Writer, writing


@dataclass(frozen=True)
class Saved:
    path: Path
    format: Format
    name: str | None
    iteration: int | None
    kept: str | None
    """The id under which the history has what was replaced. Restoring it undoes the change."""

    @classmethod
    def by(cls, writer: Writer, checkpoint: Checkpoint) -> "Saved":
        return cls(writer.location.path, writer.location.format, checkpoint.name, checkpoint.iteration, writer.kept)


def writing_output(output: AnyPath, checkpoint: Checkpoint, force: bool) -> AbstractContextManager[Writer]:
    """If the writer finds files there, read the inputs again: taking the lock may have finished a save of one."""
    refuse_entry(Path(output))
    return writing(destination(Path(output), checkpoint), overwrite=force, keep=True)


def save(
    writer: Writer,
    checkpoint: Checkpoint,
    origin: Location,
    on_progress: OnProgress | None,
    preview: bytes | None = None,
) -> None:
    checkpoint = carried_over(checkpoint, origin, writer.location)
    writer.save(counted(checkpoint, on_progress), preview, finite_only=checkpoint.family is not None)
