"""The one way in which a checkpoint is written."""

import errno
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np

from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.errors import CkptError, InputError, WorkError
from ckpttool.formats.source import read_only, stop_holding
from ckpttool.store import commit, disk, entry_ids
from ckpttool.store.catalog import Entry, entries_of, entry_by_id
from ckpttool.store.keeping import add_entry, copy_files, preview_of, progress_of, take_over_files
from ckpttool.store.location import Location
from ckpttool.store.lock import locked
from ckpttool.store.manifest import FormerName, Manifest, fingerprint, publish
from ckpttool.store.model_folder import with_temporaries
from ckpttool.store.read_only import ReadOnly
from ckpttool.store.record import Progress, Record, write_record
from ckpttool.store.recovery import OUT_OF_SPACE, recover, transaction
from ckpttool.store.site import PREVIEW
from ckpttool.store.spelling import refuse_other_spelling
from ckpttool.store.staging import Content, Receipt, content_of, copy_of, stage
from ckpttool.tensor import Array, Tensor


class Writer:
    """Saves to one location, whose lock is held. Made by `writing`. Any thread may save; saves take turns."""

    def __init__(self, location: Location, *, keep: bool, recent: int = 0) -> None:
        self.location = location
        self.site = location.site
        self.saves = 0
        self.kept: str | None = None
        """The id under which the history has what was first replaced."""
        self.copy_of_original: Entry | None = None
        """The entry that `protect` made of what was there before the first save, if it made one."""
        self.stamps = location.stamps()
        self._seen = self._fingerprints()
        self._keep, self._recent = keep, recent
        self._recent_ids: list[str] = []
        self._last_save: tuple[dict[str, Receipt], Progress] | None = None
        self._copy_of_live: Entry | None = None
        self._protections: Counter[str] = Counter()
        self._turn, self._is_closed = threading.Lock(), False

    def save(self, checkpoint: Checkpoint, preview: bytes | None = None, *, finite_only: bool = False) -> None:
        """Replace what is there, whole or not at all. `preview` is a PNG picture to replace the last one."""
        if finite_only or self.stamps:
            checkpoint = checkpoint.map(self._finite)
        self.save_files(self.location.contents(checkpoint), Progress.of(checkpoint), checkpoint.nbytes, preview)

    def save_files(
        self,
        contents: Mapping[str, Content],
        progress: Progress,
        nbytes: int,
        preview: bytes | None = None,
    ) -> None:
        """Like `save`, for ready files: by suffix, in the order in which they go live, and at least `nbytes` in all."""
        attached = {PREVIEW: content_of(preview)} if preview else {}
        with self._taking_turn(), transaction(self.location):
            for suffix in () if self._last_save else sorted(contents.keys() - self.stamps.keys()):
                refuse_other_spelling(self.site.path(suffix))
            disk.require_space(self.site.sidecar, nbytes)
            staged = stage(self.site.within(self.site.staging), {**attached, **contents})
            receipts = {suffix: staged[suffix] for suffix in contents}
            reason = self._draft_entry() if self._is_unchanged() else None
            if not self._is_unchanged():
                raise self._yield_to_other_writer(Record("unsaved", self.site.stem, receipts, progress))
            entry_id = self._unused_id()
            recent = [*self._recent_ids, entry_id] if reason == "training" else []
            adds = {f"{entry_id}-{reason}": self.site.keeping.name} if reason else {}
            before = self._fingerprints()
            if not preview and (stale := fingerprint(self.site.path(PREVIEW))):  # it shows the model that goes
                before[PREVIEW] = stale
            manifest = Manifest(self.site.stem, staged, before, adds, recent[: -self._recent], self._former_name())
            publish(self.site, manifest)
            self._copy_of_live = None
            if reason == "replaced":
                self.kept = entry_id
            self._last_save, self._recent_ids = (receipts, progress), recent[-self._recent :]
            commit.apply(self.site, manifest)
            self._confirm(receipts)
            self.saves += 1

    def restore(self, entry: Entry) -> None:
        """Put the files of an entry of the history back, byte for byte, unless they are the live ones already."""
        if entry == self._copy_of_live:
            return
        contents = {suffix: copy_of(file) for suffix, file in with_temporaries(entry.location).files().items()}
        self.save_files(contents, Progress(entry.iteration, entry.loss), entry.nbytes, preview_of(entry.location))
        self._copy_of_live = entry

    def protect(self, last_iteration: int, label: str, *, with_original: bool) -> Entry | None:
        """Copy this writer's newest save up to `last_iteration` into a labelled entry, which nothing prunes.

        With `with_original`, what was there before its first save is the last resort. Returns None if there is none.
        """
        with self._taking_turn(), transaction(self.location):
            is_live_good = self._copy_of_live or (
                (self._last_save[1].iteration or 0) <= last_iteration if self._last_save else with_original
            )
            if is_live_good:
                progress = self._last_save[1] if self._last_save else progress_of(self.location)
                entry = self._copy_of_live or self._labelled_copy(self.location, progress, label)
                self._copy_of_live, is_original = entry, not self._last_save
            elif save := self._earlier_save(last_iteration, with_original):
                entry = self._labelled_copy(save.location, Progress(save.iteration, save.loss), label)
                is_original = save.id == self.kept
            else:
                return None
        self._protections[entry.id] += 1
        if is_original:
            self.copy_of_original = entry
        return entry

    def release(self, entry: Entry) -> None:
        """Undo one call of `protect`. The last one drops the entry."""
        self._protections[entry.id] -= 1
        if not self._protections[entry.id]:
            self._copy_of_live = None
            self._drop([entry.id])

    def drop_saves(self, iterations: range = range(2**63)) -> None:
        """Drop this writer's earlier saves: all, or those of these iterations."""
        if not self._recent_ids:
            return
        own = (entry for entry in entries_of(self.location) if entry.id in self._recent_ids)
        if ids := [entry.id for entry in own if (entry.iteration or 0) in iterations]:
            self._drop(ids)
            self._recent_ids = [each for each in self._recent_ids if each not in ids]

    def close(self) -> None:
        """Wait for a save in another thread and allow no more, so that none outlasts the lock."""
        with self._turn:
            self._is_closed = True

    @contextmanager
    def _taking_turn(self) -> Iterator[None]:
        with self._turn:
            if self._is_closed:
                raise WorkError(f"{self.location.path}: not saved, because this writer has given up its lock.")
            yield

    def _drop(self, ids: list[str]) -> None:
        with self._taking_turn(), transaction(self.location):
            commit.commit(self.site, Manifest(self.site.stem, drops=ids))

    def _earlier_save(self, last_iteration: int, with_original: bool) -> Entry | None:
        for entry in entries_of(self.location):
            is_own_save = entry.id in self._recent_ids and (entry.iteration or 0) <= last_iteration
            if is_own_save or (with_original and entry.id == self.kept):
                return entry
        return None

    def _labelled_copy(self, source: Location, progress: Progress, label: str) -> Entry:
        record = Record("snapshot", source.site.stem, copy_files(source, owner=self.site), progress, label)
        return entry_by_id(self.location, add_entry(self.site, self.site.keeping, record))

    def _unused_id(self) -> str:
        return next(entry_ids.unused(self.site))

    def _former_name(self) -> FormerName | None:
        return None

    def _draft_entry(self) -> str | None:
        """Make ready to keep the state that is about to be replaced, and say why. None if it is not kept."""
        if not (self._recent if self._last_save else self._keep and self.stamps):
            return None
        known, progress = self._last_save or ({}, progress_of(self.location))
        try:
            files = take_over_files(self.location, known)
        except (InputError, FileNotFoundError):
            if self._is_unchanged():
                raise
            return None
        reason = "training" if self._last_save else "replaced"
        write_record(self.site.keeping, Record(reason, self.site.stem, files, progress))
        return reason

    def _is_unchanged(self) -> bool:
        """Time stamps alone would not do: exFAT's are coarse, and a syncing drive may set them anew."""
        try:
            if (self.location.stamps(), self._fingerprints()) == (self.stamps, self._seen):
                return True
            files, (receipts, _) = self.location.files(), self._last_save or ({}, None)
            if not files or files.keys() != receipts.keys():
                return False
            return all(receipts[suffix].matches(path) for suffix, path in files.items())
        except InputError:  # a file went or changed while it was looked at
            return False

    def _confirm(self, receipts: Mapping[str, Receipt]) -> None:
        if not all(self.site.path(suffix).is_file() for suffix in receipts):
            raise OSError(errno.ENOENT, "the saved files are gone")
        self.stamps, self._seen = self.location.stamps(), self._fingerprints()

    def _fingerprints(self) -> dict[str, str | None]:
        return {suffix: fingerprint(path) for suffix, path in self.location.files().items()}

    def _yield_to_other_writer(self, record: Record) -> WorkError:
        entry_id = add_entry(self.site, self.site.staging, record)
        return WorkError(
            f"{self.location.path}: another program changed the model meanwhile, so ckpt left it alone. "
            f"This save is in the history as {entry_id}; close DeepFaceLab before you try again or restore it."
        )

    def _finite(self, part: Part, key: str, tensor: Tensor) -> Tensor:
        def check(chunk: Array) -> Array:
            if not np.isfinite(chunk).all():
                raise WorkError(
                    f"{self.location.path}: not saved, because {part.name}/{key} holds NaN or infinity, "
                    "which never replace a saved model. What was there is intact. `ckpt verify` finds stored ones."
                )
            return chunk

        return tensor.map(check) if tensor.is_float else tensor


@contextmanager
def writing(location: Location, *, overwrite: bool, keep: bool, recent: int = 0) -> Iterator[Writer]:
    """With `keep`, what is first replaced goes into the history. So do this writer's last `recent` earlier saves."""
    with exclusively(location):
        if not overwrite and (existing := list(location.files().values())):
            raise InputError(f"{existing[-1]}: already exists. Choose another destination, or replace it with --force.")
        with closing(Writer(location, keep=keep, recent=recent)) as writer:
            yield writer


@contextmanager
def exclusively(location: Location, *, salvage: bool = False) -> Iterator[None]:
    """Take the lock and finish any interrupted save."""
    if isinstance(location, ReadOnly):
        raise read_only(location.path, location.kind)
    location.site.require_storable()
    stop_holding(location.site.owns)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(location.site))
            disk.require_writable(location.site.folder)
            recover(location.site, salvage=salvage)
        except OSError as error:
            raise unwritable(location.path, error) from error
        yield


def unwritable(path: Path, error: OSError) -> CkptError:
    if error.errno in OUT_OF_SPACE:
        return WorkError(f"{path}: cannot be written ({error.strerror}). Free some space, then try again.")
    return InputError(f"{path}: cannot be written ({error.strerror}). Choose a place that you may write to.")
