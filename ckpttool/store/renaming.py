"""Giving a model in a folder another name, which renames every one of its files.

The new model is committed before the old one goes, and the history moves in between. A crash may therefore leave
the model under both names, but never under none, and the history is always with a whole model.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ckpttool.errors import InputError, WorkError
from ckpttool.store import disk
from ckpttool.store.commit import commit
from ckpttool.store.discovery import BACKUPS, DATA
from ckpttool.store.keeping import add_entry, copy_files, progress_of
from ckpttool.store.location import Location
from ckpttool.store.manifest import Manifest, fingerprint
from ckpttool.store.model_folder import ModelFolder
from ckpttool.store.record import Record
from ckpttool.store.recovery import transaction
from ckpttool.store.site import PREVIEW, SIDECAR, Site
from ckpttool.store.writer import Writer, writing

_HISTORY = f"{SIDECAR}/history"
# All that belongs to a model and that no save writes. The last three are DeepFaceLab's.
_BELONGINGS = (_HISTORY, PREVIEW, BACKUPS, "_history", "_model.dfm")


@contextmanager
def renaming(old: Writer, stem: str) -> Iterator[Writer]:
    """A writer for the new name. Once it has saved, the old model goes into the history, and that moves over."""
    new = ModelFolder(Site(old.site.folder, stem))
    _require_free(new)
    with writing(new, overwrite=False, keep=False) as writer, transaction(old.location):
        # A copy, since links would be shared with live files for as long as the old model stands.
        files = copy_files(old.location)
        record = Record("replaced", old.site.stem, files, progress_of(old.location))
        yield writer
        if old.location.stamps() != old.stamps:
            raise WorkError(
                f"{new.path}: another program saved {old.site.stem} meanwhile, so it stays beside {stem}. "
                "Close DeepFaceLab, and delete the one that you do not want."
            )
        entry_id = add_entry(old.site, old.site.keeping, record)
        _move_belongings(old.site, new.site)
        writer.kept = entry_id
        _remove(old.location)


def _require_free(new: ModelFolder) -> None:
    # Asking the disk, too, catches a name that differs only in case where that is the same name.
    places = [*new.files().values(), *map(new.site.path, (DATA, *_BELONGINGS))]
    if taken := next((path for path in places if path.exists()), None):
        raise InputError(f"{taken}: the name is in use in this folder, and renaming replaces nothing. Choose another.")


def _move_belongings(old: Site, new: Site) -> None:
    for suffix in _BELONGINGS:
        if old.path(suffix).exists():
            disk.replace(old.path(suffix), new.path(suffix))
    for folder in (new.sidecar, old.sidecar, new.folder):
        disk.sync_folder(folder)


def _remove(old: Location) -> None:
    """`data.dat` first, which is what DeepFaceLab lists a model by."""
    files = {suffix: fingerprint(path) for suffix, path in reversed(old.files().items())}
    commit(old.site, Manifest(old.site.stem, before=files))
