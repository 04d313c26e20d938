"""Every change that ckpt makes to a file system. Kept narrow, so that tests can fail each step."""

import errno
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

# A virus scanner or indexer on Windows holds a new file for a moment.
_RETRY_PAUSES = (0.05, 0.1, 0.2, 0.5, 1, 2, 4)
_FOLDER_SYNC_UNSUPPORTED = {errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EACCES, errno.EPERM, errno.EBADF}


def create(path: Path) -> BinaryIO:
    return path.open("xb")


def write(stream: BinaryIO, data: bytes | memoryview) -> None:
    stream.write(data)


def sync(stream: BinaryIO) -> None:
    stream.flush()
    os.fsync(stream.fileno())


def sync_folder(path: Path) -> None:
    """Make a folder's entries durable, where the system can: Windows and some mounts cannot."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _FOLDER_SYNC_UNSUPPORTED:
            raise


def make_folder(path: Path) -> None:
    """Never makes parents: on a mount that has vanished, that would save to the disk beneath it."""
    if not path.is_dir():
        path.mkdir()
        sync_folder(path.parent)


def replace(source: Path, target: Path) -> None:
    for pause in _RETRY_PAUSES:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    source.replace(target)


def remove(path: Path) -> None:
    """Remove a file or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
