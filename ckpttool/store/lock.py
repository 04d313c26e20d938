"""One writer at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ckpttool.errors import InputError
from ckpttool.store import disk
from ckpttool.store.site import Site


@contextmanager
def locked(site: Site) -> Iterator[None]:
    """Hold the site's lock. The lock file, and any folder made for it that stays empty, are removed afterwards."""
    import filelock  # takes longer to import than the reading commands take to run

    path = site.sidecar / "lock"
    with ExitStack() as cleanup:
        cleanup.callback(disk.remove_if_empty, site.sidecar)
        try:
            for folder in reversed([site.sidecar, *site.sidecar.parents]):
                if not folder.is_dir():
                    disk.make_folder(folder)
                    cleanup.callback(disk.remove_if_empty, folder)
            cleanup.enter_context(filelock.FileLock(path, blocking=False))
        except filelock.Timeout as error:
            message = f"{site.folder / site.stem}: another ckpt command is writing this model. Wait for it, or stop it."
            raise InputError(message) from error
        try:
            yield
        finally:
            # Unlinked while still held: filelock makes a rival that opened this file start over.
            with suppress(OSError):
                path.unlink()
