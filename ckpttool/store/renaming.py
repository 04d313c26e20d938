"""Giving a model in a folder another name, which renames every one of its files.

It is one commit under the new name, whose manifest also lists the files of the old one. From the commit point on,
readers no longer see those, and find the history under the new name.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from ckpttool.errors import InputError, WorkError
from ckpttool.store import entry_ids
from ckpttool.store.discovery import DATA
from ckpttool.store.keeping import copy_files, progress_of
from ckpttool.store.manifest import FormerName, fingerprint
from ckpttool.store.model_folder import ModelFolder
from ckpttool.store.record import Record, write_record
from ckpttool.store.site import BELONGINGS, PREVIEW, Site
from ckpttool.store.writer import Writer, exclusively


@contextmanager
def renaming(old: Writer, stem: str) -> Iterator[Writer]:
    """Yield a writer for the name `stem`, whose one save replaces the model that `old` holds the lock of."""
    new = ModelFolder(Site(old.site.folder, stem))
    new.site.require_storable()
    _require_free(new)
    with exclusively(new), closing(_RenamingWriter(new, old)) as writer:
        _require_free(new)  # taking the lock may have finished another command's save
        yield writer


class _RenamingWriter(Writer):
    def __init__(self, location: ModelFolder, old: Writer) -> None:
        super().__init__(location, keep=True)
        self._old = old

    def _draft_entry(self) -> str:
        # A copy, since hard links would be shared with live files if another program went on using the old name.
        files = copy_files(self._old.location, owner=self.site)
        write_record(self.site.keeping, Record("replaced", self._old.site.stem, files, progress_of(self._old.location)))
        return "replaced"

    def _unused_id(self) -> str:
        return next(entry_ids.unused(self._old.site))

    def _former_name(self) -> FormerName:
        old = self._old
        # `data.dat` goes first, as DeepFaceLab lists a model by it.
        files = {suffix: fingerprint(old.site.path(suffix)) for suffix in (*reversed(old.location.files()), PREVIEW)}
        if old.location.stamps() != old.stamps:
            raise WorkError(
                f"{old.location.path}: another program saved {old.site.stem} meanwhile, so it was not renamed. "
                "Close DeepFaceLab, and try again."
            )
        return FormerName(old.site.stem, files)


def _require_free(new: ModelFolder) -> None:
    # Asking the disk, too, catches a name that differs only in case where that is the same name.
    places = [*new.files().values(), *map(new.site.path, (DATA, *BELONGINGS))]
    if taken := next((path for path in places if path.exists()), None):
        raise InputError(f"{taken}: the name is in use in this folder, and renaming replaces nothing. Choose another.")
