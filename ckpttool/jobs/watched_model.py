"""`ckpt watch --serve`: what the page shows of a model that another program trains, of which ckpt sees the saves."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeAlias, TypeVar

import numpy as np

from ckpttool.checkpoint import Checkpoint, Table
from ckpttool.data.batches import Batch, sample_count
from ckpttool.engines.placement import Placement
from ckpttool.errors import CkptError, InputError, WorkError
from ckpttool.families.family import PLAIN_VIEW
from ckpttool.families.registry import family_of, loss_names
from ckpttool.formats.source import holding_files
from ckpttool.jobs.running import OpenModel, on_device
from ckpttool.segments import TrainingRecord
from ckpttool.store import (
    AUTOBACKUP,
    Entry,
    Location,
    Stamps,
    check_label,
    draft_copy,
    list_entries,
    locked_transaction,
    progress_of,
    require_space,
)
from ckpttool.train.control import Status
from ckpttool.train.inference import run_model
from ckpttool.train.live_previews import Picture, SavedPreviews
from ckpttool.train.loss_history import LossHistory, Mark
from ckpttool.train.outputs import stored_batch
from ckpttool.train.preview import PREVIEW_SAMPLES, encode_preview
from ckpttool.train.requests import Requests
from ckpttool.verification.collapse import Collapse, conditions_digest, find_collapse
from ckpttool.web.subject import Description, finished, headings_by_view, no_saved_preview

T = TypeVar("T")
_Key: TypeAlias = tuple[str, int, int | None]  # the view, the faces, and the iteration or None for the newest

_MAX_MARKS, _MAX_CACHED = 1000, 8
_LONGEST_WAIT = 0.5  # seconds. On Windows, Ctrl-C does not interrupt a thread that waits for an event


class WatchedModel:
    """The page's `Subject` for `watch`. The thread that watches serves the page's requests between its polls.

    It reads only ckpt's own copies of the saves, so it holds none of the trainer's files open. Previews show the faces
    that are stored in the model, and are drawn on the CPU.

    Attributes:
        wants_stop: Whether the page has asked to end the watching.
    """

    def __init__(self, location: Location) -> None:
        self._location, self.wants_stop = location, False
        self.description = Description.of(Checkpoint({}), location.path, is_watched=True)
        iteration = None
        with suppress(InputError):  # the trainer may be rewriting the file
            iteration = location.read_summary().iteration
        self._status = Status("starting", iteration or 0, 0, saved_iteration=iteration)
        self._history = LossHistory((), 0, Table(), np.empty((0, 0)))
        self._marks: list[Mark] = []
        self._newest: Entry | None = None
        self._is_drawable = False
        self._entries: dict[int, Entry] = {}
        self._batch: Batch | None = None
        self._pictures: dict[_Key, Picture] = {}
        self._saved = SavedPreviews()
        self._drawings: Requests[_Key, Picture] = Requests()
        self._snapshots: Requests[str | None, Entry] = Requests()
        self._is_asked = threading.Event()

    # For the server

    def status(self) -> Status:
        return self._status

    def history(self) -> LossHistory:
        return self._history

    def marks(self) -> list[Mark]:
        return self._marks

    def preview(self, view: str, faces: int) -> Future[Picture]:
        picture, newest = self.last_preview(view, faces), self._newest
        if picture and newest and picture.iteration == newest.iteration:
            return finished(picture)
        return self._ask_to_draw((view, faces, None))

    def last_preview(self, view: str, faces: int) -> Picture | None:
        return self._pictures.get((view, faces, None))

    def saves(self) -> list[int]:
        return sorted({*self._saved.iterations(), *self._entries})

    def saved_preview(self, iteration: int) -> Future[Picture]:
        if png := self._saved.png(iteration):
            return finished(Picture(iteration, png))
        if picture := self._pictures.get((PLAIN_VIEW, 0, iteration)):
            return finished(picture)
        return self._ask_to_draw((PLAIN_VIEW, 0, iteration))

    def save(self) -> Future[int]:
        raise WorkError("ckpt only watches this model. Save it in the program that trains it.")

    def snapshot(self, label: str | None) -> Future[Entry]:
        if label is not None:
            check_label(label)
        future = self._snapshots.add(label)
        self._is_asked.set()
        return future

    def stop(self) -> None:
        self.wants_stop = True
        self._is_asked.set()

    def _ask_to_draw(self, key: _Key) -> Future[Picture]:
        if self.description.no_preview:
            raise WorkError(self.description.no_preview)
        future = self._drawings.add(key)
        self._is_asked.set()
        return future

    # For the thread that watches

    def saw(self, save: Checkpoint, stamps: Stamps, collapse: Collapse | None = None) -> None:
        """Show the state of a save, whether or not it is healthy, unless that is unreadable.

        `collapse` is one that only the comparison with earlier saves has shown.
        """
        if save.iteration is None:
            return
        before, iteration, names = self._status, save.iteration, tuple(loss_names(save))
        marks = [mark for mark in self._marks if mark.iteration <= iteration]
        marks += [Mark(each.first, "change") for each in TrainingRecord.of(save).segments[1:]]
        speed, saved_at = None, max(modified for _, modified in stamps.values()) / 1e9
        if before.saved_at and before.saved_at < saved_at and before.iteration < iteration:
            speed = (iteration - before.iteration) / (saved_at - before.saved_at)
            if conditions_digest(save.options) != conditions_digest(self.description.options):
                marks.append(Mark(before.iteration + 1, "change"))
        if collapse := collapse or find_collapse(save):
            marks.append(Mark(collapse.iteration, "collapse"))
        marks.append(Mark(iteration, "save"))
        self._marks = sorted(set(marks))[-_MAX_MARKS:]
        self._history = LossHistory(names, iteration, save.loss_history, np.empty((0, len(names))))
        self._is_drawable = family_of(save) is not None
        named = Description.of(save, self._location.path)
        self.description = replace(self.description, name=named.name, family=named.family, options=named.options)
        losses = dict(zip(names, save.loss_history.values[-1:].ravel().tolist(), strict=False))
        goal = save.options.get("target_iter")
        last = int(goal) if isinstance(goal, int | np.integer) and goal > iteration else None
        self._status = Status("watching", iteration, 0, last, losses, speed, iteration, saved_at, before.snapshot)

    def warn(self, messages: list[str]) -> None:
        """Show these warnings in place of any earlier ones."""
        self._status = replace(self._status, state="watching", warnings=tuple(messages))

    def kept(self, entry: Entry) -> None:
        """Draw the preview of a healthy save from its copy. The picture is kept for longer than the copy."""
        self._newest, self._batch = entry, None
        self.description = replace(self.description, no_preview=None)
        try:
            if not self._is_drawable:
                raise InputError("ckpt can draw only the saves of a whole SAEHD, AMP, Quick96 or XSeg model.")
            own = (each for each in reversed(list_entries(self._location)) if each.reason != AUTOBACKUP)
            self._entries = {each.iteration: each for each in own if each.iteration}
            self._pictures = {}
            self._saved.add(self._draw((PLAIN_VIEW, 0, None)))
        except Exception as error:  # such as a missing engine, or too little memory. The backups must go on
            self.description = replace(self.description, views={}, no_preview=f"There is no preview. {error}")

    def serve_for(self, seconds: float) -> None:
        """Serve the page's requests for about this long, or until it asks to stop."""
        end = time.monotonic() + seconds
        while not self.wants_stop and (left := end - time.monotonic()) > 0:
            self._is_asked.clear()
            if self._status.state != "starting" and (self._snapshots or self._drawings):
                self._serve_one()
            else:
                self._is_asked.wait(min(left, _LONGEST_WAIT))

    def end(self) -> None:
        self._status = replace(self._status, state="ended")
        for requests in (self._drawings, self._snapshots):
            requests.close("Watching has ended.")

    def _serve_one(self) -> None:
        if self._snapshots:
            label = self._snapshots.waiting()[0]
            _complete(self._snapshots.take(label), partial(self._keep_for_good, label))
        else:
            key = self._drawings.waiting()[0]
            _complete(self._drawings.take(key), partial(self._draw, key))

    def _keep_for_good(self, label: str | None) -> Entry:
        """Copy the newest healthy save to an entry that `watch` does not drop."""
        newest = self._require_newest()
        sizes = [size for size, _ in newest.location.stamps().values()]
        with locked_transaction(self._location):
            require_space(self._location.prefix.sidecar, sum(sizes) + max(sizes, default=0))  # as `watch` does
            draft = draft_copy(newest.location, owner=self._location)
            entry = draft.commit("snapshot", progress_of(draft.location), label=label)
        self._status = replace(self._status, snapshot=entry)
        return entry

    @holding_files()
    def _draw(self, key: _Key) -> Picture:
        view, faces, iteration = key
        if picture := self._pictures.get(key):
            return picture
        if (entry := self._require_newest() if iteration is None else self._entries.get(iteration)) is None:
            raise no_saved_preview(iteration or 0)
        png = on_device(None, "cpu", partial(self._run_model, entry, view, faces))
        picture = Picture(entry.iteration or 0, png)
        self._pictures = dict([*self._pictures.items(), (key, picture)][-_MAX_CACHED:])
        return picture

    def _run_model(self, entry: Entry, name: str, faces: int, placement: Placement) -> bytes:
        """Draw one view of a copy. All copies are drawn with the faces of the newest, so that they can be compared."""
        opened = OpenModel.at(str(entry.path), entry.location, None)
        try:
            views = opened.model.preview_views()
            if self._batch is None:
                self._batch = stored_batch(opened.model, entry.location.read_state().previews)
                face_sets = math.ceil(sample_count(self._batch) / PREVIEW_SAMPLES)
                self.description = replace(self.description, views=headings_by_view(opened.model), face_sets=face_sets)
            if name not in views or not 0 <= faces < self.description.face_sets:
                raise InputError("This model has no such preview.")
            batch = {key: array[faces * PREVIEW_SAMPLES :][:PREVIEW_SAMPLES] for key, array in self._batch.items()}
            return encode_preview(run_model(opened.model, placement, views[name].draw, batch), views[name].headings)
        finally:
            opened.unload()

    def _require_newest(self) -> Entry:
        if self._newest is None:
            raise WorkError("No healthy save has been copied yet.")
        return self._newest


def _complete(future: Future[T], work: Callable[[], T]) -> None:
    """Give a future the result of `work`, or its error, which must not end the watching."""
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error if isinstance(error, CkptError) else WorkError(f"That failed. {error}"))
