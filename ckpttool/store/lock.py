"""One writer at a time."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ckpttool.errors import InputError
from ckpttool.store import disk
from ckpttool.store.site import Site

# filelock itself falls back to a marker file only on ENOSYS.
_NO_FLOCK = (errno.ENOLCK, errno.ENOTSUP, errno.EINVAL)


class BusyError(InputError):
    """Another ckpt command holds the lock."""


@contextmanager
def locked(site: Site) -> Iterator[None]:
    """Hold the site's lock. The lock file, and any folder made for it that stays empty, are removed afterwards."""
    with ExitStack() as cleanup:
        for folder in reversed(site.sidecar.parents):
            if not folder.is_dir():
                cleanup.callback(disk.remove_if_empty, folder)
                disk.make_folder(folder)
        cleanup.callback(disk.remove_if_empty, site.sidecar)
        disk.make_folder(site.sidecar)
        path = _acquire(site, cleanup)
        cleanup.callback(_unlink, path)  # while still held: filelock makes a rival that opened this file start over
        yield


def _acquire(site: Site, cleanup: ExitStack) -> Path:
    import filelock  # takes longer to import than the reading commands take to run

    path = site.sidecar / "lock"
    try:
        try:
            cleanup.enter_context(filelock.FileLock(path, blocking=False))
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            _unlink(path)
            path = site.sidecar / "lock.marker"
            cleanup.enter_context(filelock.SoftFileLock(path, blocking=False))
    except filelock.Timeout as error:
        raise BusyError(
            f"{site.folder / site.stem}: another ckpt command is writing this model. Wait for it, or stop it. "
            f"If none is running on any computer, delete {path}."
        ) from error
    return path


def _unlink(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
