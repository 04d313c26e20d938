"""Saving during a run: when a save is due, and writing it in the background if memory allows."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import CkptError, WorkError
from ckpttool.segments import DeadOutputs, TrainingRecord
from ckpttool.store import Entry, Writer, progress_of, require_space
from ckpttool.train.best_save import SaveScorer
from ckpttool.train.control import RunControl
from ckpttool.train.guard import CollapseGuard, OnCollapse
from ckpttool.train.live_model import LiveModel
from ckpttool.train.observer import SaveScore
from ckpttool.train.preview import Preview
from ckpttool.verification.collapse import WINDOW

DEFAULT_SAVE_EVERY = timedelta(minutes=10)

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# For each cgroup controller ("" in cgroup v2): the file with the limit, and the statistic of usage without file cache.
_CGROUP_FIELDS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}

_HELD_BACK = "The model may be collapsing, so its last good save stays in place. It is saved once it recovers."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SaveSettings:
    """When and how a run saves.

    Attributes:
        every: The number of steps, or the time, between two saves.
        background: Whether training goes on during a save, where memory allows.
        keeps_earlier: Whether to keep earlier saves after the latest one has proved healthy.
        drops_previews: Whether to leave out DeepFaceLab's preview batch.
        is_unsaved: Whether the state from before the first step needs saving too.
        started_here: Whether the destination holds the state from which the run began.
        has_first_weights: Whether it does, and no part has been reinitialized since.
        on_collapse: What the run does about a confirmed collapse.
        scorer: Scores each save on held-out data, if there is any.
    """

    every: int | timedelta
    background: bool
    keeps_earlier: bool
    drops_previews: bool
    is_unsaved: bool
    started_here: bool
    has_first_weights: bool
    on_collapse: OnCollapse
    scorer: SaveScorer | None


class _Schedule:
    """Tracks when a save is due: once `every` steps, or that much time, have passed since the last one."""

    def __init__(self, every: int | timedelta) -> None:
        self._every = every
        self.restart()

    def restart(self) -> None:
        self._steps, self._started = 0, time.monotonic()

    def count_step(self) -> None:
        self._steps += 1

    @property
    def is_due(self) -> bool:
        if isinstance(self._every, timedelta):
            return time.monotonic() - self._started >= self._every.total_seconds()
        return self._steps >= self._every


@dataclass(frozen=True)
class SaveResult:
    """A finished save. `is_written` is False if it was skipped because its preview showed an unconfirmed collapse."""

    iteration: int
    preview: Preview
    is_written: bool = True
    score: SaveScore | None = None


class Saver:
    """Writes a run's saves, one at a time, in a background thread: on schedule, and when its control asks for one.

    Its `guard` holds a save back while the model may be collapsing.
    """

    def __init__(self, live: LiveModel, writer: Writer, settings: SaveSettings, control: RunControl) -> None:
        self.guard = CollapseGuard(live, writer, control, settings.on_collapse, started_here=settings.started_here)
        self._live, self._writer, self._settings, self._control = live, writer, settings, control
        self._schedule = _Schedule(settings.every)
        self._is_unsaved = settings.is_unsaved
        self._is_overdue = False  # a save was due, and was held back
        self._saved_at = 0  # the iteration of the last save
        self._thread = ThreadPoolExecutor(1, "save")
        self._in_flight: Future[SaveResult] | Future[SaveResult | None] | None = None

    @contextmanager
    def running(self, on_saved: Callable[[SaveResult], None]) -> Iterator[None]:
        """Call `on_saved` for each save in this block. At its end, wait for a save in flight, even after an error."""
        self._on_saved = on_saved
        with self._thread:
            try:
                yield
            finally:
                self._wait()

    def score_first_state(self) -> SaveScore | None:
        """Score the model before its first step. If the destination has these weights, they may be the best save."""
        if (scorer := self._settings.scorer) is None:
            return None
        score = scorer.score(self._live)
        is_stored = self._settings.has_first_weights and progress_of(self._writer.location).iteration == score.iteration
        return scorer.keep_if_best(self._writer, score) if is_stored and self.guard.is_calm else score

    def count_step(self) -> None:
        self._is_unsaved = True
        self._schedule.count_step()

    def poll(self) -> None:
        """After a step: report a finished save or raise its error, and let the guard review the latest losses."""
        if self._in_flight and (self._in_flight.done() or self._live.monitor.is_high()):
            self._wait()  # the guard must know which save is the last good one
        if self._in_flight is None:
            self.guard.stepped()
            has_proved_healthy = self.guard.is_calm and self._live.iteration >= self._saved_at + 2 * WINDOW
            if has_proved_healthy and not self._settings.keeps_earlier:
                self._writer.drop_saves()

    def save_if_due(self) -> None:
        """Start a save if one is due or asked for. If the guard holds it back, it stays due."""
        is_on_time = self._schedule.is_due
        if not (is_on_time or self._is_overdue or (self._is_asked and self._in_flight is None)):
            return
        self._wait()
        if not (is_on_time or self._is_overdue) and (shortage := self._lack_of_space()):
            self._refuse_requests(shortage)  # a failed save would end the run, and lose its steps since the last one
            return
        self._is_overdue = not self.guard.may_save()
        if not self._is_overdue:
            self._start(background=self._settings.background and has_room_for(self._live.nbytes))
        elif self.guard.collapse:  # a mere spike is over, or suspected of being a collapse, within a few steps
            self._refuse_requests(_HELD_BACK)
        if is_on_time:
            self._schedule.restart()

    def save_last(self) -> None:
        """Save the final state and wait until it is written, unless the run ends in a collapse."""
        self._wait()
        self.guard.conclude()
        if self._is_asked and not (self._is_unsaved or self.guard.must_stop):
            self._start(background=False)
        # A save is skipped if its preview is the first sign of a collapse. The guard then decides whether to retry.
        while self._is_unsaved and not self.guard.must_stop:
            self._start(background=False)
            self.guard.conclude()

    def confirm_nan_as_collapse(self) -> bool:
        """Wait for a save in flight, then return whether the guard treats a non-finite loss as a collapse."""
        self._wait()
        return self.guard.confirm_nan()

    @property
    def _is_asked(self) -> bool:
        return bool(self._control.save_requests or self._control.snapshot_requests)

    def _refuse_requests(self, reason: str) -> None:
        self._control.save_requests.refuse_waiting(reason)
        self._control.snapshot_requests.refuse_waiting(reason)

    def _lack_of_space(self) -> str | None:
        """Return why the disk cannot take a save, if it is too full."""
        on_disk = sum(size for size, _ in self._writer.stamps.values())  # includes the history and the stored faces
        try:
            require_space(self._writer.prefix.sidecar, max(on_disk, self._live.nbytes))
        except OSError as error:
            return f"There is no room for a save: {error.strerror}. Free some space before the next one is due."
        return None

    def _start(self, *, background: bool) -> None:
        """Save the current state unless it is saved already, and then answer the requests that are waiting."""
        saving = self._in_flight = self._start_writing(background) if self._is_unsaved else None
        if self._is_asked:
            saves, snapshots = self._control.save_requests.take_all(), self._control.snapshot_requests.take_all()
            iteration = self._live.iteration
            self._in_flight = self._thread.submit(self._answer, saving, iteration, list(saves.values()), snapshots)
        if not background:
            self._wait()

    def _start_writing(self, background: bool) -> Future[SaveResult]:
        capture = self._live.capture(frozen=background)
        checkpoint, draw = capture.checkpoint, capture.draw
        if self._settings.drops_previews:
            checkpoint = replace(checkpoint, previews=None)
        collapsed_at = self.guard.collapsed_at
        saving = self._in_flight = self._thread.submit(self._save, checkpoint, draw, collapsed_at, background)
        saving.add_done_callback(lambda _: capture.release())
        self._is_unsaved = False
        # The save goes first: a signal may leave little time for it, and scoring must not take its memory.
        if self._settings.scorer and (background or saving.exception() is None):
            return self._score(self._settings.scorer, saving)
        return saving

    def _score(self, scorer: SaveScorer, saving: Future[SaveResult]) -> Future[SaveResult]:
        """Score the weights that are being saved. Once they are written, keep them if they are the best."""
        try:
            score = scorer.score(self._live)
        except Exception as error:  # like a failed preview, this must not end the run
            log.warning("This save has no score. %s", error)
            return saving

        def finish() -> SaveResult:
            saved = saving.result()
            is_sound = saved.is_written and not saved.preview.symptom
            return replace(saved, score=scorer.keep_if_best(self._writer, score) if is_sound else score)

        return self._thread.submit(finish)

    def _answer(
        self,
        saving: Future[SaveResult] | None,
        iteration: int,
        saves: list[Future[int]],
        snapshots: dict[str | None, Future[Entry]],
    ) -> SaveResult | None:
        """Once `saving` has ended, take the snapshots and tell everyone who asked. Pass on its result or its error."""
        reason = _HELD_BACK
        try:
            saved = saving.result() if saving else None
            if saved is None or saved.is_written:
                for request in saves:
                    request.set_result(iteration)
                for label, snapshot in snapshots.items():
                    self._take_snapshot(label, snapshot)
        except Exception as error:
            reason = str(error)
            raise
        finally:
            requests: list[Future[Any]] = [*saves, *snapshots.values()]
            for unanswered in (each for each in requests if not each.done()):
                unanswered.set_exception(WorkError(reason))
        return saved

    def _take_snapshot(self, label: str | None, request: Future[Entry]) -> None:
        try:
            with self._control.saving():
                entry = self._writer.snapshot(label)
        except CkptError as error:  # the save itself is complete, so training can go on
            request.set_exception(WorkError(f"No snapshot was taken. {error}"))
        else:
            self._control.update(snapshot=entry)
            request.set_result(entry)

    def _wait(self) -> None:
        """Wait for the save in flight, if there is one, and report it or raise its error."""
        in_flight, self._in_flight = self._in_flight, None
        if in_flight is None or (saved := in_flight.result()) is None:
            return
        self.guard.note_preview(saved.iteration, saved.preview.symptom)
        if saved.is_written:
            self._saved_at = saved.iteration
            self._on_saved(saved)
        else:
            self._is_unsaved = self._is_overdue = True

    def _save(
        self, checkpoint: Checkpoint, draw: Callable[[], Preview], collapsed_at: int | None, is_frozen: bool
    ) -> SaveResult:
        """Draw the preview and write the checkpoint. If the outputs are dead, write only if `collapsed_at` is known."""
        try:
            preview = draw()
        except Exception as error:  # a failed preview must not prevent the save
            log.warning("This save has no preview. %s", error)
            preview = Preview()
        dead = None
        if preview.symptom:
            if collapsed_at is None:
                return SaveResult(checkpoint.iteration or 0, preview, is_written=False)
            dead = DeadOutputs(collapsed_at, preview.symptom)
        checkpoint = replace(TrainingRecord.of(checkpoint), dead_outputs=dead).stored_in(checkpoint)
        try:
            # Unless they are frozen, the weights are read from the device now, which may have failed meanwhile.
            with self._control.saving(), nullcontext() if is_frozen else self._live.placement.failures_explained():
                self._writer.save(checkpoint, preview.png, finite_only=True)
                self._control.saved(checkpoint.iteration or 0, preview.png)
        except WorkError:
            raise
        except Exception as error:  # after any other type of error, the run would report its state as saved
            cause = str(error) or type(error).__name__
            raise WorkError(f"{self._writer.location.path}: not saved, and the last save is intact. {cause}") from error
        return SaveResult(checkpoint.iteration or 0, preview)


def has_room_for(nbytes: int) -> bool:
    """Return whether `nbytes` fit in the free memory, with half as much again to spare."""
    import psutil

    return 1.5 * nbytes < min(psutil.virtual_memory().available, min(_room_in_cgroups(), default=math.inf))


def _room_in_cgroups() -> Iterator[int]:
    """Yield the free bytes under each memory limit on this process's cgroup or its ancestors.

    Containers, Slurm and systemd set such limits.
    """
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for each in (group, *group.parents) if controller in _CGROUP_FIELDS else ():
            folder, (limit, usage) = _CGROUP_ROOT / controller / each, _CGROUP_FIELDS[controller]
            with suppress(OSError, ValueError, KeyError):  # not visible from here, or no limit
                statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int((folder / limit).read_text()) - int(statistics[usage])
