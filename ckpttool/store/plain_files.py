"""Writing files that are not checkpoints, such as reports and pictures, so that each appears whole or not at all."""

import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ckpttool.errors import CkptError, InputError, WorkError
from ckpttool.formats.source import Content
from ckpttool.store.transaction import disk
from ckpttool.store.transaction.recovery import OUT_OF_SPACE
from ckpttool.store.transaction.staging import content_of, write_durably


def write_atomically(path: Path, data: bytes | Content) -> None:
    """Write a file that is not a checkpoint, such as a report. A link at `path` is replaced, not followed."""
    draft = path.with_name(f".ckpt-{secrets.token_hex(4)}.tmp")
    try:
        write_durably(draft, content_of(data) if isinstance(data, bytes) else data)
        disk.replace(draft, path)
    except OSError as error:
        raise unwritable(path, error) from error
    finally:
        with suppress(OSError):
            disk.remove(draft)
    try:
        disk.sync_folder(path.parent)
    except OSError as error:
        raise WorkError(f"{path}: written, but a power cut may undo it ({error.strerror}). Check the disk.") from error


def write_folder(folder: Path, files: Iterable[tuple[str, bytes]]) -> None:
    """Write files that are not a checkpoint, given by name and content, so that none appears until all are written.

    A new folder appears in one step. In an existing one, the files are moved in one by one, and any others stay.
    """
    exists = folder.is_dir()
    draft = (folder if exists else folder.parent) / f".ckpt-{secrets.token_hex(4)}.tmp"
    try:
        disk.add_folder(draft)
        for name, data in files:
            write_durably(draft / name, content_of(data))
        disk.sync_folder(draft)
        for source, target in [(each, folder / each.name) for each in draft.iterdir()] if exists else [(draft, folder)]:
            disk.replace(source, target)
        disk.sync_folder(draft.parent)
    except OSError as error:
        raise unwritable(folder, error) from error
    finally:
        with suppress(OSError):
            disk.remove(draft)


def unwritable(path: Path, error: OSError) -> CkptError:
    """Return the error for a write that the system refused, with its remedy."""
    if error.errno in OUT_OF_SPACE:
        return WorkError(f"{path}: cannot be written ({error.strerror}). Free some space, then try again.")
    return InputError(f"{path}: cannot be written ({error.strerror}). Choose a place that you may write to.")
