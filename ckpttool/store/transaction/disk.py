"""Every change that the store makes to a file system. The set is small, so that tests can fail each step in turn."""

import errno
import os
import secrets
import shutil
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

# A virus scanner or indexer on Windows holds a new file for a moment.
_RETRY_PAUSES = (0.05, 0.1, 0.2, 0.5, 1, 2, 4)
_IS_WINDOWS = os.name == "nt"
_DISPLACED = "displaced-"
_JUNCTION = 0xA0000003  # IO_REPARSE_TAG_MOUNT_POINT, which `stat` has on Windows alone
_SYNC_UNSUPPORTED = {errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EACCES, errno.EPERM, errno.EBADF}


def create(path: Path) -> BinaryIO:
    """Open a new file for writing. It is an error if the file exists."""
    return path.open("xb")


def write(stream: BinaryIO, data: bytes | memoryview) -> None:
    stream.write(data)


def sync(stream: BinaryIO) -> None:
    """Make a file's content durable."""
    stream.flush()
    os.fsync(stream.fileno())


def sync_folder(path: Path) -> None:
    """Make a folder's entries durable, where the system can: Windows and some mounts cannot."""
    _sync_if_supported(path, os.O_RDONLY)


def link(source: Path, target: Path) -> bool:
    """Make a hard link and sync the file. Return False if the disk has no hard links, as on exFAT and Google Drive."""
    try:
        os.link(source, target)
    except OSError:  # systems disagree on the error code, and a real fault will also fail the caller's copy
        return False
    _sync_if_supported(target, os.O_RDWR)  # DeepFaceLab never syncs. Windows syncs only files open for writing
    return True


def add_folder(path: Path) -> None:
    """Create a folder, but never its parents: under a mount that has vanished, that would write to the wrong disk."""
    path.mkdir(exist_ok=True)


def make_folder(path: Path) -> None:
    """Create a folder durably. It is synced even if it exists, since a command that was killed may have made it."""
    add_folder(path)
    sync_folder(path.parent)


def replace(source: Path, target: Path) -> None:
    """Rename `source` to `target`, replacing any file there."""
    _with_retries(lambda: source.replace(target), target)


def replace_open(source: Path, target: Path, aside: Path) -> None:
    """Like `replace`, for a target that a reader may hold open for a long time.

    Windows cannot replace an open file, but can move one if its reader allows that. So there the target is first moved
    into the folder `aside`, and is missing for a moment.
    """
    if not _IS_WINDOWS:
        return replace(source, target)

    def change() -> None:
        try:
            source.replace(target)
        except PermissionError:
            if not target.is_file():
                raise
            displaced = target.replace(_displaced_in(aside))
            try:
                source.replace(target)
            except OSError:  # the source is the one held open, so put the target back for other programs
                displaced.replace(target)
                raise

    return _with_retries(change, target)


def remove_displaced(folder: Path) -> None:
    """Delete the files that were moved aside, where possible. Some disks keep a name until the file is closed."""
    for path in folder.glob(f"{_DISPLACED}*"):
        with suppress(OSError):
            if not path.is_symlink():  # chmod would change its target
                path.chmod(stat.S_IWRITE)
        with suppress(OSError):
            path.unlink()


def remove_open(path: Path, aside: Path) -> None:
    """Like `remove`, for files that a reader may hold open for a long time.

    On exFAT and older Windows, a folder cannot be removed while a deleted file in it is still open. So the files are
    moved into the folder `aside` first.
    """
    if _IS_WINDOWS and path.is_file():
        replace(path, _displaced_in(aside))
    elif _IS_WINDOWS and path.is_dir() and not is_link(path):
        for child in sorted(path.iterdir()):
            remove_open(child, aside)
    remove(path)


def remove(path: Path) -> None:
    """Remove a file or a whole folder, if it is there."""
    if path.is_dir() and not is_link(path):
        for child in sorted(path.iterdir()):
            remove(child)
        _with_retries(path.rmdir, path)
    else:
        _with_retries(lambda: path.unlink(missing_ok=True), path)


def is_link(folder: Path) -> bool:
    """Return whether a folder is a symbolic link or a Windows junction."""
    return folder.is_symlink() or getattr(folder.lstat(), "st_reparse_tag", None) == _JUNCTION


def set_time(path: Path, modified_ns: int) -> None:
    """Set the modification time of a file or folder, where the disk allows that."""
    with suppress(OSError):
        os.utime(path, ns=(modified_ns, modified_ns))


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def require_writable(folder: Path) -> None:
    """Raise an `OSError` for a read-only folder now, and not after the commit point in its writable sidecar."""
    if not os.access(folder, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))


def require_space(folder: Path, nbytes: int) -> None:
    """Raise an `OSError` for a full disk now, and not after minutes of writing. Mounts that give no figures pass."""
    try:
        usage = shutil.disk_usage(folder)
    except OSError:
        return
    if usage.total and usage.free < nbytes:
        raise OSError(errno.ENOSPC, f"it takes {nbytes / 1e6:,.0f} MB, and {usage.free / 1e6:,.0f} MB are free")


def _displaced_in(folder: Path) -> Path:
    return folder / f"{_DISPLACED}{secrets.token_hex(4)}"


def _sync_if_supported(path: Path, access: int) -> None:
    try:
        descriptor = os.open(path, access)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _SYNC_UNSUPPORTED:
            raise


def _with_retries(change: Callable[[], object], target: Path) -> None:
    """Make a change to `target`, and retry for some seconds if Windows refuses it.

    Windows does not replace or delete a file that is open or marked read-only, nor a folder with an open deleted file.
    """
    for pause in _RETRY_PAUSES:
        try:
            change()
            return
        except OSError as error:
            if not isinstance(error, PermissionError) and error.errno != errno.ENOTEMPTY:
                raise
        with suppress(OSError):
            if not (mode := target.lstat().st_mode) & stat.S_IWRITE:
                target.chmod(mode | stat.S_IWRITE)
        time.sleep(pause)
    change()
