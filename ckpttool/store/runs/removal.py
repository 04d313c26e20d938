"""Deleting a run's checkpoint, or its optimizer state, so that an interruption leaves nothing half that looks whole.

A full disk is the usual reason to prune, so deleting must need no free space.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ckpttool import limits
from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import InputError, WorkError
from ckpttool.formats.source import Source
from ckpttool.formats.tensorflow import TENSORFLOW
from ckpttool.formats.tensorflow.prefixes import STATE_FILE, without_prefix
from ckpttool.store.locations.location import Location
from ckpttool.store.plain_files import write_atomically
from ckpttool.store.runs.search import Run, RunCheckpoint
from ckpttool.store.transaction import disk
from ckpttool.store.writer import open_writer, write_lock

# A folder takes this name before it is emptied. No trainer looks for a checkpoint in it, and neither does ckpt.
_DELETING = ".ckpt-deleting"


def begin_removal(run: Run) -> None:
    """Refuse a read-only run, and finish the deletion or the rewriting at which an earlier command was killed."""
    try:
        disk.require_writable(run.folder)
        disk.remove(run.folder / _DELETING)
    except OSError as error:
        raise InputError(
            f"{error.filename or run.folder}: cannot be written ({error.strerror}). Check its permissions."
        ) from error
    # A lock file that was left behind would protect its checkpoint, and the half-written copy of it, for ever.
    for location in (location for each in run.checkpoints if each.is_locked for location in each.locations):
        with suppress(InputError), write_lock(location):  # refused if a running command holds the lock
            pass


def delete_checkpoint(run: Run, checkpoint: RunCheckpoint) -> None:
    """Delete a checkpoint for good. Its first change to the disk makes it unloadable.

    Raises:
        WorkError: If the system refuses.
    """
    with _removal_errors(checkpoint.path):
        if checkpoint.is_folder:
            disk.replace(checkpoint.path, run.folder / _DELETING)
            disk.sync_folder(checkpoint.path.parent)
            disk.remove(run.folder / _DELETING)
            return
        with suppress(WorkError):  # on a full disk, this succeeds only after the deletion
            _unlist(checkpoint)
        # Programs find a checkpoint by its index. The data goes last, so that the next search finds what is left.
        for path in sorted(checkpoint.paths, key=lambda path: (".index" not in path.name, path.suffix != ".meta")):
            disk.remove(path)
            disk.sync_folder(path.parent)
        _unlist(checkpoint)


def strip_checkpoint(checkpoint: RunCheckpoint, files: Sequence[Path], rewrites: Mapping[Location, Checkpoint]) -> None:
    """Replace what is at some of a checkpoint's locations, each atomically and with no history, then delete `files`.

    The checkpoint keeps its modification time, by which Trainer and many scripts decide which one is the newest.

    Raises:
        InputError: If what is to be written cannot be read.
        WorkError: If writing or deleting fails.
    """
    with _removal_errors(checkpoint.path):
        paths = {path for location in rewrites for path in location.files().values()}
        times = {path: path.stat().st_mtime_ns for path in paths | ({checkpoint.path} & {*checkpoint.paths})}
        try:
            for location, content in rewrites.items():
                with open_writer(location, overwrite=True, keep=False) as writer:
                    writer.save(content)
            for path in files:
                disk.remove(path)
                disk.sync_folder(path.parent)
        finally:
            for path, time in times.items():
                disk.set_time(path, time)


def _unlist(checkpoint: RunCheckpoint) -> None:
    """Take a TensorFlow checkpoint out of the list in the `checkpoint` file beside it."""
    path = checkpoint.path.with_name(STATE_FILE)
    if any(location.format is TENSORFLOW for location in checkpoint.locations) and path.is_file():
        source = Source.at(path)
        state = source.read(0, source.size) if source.size <= limits.HEADER_BYTES else b""
        if (shorter := without_prefix(state, checkpoint.path.name)) != state:
            write_atomically(path, shorter)


@contextmanager
def _removal_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WorkError(
            f"{path}: pruning stopped here ({error.strerror}). The checkpoints that were to be kept are intact. "
            "Close any program that uses it, check its permissions, and run the command again."
        ) from error
