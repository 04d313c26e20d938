"""Writing one file that is no checkpoint, whole or not at all."""

import secrets
from contextlib import suppress
from pathlib import Path

from ckpttool.errors import WorkError
from ckpttool.store import disk
from ckpttool.store.staging import content_of, write_durably
from ckpttool.store.writer import unwritable


def write_whole(path: Path, data: bytes) -> None:
    """A link at `path` is replaced, and what it led to stays as it is."""
    draft = path.with_name(f".ckpt-{secrets.token_hex(4)}.tmp")
    try:
        write_durably(draft, content_of(data))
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
