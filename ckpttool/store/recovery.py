"""Finishing or discarding what an interrupted command left. The caller holds the lock."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckpttool.errors import CkptError, DamageError, WorkError
from ckpttool.store import commit, disk, entry_ids
from ckpttool.store.location import Location
from ckpttool.store.manifest import (
    Manifest,
    draft_path,
    fingerprint,
    interrupted_and_damaged,
    is_published,
    read_manifest,
)
from ckpttool.store.record import Record, write_record
from ckpttool.store.site import Site
from ckpttool.store.staging import copy_of, write_durably

OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

log = logging.getLogger(__name__)


def recover(site: Site, *, salvage: bool = False) -> None:
    """Finish a committed save and discard an uncommitted one. With `salvage`, a damaged one goes into the history."""
    manifest = Manifest(site.stem)
    try:
        published = read_manifest(site)
        if published is None:
            return commit.discard_drafts(site)
        manifest = published
        if not commit.is_overtaken(site, manifest):
            for suffix, staged in commit.still_staged(site, manifest).items():
                if not manifest.files[suffix].matches(staged):
                    raise interrupted_and_damaged(staged, "checksum")
            return commit.apply(site, manifest)
    except DamageError:
        if not salvage:
            raise
    return _abandon(site, manifest)


@contextmanager
def transaction(location: Location) -> Iterator[None]:
    """Surrounds the drafting and committing of one change, and leaves no draft behind."""
    site = location.site
    try:
        if is_published(site):
            recover(site)
        commit.discard_drafts(site)
        yield
        commit.discard_drafts(site)
    except OSError as error:
        raise _failure(location, error) from error
    except BaseException:
        # Ctrl-C among the renames must not leave DeepFaceLab with half of each save.
        with suppress(OSError, CkptError):
            recover(site)
        raise


def _failure(location: Location, error: OSError) -> WorkError:
    remedy = "Free some space" if error.errno in OUT_OF_SPACE else "Check the disk and close programs that use it"
    state = "The last whole save is intact"
    with suppress(OSError):  # the next writer tidies up otherwise
        if is_published(location.site):
            state = "The save itself is complete, and the next ckpt command that writes here moves it into place"
        else:
            commit.discard_drafts(location.site)
    return WorkError(f"{location.path}: saving failed ({error.strerror}). {state}. {remedy}, then try again.")


def _abandon(site: Site, manifest: Manifest) -> None:
    """Leave the live files alone, and keep both the state from before the save and what is left of the save."""
    adds, ids = {}, entry_ids.unused(site)
    if site.keeping.is_dir() and _detach(site, manifest):
        adds[f"{next(ids)}-replaced"] = site.keeping.name
    if site.staging.is_dir():
        write_record(site.staging, Record("interrupted", manifest.stem, manifest.files))
        adds[f"{next(ids)}-interrupted"] = site.staging.name
    commit.commit(site, Manifest(site.stem, adds=adds))
    log.warning("%s: an interrupted save cannot be finished, and is now in the history.", site.folder / site.stem)


def _detach(site: Site, manifest: Manifest) -> bool:
    """Turn kept files that are still links to live ones into copies. False if one was overwritten through its link."""
    kept = Site(site.keeping, manifest.stem)
    if any(fingerprint(kept.path(suffix)) != old for suffix, old in manifest.before.items()):
        return False
    for path in filter(_is_shared, sorted(site.keeping.rglob("*"))):
        disk.remove(draft_path(site))
        write_durably(draft_path(site), copy_of(path))
        disk.replace(draft_path(site), path)
        disk.sync_folder(path.parent)
    return True


def _is_shared(path: Path) -> bool:
    return path.is_file() and path.stat().st_nlink > 1
