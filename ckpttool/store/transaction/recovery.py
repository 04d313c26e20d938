"""What surrounds a commit: the lock that admits one writer at a time, and recovery from an interrupted commit."""

import errno
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ckpttool.errors import CkptError, DamageCode, DamageError, InputError, WorkError
from ckpttool.formats.source import real_path
from ckpttool.store.transaction import commit, disk, entry_folders
from ckpttool.store.transaction.entry_folders import EntryRecord, write_record
from ckpttool.store.transaction.manifest import (
    Manifest,
    draft_path,
    fingerprint,
    interrupted_and_damaged,
    is_published,
    read_manifest,
)
from ckpttool.store.transaction.prefix import SIDECAR, Prefix
from ckpttool.store.transaction.staging import copy_of, write_durably

# filelock itself falls back to a marker file only on ENOSYS.
_NO_FLOCK = (errno.ENOLCK, errno.ENOTSUP, errno.EINVAL)

OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

log = logging.getLogger(__name__)


class BusyError(InputError):
    """Another ckpt command holds the lock."""


@contextmanager
def locked(prefix: Prefix) -> Iterator[None]:
    """Hold the checkpoint's lock. Afterwards, remove the lock file and any folder that was made for it and is empty."""
    _refuse_foreign_sidecar(prefix)
    with ExitStack() as cleanup:
        for folder in reversed(prefix.sidecar.parents):
            if not folder.is_dir():
                cleanup.callback(disk.remove_if_empty, folder)
                disk.make_folder(folder)
        cleanup.callback(disk.remove_if_empty, prefix.sidecar)
        disk.make_folder(prefix.sidecar)
        path = _acquire(prefix, cleanup)
        cleanup.callback(_unlink, path)  # while still locked: filelock makes a process that opened it retry
        yield


def _refuse_foreign_sidecar(prefix: Prefix) -> None:
    """Refuse a sidecar that links to an ordinary folder, in which a writer would take things for its own drafts."""
    drafts = [draft for draft in (prefix.staging, prefix.entry_draft) if draft.exists()]
    if drafts and disk.is_link(prefix.sidecar) and not (real := real_path(prefix.sidecar)).name.endswith(SIDECAR):
        raise InputError(
            f"{prefix.sidecar}: this is a link to {real}, whose {drafts[0].name} ckpt would delete. "
            f"Remove the link or, if that folder is ckpt's, give it a name that ends in {SIDECAR}."
        )


def _acquire(prefix: Prefix, cleanup: ExitStack) -> Path:
    """Take the lock without waiting, and return the path of the lock file."""
    import filelock  # takes longer to import than the reading commands take to run

    path = prefix.sidecar / "lock"
    try:
        try:
            cleanup.enter_context(filelock.FileLock(path, blocking=False))
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            _unlink(path)
            path = prefix.sidecar / "lock.marker"
            cleanup.enter_context(filelock.SoftFileLock(path, blocking=False))
    except filelock.Timeout as error:
        raise BusyError(
            f"{prefix.folder / prefix.stem}: another ckpt command is writing this model. Wait for it, or stop it. "
            f"If none is running on any computer, delete {path}."
        ) from error
    return path


def _unlink(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def recover(prefix: Prefix, *, salvage: bool = False) -> None:
    """Finish an interrupted save that passed its commit point, or discard one that did not.

    A save that another program has superseded is moved into the history instead. So is a damaged one with `salvage`.
    Without it, a damaged one raises a `DamageError`.
    """
    for draft in (prefix.staging, prefix.entry_draft):
        _remove_folder_links(draft)
    manifest = Manifest(prefix.stem)
    try:
        published = read_manifest(prefix)
        if published is None:
            return commit.discard_drafts(prefix)
        manifest = published
        if not commit.is_superseded(prefix, manifest):
            for suffix, staged in commit.still_staged(prefix, manifest).items():
                if not manifest.files[suffix].matches(staged):
                    raise interrupted_and_damaged(staged, DamageCode.CHECKSUM)
            return commit.apply(prefix, manifest)
    except DamageError:
        if not salvage:
            raise
    return _move_to_history(prefix, manifest)


def _remove_folder_links(path: Path) -> None:
    """Remove the links to folders from a draft. ckpt makes none, and a commit would move files out of their targets."""
    if path.is_dir() and disk.is_link(path):
        disk.remove(path)
    elif path.is_dir():
        for child in sorted(path.iterdir()):
            _remove_folder_links(child)


@contextmanager
def transaction(prefix: Prefix, path: Path) -> Iterator[None]:
    """Surround the staging and committing of one change, so that no failure leaves it half done.

    An `OSError` becomes a `WorkError` about `path`, which says whether the save took effect. The caller holds the lock.
    """
    try:
        if is_published(prefix):
            recover(prefix)
        commit.discard_drafts(prefix)
        yield
        commit.discard_drafts(prefix)
    except OSError as error:
        raise _failure(prefix, path, error) from error
    except BaseException:
        # Ctrl-C among the renames must not leave DeepFaceLab with half of each save.
        with suppress(OSError, CkptError):
            recover(prefix)
        raise


def _failure(prefix: Prefix, path: Path, error: OSError) -> WorkError:
    remedy = "Free some space" if error.errno in OUT_OF_SPACE else "Check the disk and close programs that use it"
    state = "The last whole save is intact"
    with suppress(OSError):  # if this fails too, the next writer cleans up
        if is_published(prefix):
            state = "The save itself is complete, and the next ckpt command that writes here moves it into place"
        else:
            commit.discard_drafts(prefix)
    return WorkError(f"{path}: saving failed ({error.strerror}). {state}. {remedy}, then try again.")


def _move_to_history(prefix: Prefix, manifest: Manifest) -> None:
    """Give up a commit: leave the live files alone, and keep both the state before it and what is left of its files."""
    adds, ids = {}, entry_folders.unused_ids(prefix)
    if prefix.entry_draft.is_dir() and _unshare_links(prefix, manifest):
        adds[f"{next(ids)}-replaced"] = prefix.entry_draft.name
    if prefix.staging.is_dir():
        write_record(prefix.staging, EntryRecord("interrupted", manifest.stem, manifest.files))
        adds[f"{next(ids)}-interrupted"] = prefix.staging.name
    commit.commit(prefix, Manifest(prefix.stem, adds=adds))
    log.warning("%s: an interrupted save cannot be finished, and is now in the history.", prefix.folder / prefix.stem)


def _unshare_links(prefix: Prefix, manifest: Manifest) -> bool:
    """Turn the draft's hard links to live files into copies. Return False if one was overwritten through its link."""
    kept = Prefix(prefix.entry_draft, manifest.stem)
    if any(fingerprint(kept.path(suffix)) != old for suffix, old in manifest.before.items()):
        return False
    for path in filter(_is_hard_linked, sorted(prefix.entry_draft.rglob("*"))):
        disk.remove(draft_path(prefix))
        write_durably(draft_path(prefix), copy_of(path))
        disk.replace(draft_path(prefix), path)
        disk.sync_folder(path.parent)
    return True


def _is_hard_linked(path: Path) -> bool:
    return path.is_file() and path.stat().st_nlink > 1
