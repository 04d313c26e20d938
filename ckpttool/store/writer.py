"""Saving a checkpoint. Every write of a model goes through a `Writer`, which `open_writer` makes."""

import errno
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.divergence import divergence_test
from ckpttool.errors import InputError, WorkError
from ckpttool.formats.hugging_face import cached_repository
from ckpttool.formats.source import Content, read_only, real_path, stop_holding
from ckpttool.store.history import (
    BEST,
    Entry,
    EntryDraft,
    best_entry,
    draft_copy,
    draft_replaced,
    drop_entries,
    list_entries,
    progress_of,
)
from ckpttool.store.locations.location import Location
from ckpttool.store.plain_files import unwritable
from ckpttool.store.transaction import commit, disk, entry_folders
from ckpttool.store.transaction.entry_folders import StoredScore, TrainingProgress
from ckpttool.store.transaction.manifest import FormerName, Manifest, fingerprint, publish
from ckpttool.store.transaction.prefix import PREVIEW, refuse_other_spelling
from ckpttool.store.transaction.recovery import locked, recover, transaction
from ckpttool.store.transaction.staging import FileDigest, content_of, copy_of, stage
from ckpttool.tensor import Array, Tensor


@contextmanager
def open_writer(
    location: Location, *, overwrite: bool, keep: bool, recent: int = 0, salvage: bool = False
) -> Iterator["Writer"]:
    """Lock a location, and yield a writer for it.

    Args:
        location: Where to save.
        overwrite: Whether files may be there already.
        keep: Whether the first save moves those files into the history.
        recent: How many of the writer's own earlier saves stay in the history.
        salvage: As in `write_lock`.
    """
    with write_lock(location, salvage=salvage):
        if not overwrite and (existing := list(location.files().values())):
            raise InputError(f"{existing[-1]}: already exists. Choose another destination, or replace it with --force.")
        with closing(Writer(location, keep=keep, recent=recent)) as writer:
            yield writer


@contextmanager
def write_lock(location: Location, *, salvage: bool = False) -> Iterator[None]:
    """Lock out other ckpt commands, and finish any interrupted save.

    If that save is damaged, this raises an error or, with `salvage`, moves what is left of it into the history.
    """
    if location.format.write is None:
        raise read_only(location.path, location.format.description)
    location.prefix.require_storable()
    _refuse_hub_cache(location)
    stop_holding(location.owns)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(location.prefix))
            disk.require_writable(location.prefix.folder)
            recover(location.prefix, salvage=salvage)
            if location.prefix.requests.exists():  # left by a run that was killed
                disk.remove(location.prefix.requests)
        except OSError as error:
            raise unwritable(location.path, error) from error
        yield


@contextmanager
def locked_transaction(location: Location) -> Iterator[None]:
    """Lock a location and begin a transaction, in which an `EntryDraft` can be made and committed."""
    with write_lock(location), transaction(location.prefix, location.path):
        yield


@dataclass(frozen=True)
class _Save:
    """What a writer has put in place."""

    files: dict[str, FileDigest]
    progress: TrainingProgress


class Writer:
    """Saves checkpoints to one locked location. Any thread may call it, and calls run one at a time.

    Attributes:
        saves: How many saves it has finished.
        kept: The id of the history's entry with what the first save replaced.
        stamps: The stamps of the files as the writer found or last left them. Empty if there are none.
        copy_of_original: The entry that `protect` made of the state before the first save, if it made one.
    """

    def __init__(self, location: Location, *, keep: bool, recent: int = 0) -> None:
        self.location = location
        self.prefix = location.prefix
        self.saves = 0
        self.kept: str | None = None
        self.copy_of_original: Entry | None = None
        self.stamps = location.stamps()
        self._expected_fingerprints = self._fingerprints()
        self._keep, self._recent = keep, recent
        self._recent_ids: list[str] = []
        self._last_save: _Save | None = None
        self._copy_of_live: Entry | None = None  # an entry known to hold the same bytes as the live files
        self._protections: Counter[str] = Counter()
        self._mutex, self._is_closed = threading.Lock(), False

    def save(self, checkpoint: Checkpoint, preview: bytes | None = None, *, finite_only: bool = False) -> None:
        """Replace what is at the location with `checkpoint`, atomically.

        Args:
            checkpoint: What to write. Its tensors are read as they are written.
            preview: A PNG picture of the model's output. Any older picture is removed either way.
            finite_only: Refuse NaN and infinity even in a new file. They never replace an existing one.

        Raises:
            WorkError: If the save failed, or another program saved here meanwhile.
                The model is wholly old or wholly new, and the message says which.
        """
        if finite_only or self.stamps:
            checkpoint = checkpoint.map(partial(self._require_finite, checkpoint))
        contents = self.location.contents(checkpoint)
        self._save_files(contents, TrainingProgress.of(checkpoint), checkpoint.nbytes, preview)

    def restore(self, entry: Entry) -> None:
        """Put the files of a history's entry back, byte for byte, unless they are the live ones already."""
        if entry == self._copy_of_live:
            return
        contents = {suffix: copy_of(file) for suffix, file in entry.location.including_temporaries().files().items()}
        if (location := self.location.covering(contents)) != self.location:
            self.location = location
            self.stamps, self._expected_fingerprints = location.stamps(), self._fingerprints()
        progress = TrainingProgress(entry.iteration, entry.loss)
        self._save_files(contents, progress, entry.nbytes, entry.location.read_preview())
        self._copy_of_live = entry

    def keep_if_best(self, score: StoredScore) -> bool:
        """Copy the live files into the history if their score beats the best entry's, and return whether it does.

        The same commit drops the entry that was the best. The new one has a label, so it is never pruned.
        """
        with self._exclusively(), transaction(self.prefix, self.location.path):
            best = best_entry(self.location, score.conditions)
            if best and best.score and best.score.value <= score.value:
                return False
            draft = draft_copy(self.location)
            if not self._is_unchanged():  # the score is not that of another program's save
                return False
            draft.commit(BEST, progress_of(draft.location), label=BEST, score=score, drops=[best.id] if best else [])
            return True

    def snapshot(self, label: str | None) -> Entry:
        """Copy the live files into the history, unless that would leave no room for the next save."""
        with self._exclusively(), transaction(self.prefix, self.location.path):
            disk.require_space(self.prefix.sidecar, 2 * sum(size for size, _ in self.stamps.values()))
            draft = draft_copy(self.location)
            if not self._is_unchanged():
                raise WorkError(f"{self.location.path}: another program changed the model, so no snapshot was taken.")
            return draft.commit("snapshot", progress_of(draft.location), label=label)

    def close(self) -> None:
        """Wait for any save in another thread and refuse further ones, so that none outlasts the lock."""
        with self._mutex:
            self._is_closed = True

    # One save

    def _save_files(
        self, contents: Mapping[str, Content], progress: TrainingProgress, nbytes: int, preview: bytes | None
    ) -> None:
        """Stage these files and commit them. `nbytes` is the least disk space that they need."""
        prefix = self.prefix
        with self._exclusively(), transaction(prefix, self.location.path):
            if self._last_save is None:
                for suffix in sorted(contents.keys() - self.stamps.keys()):
                    refuse_other_spelling(prefix.path(suffix))
            prefix.require_reachable(contents)
            disk.require_space(prefix.sidecar, nbytes)
            picture = {PREVIEW: content_of(preview)} if preview else {}
            staged = stage(prefix.within(prefix.staging), {**picture, **contents})
            save = _Save({suffix: staged[suffix] for suffix in contents}, progress)

            reason = self._draft_entry() if self._is_unchanged() else None
            if not self._is_unchanged():
                raise self._set_aside(save)
            entry_id = self._next_id()
            adds = {f"{entry_id}-{reason}": prefix.entry_draft.name} if reason else {}
            recent = [*self._recent_ids, entry_id] if reason == "training" else []
            before = self._fingerprints()
            if not preview and (stale := fingerprint(prefix.path(PREVIEW))):  # it shows the model being replaced
                before[PREVIEW] = stale
            manifest = Manifest(prefix.stem, staged, before, adds, recent[: -self._recent], self._former_name())

            publish(prefix, manifest)
            # The save now counts even if `apply` fails, since the next transaction finishes it.
            self._last_save, self._recent_ids, self._copy_of_live = save, recent[-self._recent :], None
            if reason == "replaced":
                self.kept = entry_id
            commit.apply(prefix, manifest)
            if not all(prefix.path(suffix).is_file() for suffix in save.files):
                raise OSError(errno.ENOENT, "the saved files are gone")
            self.stamps, self._expected_fingerprints = self.location.stamps(), self._fingerprints()
            self.saves += 1

    def _draft_entry(self) -> str | None:
        """Draft an entry of the files about to be replaced, if they are to be kept, and return the entry's reason."""
        keeps_own_save = self._last_save is not None and self._recent
        keeps_original = self._last_save is None and self._keep and self.stamps
        if not (keeps_own_save or keeps_original):
            return None
        replaced = self._last_save or _Save({}, progress_of(self.location))
        try:
            draft = draft_replaced(self.location, replaced.files)
        except (InputError, FileNotFoundError):
            if self._is_unchanged():
                raise
            return None
        reason = "training" if self._last_save else "replaced"
        draft.write_record(reason, replaced.progress)
        return reason

    def _next_id(self) -> str:
        return entry_folders.next_id(self.prefix)

    def _former_name(self) -> FormerName | None:
        """Return the model of another name that the commit is to remove. Only a rename has one."""
        return None

    def _is_unchanged(self) -> bool:
        """Return whether no other program has saved here since this writer began or last saved."""
        # Time stamps alone would not do: exFAT's are coarse, and a cloud drive may reset them when it syncs.
        try:
            if (self.location.stamps(), self._fingerprints()) == (self.stamps, self._expected_fingerprints):
                return True
            files, digests = self.location.files(), self._last_save.files if self._last_save else {}
            if not files or files.keys() != digests.keys():
                return False
            return all(digests[suffix].matches(path) for suffix, path in files.items())
        except InputError:  # a file vanished or changed while it was read
            return False

    def _fingerprints(self) -> dict[str, str | None]:
        return {suffix: fingerprint(path) for suffix, path in self.location.files().items()}

    def _set_aside(self, save: _Save) -> WorkError:
        """Put the staged files in the history, not over another program's save, and return the error to raise."""
        staged = self.location.moved_to(self.prefix.within(self.prefix.staging))
        entry = EntryDraft(self.location, staged, save.files).commit("unsaved", save.progress)
        return WorkError(
            f"{self.location.path}: another program changed the model meanwhile, so ckpt left it alone. "
            f"This save is in the history as {entry.id}; close DeepFaceLab before you try again or restore it."
        )

    def _require_finite(self, checkpoint: Checkpoint, part: Part, key: str, tensor: Tensor) -> Tensor:
        shows_divergence = divergence_test(checkpoint, part, key)

        def check(chunk: Array) -> Array:
            if not np.isfinite(chunk).all() and shows_divergence(chunk):
                raise WorkError(
                    f"{self.location.path}: not saved, because {part.name}/{key} holds NaN or infinity, "
                    "which never replace a saved model. What was there is intact. `ckpt verify` finds stored ones."
                )
            return chunk

        return replace(tensor.map(check), tie=tensor.tie) if tensor.is_float else tensor

    @contextmanager
    def _exclusively(self) -> Iterator[None]:
        with self._mutex:
            if self._is_closed:
                raise WorkError(f"{self.location.path}: not saved, because this writer has given up its lock.")
            yield

    # Keeping a good save when training collapses

    def protect(self, last_iteration: int, label: str, *, with_original: bool) -> Entry | None:
        """Copy this writer's newest save up to `last_iteration` into a labelled entry, which is never pruned.

        If there is no such save, `with_original` falls back on what was there before the first. Otherwise return None.
        """
        with self._exclusively(), transaction(self.prefix, self.location.path):
            live = self._last_save
            live_qualifies = (live.progress.iteration or 0) <= last_iteration if live else with_original
            if self._copy_of_live or live_qualifies:
                progress = live.progress if live else progress_of(self.location)
                entry = self._copy_of_live or self._labelled_copy(self.location, progress, label)
                self._copy_of_live, is_original = entry, not live
            elif save := self._earlier_save(last_iteration, with_original):
                entry = self._labelled_copy(save.location, TrainingProgress(save.iteration, save.loss), label)
                is_original = save.id == self.kept
            else:
                return None
        self._protections[entry.id] += 1
        if is_original:
            self.copy_of_original = entry
        return entry

    def release(self, entry: Entry) -> None:
        """Undo one call of `protect`. Undoing the last one drops the entry."""
        self._protections[entry.id] -= 1
        if not self._protections[entry.id]:
            self._copy_of_live = None
            with self._exclusively():
                drop_entries(self.location, [entry.id])

    def drop_saves(self, iterations: range = range(2**63)) -> None:
        """Drop this writer's earlier saves from the history: all, or those of these iterations."""
        if not self._recent_ids:
            return
        own = (entry for entry in list_entries(self.location) if entry.id in self._recent_ids)
        if ids := [entry.id for entry in own if (entry.iteration or 0) in iterations]:
            with self._exclusively():
                drop_entries(self.location, ids)
            self._recent_ids = [each for each in self._recent_ids if each not in ids]

    def _earlier_save(self, last_iteration: int, with_original: bool) -> Entry | None:
        for entry in list_entries(self.location):
            is_own_save = entry.id in self._recent_ids and (entry.iteration or 0) <= last_iteration
            if is_own_save or (with_original and entry.id == self.kept):
                return entry
        return None

    def _labelled_copy(self, source: Location, progress: TrainingProgress, label: str) -> Entry:
        return draft_copy(source, owner=self.location).commit("snapshot", progress, label=label)


def _refuse_hub_cache(location: Location) -> None:
    """Refuse to change Hugging Face's cache, from which every program would get the changed model as the hub's own."""
    if cached_repository(real_path(location.prefix.folder)):
        raise read_only(location.path, "a model in Hugging Face's cache")
