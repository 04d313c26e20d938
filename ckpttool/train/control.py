"""Following and steering a run from other threads: the terminal's keys, the browser's page and `ckpt snapshot`.

A run publishes immutable values here between its steps, and takes requests from here. It never waits for a reader.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from ckpttool.engines.placement import Placement
from ckpttool.store import Entry, Location, check_label
from ckpttool.train.live_model import LiveModel
from ckpttool.train.live_previews import LivePreviews, Picture, SavedPreviews
from ckpttool.train.loss_history import LossHistory, Mark
from ckpttool.train.observer import SaveScore
from ckpttool.train.requests import Requests

State: TypeAlias = Literal["starting", "training", "saving", "stopping", "ended", "failed", "watching"]

_SPEED_STEPS = 50
_MAX_WARNINGS = 20
_MAX_MARKS = 1000


@dataclass(frozen=True)
class Status:
    """How a run stands at one moment.

    Attributes:
        state: "starting" until the first step, also after a rollback. During "saving", training usually goes on.
        iteration: The model's iteration. It goes down again after a rollback.
        first: The iteration at which the run began.
        last: The iteration at which it will end, or None if it continues until it is stopped.
        losses: The last step's losses by name. Empty before the first step.
        steps_per_second: The speed over the last steps, or None before the second one.
        saved_iteration: The iteration of the model on the disk, or None if the destination has nothing of this run.
        saved_at: When this run last saved, in seconds since the epoch.
        snapshot: The last snapshot that was taken on request.
        device: The devices, as text to show.
        memory: The most bytes that the run has held on its first GPU. Without one, the bytes that the process holds.
        score: The last score on held-out data.
        warnings: The latest warnings, oldest first. See `RunControl.collecting_warnings`.
        error: Why the run failed, if it did.
    """

    state: State
    iteration: int
    first: int
    last: int | None = None
    losses: dict[str, float] = field(default_factory=dict)
    steps_per_second: float | None = None
    saved_iteration: int | None = None
    saved_at: float | None = None
    snapshot: Entry | None = None
    device: str = ""
    memory: int | None = None
    score: SaveScore | None = None
    warnings: tuple[str, ...] = ()
    error: str | None = None

    @property
    def seconds_left(self) -> float | None:
        """The time until `last` at the current speed, if both are known."""
        if self.last is None or not self.steps_per_second:
            return None
        return max(self.last - self.iteration, 0) / self.steps_per_second


class RunControl:
    """The state of a session's training, and the requests to it. Every method for readers may be called in any thread.

    It lasts as long as its `Session`, through rollbacks. With several workers each has its own: any of them can stop
    the run and draw previews, but only the chief's can save. Nothing that is read or asked here changes what the model
    learns.

    A request is served after the step in progress, and returns a future that cannot be cancelled. The future fails
    with a `WorkError` that says why if the request cannot be served, at the latest when the run ends.

    Attributes:
        previews: Draws previews of the current weights.
        saved_previews: The previews of earlier saves.
        save_requests: For the run: the waiting requests to save. Their one key is None.
        snapshot_requests: For the run: the waiting requests for a snapshot, by label.
        wants_stop: For the run: whether `stop` was called.
    """

    def __init__(self, live: LiveModel) -> None:
        self.previews, self.saved_previews = LivePreviews(live.model), SavedPreviews()
        self.save_requests: Requests[None, int] = Requests()
        self.snapshot_requests: Requests[str | None, Entry] = Requests()
        self.wants_stop = self._is_saving = False
        self._lock, self._collector = threading.Lock(), _WarningCollector(self)
        self._status = Status("starting", live.iteration, live.iteration)
        self._history = live.loss_history()
        self._placement: Placement | None = None
        self._marks: tuple[Mark, ...] = ()
        self._changes: tuple[Mark, ...] = ()
        self._step_ends: deque[float] = deque(maxlen=_SPEED_STEPS)

    # For readers

    def status(self) -> Status:
        """Return how the run stands."""
        status = self._status
        if status.state in ("ended", "failed"):
            return status
        state: State = "stopping" if self.wants_stop else "saving" if self._is_saving else status.state
        return replace(status, state=state, memory=_memory_of(self._placement) if self._placement else None)

    def history(self) -> LossHistory:
        """Return the model's whole loss history, up to the last step. This copies nothing."""
        return self._history

    def marks(self) -> list[Mark]:
        """Return the changes of options or data, and the latest saves and collapses of this session, in order."""
        return sorted({*self._changes, *self._marks})

    def save(self) -> Future[int]:
        """Ask for a save. The future gets its iteration once it is on the disk.

        It fails while the model may be collapsing. The save then stays due, and is made if the model recovers.
        """
        return self.save_requests.add(None)

    def snapshot(self, label: str | None = None) -> Future[Entry]:
        """Ask for a save, as `save` does, and for a copy of it in the history. The future gets the new entry.

        Raises:
            InputError: If the label is not allowed.
        """
        if label is not None:
            check_label(label)
        return self.snapshot_requests.add(label)

    def stop(self) -> None:
        """Ask the run to save and end, on all workers. This takes no lock, so a signal handler may call it."""
        self.wants_stop = True

    @contextmanager
    def collecting_warnings(self) -> Iterator[None]:
        """Put the warnings that ckpt logs during a block into the status.

        A run does not do this by itself, because Python stops printing the warnings of a logger that has a handler.
        """
        logger = logging.getLogger("ckpttool")
        logger.addHandler(self._collector)
        try:
            yield
        finally:
            logger.removeHandler(self._collector)

    # For the run

    @contextmanager
    def running(self, first: int, last: int | None, target: Location | None, *, is_saved: bool) -> Iterator[None]:
        """Take requests during one call of `Session.train`. `target` is where it saves, if this worker does."""
        queues: list[Requests[Any, Any]] = [self.save_requests, self.snapshot_requests, self.previews.requests]
        for queue in queues:
            queue.open()
        for queue in queues[:2] if target is None else ():
            queue.close("Only the first worker saves the model. Ask that one.")
        self.saved_previews.location = target
        if target and is_saved and (png := target.read_preview()):
            self.saved_previews.add(Picture(first, png))
        saved = first if target and is_saved else None
        self.update(state="starting", iteration=first, first=first, last=last, saved_iteration=saved, error=None)
        try:
            yield
        except BaseException as error:
            self.update(state="failed", error=str(error) or type(error).__name__)
            raise
        else:
            self.update(state="ended")
        finally:
            self.wants_stop = False
            for queue in queues:
                queue.close("The run has ended.")

    def started(self, live: LiveModel) -> None:
        """Note that a model is about to take its first step, perhaps after a rollback."""
        self._placement, self._history = live.placement, live.loss_history()
        self._step_ends.clear()
        self.previews.forget_after(live.iteration)
        self._changes = tuple(Mark(each.first, "change") for each in live.monitor.record.segments[1:])
        with self._lock:
            self._marks = tuple(each for each in self._marks if each.kind != "save" or each.iteration <= live.iteration)
        self.update(state="starting", iteration=live.iteration, device=str(live.placement))

    def stepped(self, live: LiveModel, losses: dict[str, float]) -> None:
        ends = self._step_ends  # the first step's own time never counts, because it includes one-time work
        ends.append(time.perf_counter())
        speed = (len(ends) - 1) / (ends[-1] - ends[0]) if ends[-1] > ends[0] else None
        self._history = live.loss_history()
        self.update(state="training", iteration=live.iteration, losses=losses, steps_per_second=speed)

    @contextmanager
    def saving(self) -> Iterator[None]:
        self._is_saving = True
        try:
            yield
        finally:
            self._is_saving = False

    def saved(self, iteration: int, png: bytes | None) -> None:
        if png:
            self.saved_previews.add(Picture(iteration, png))
        self.mark(Mark(iteration, "save"))
        self.update(saved_iteration=iteration, saved_at=time.time())

    def mark(self, mark: Mark) -> None:
        with self._lock:
            self._marks = tuple(dict.fromkeys([*self._marks, mark]))[-_MAX_MARKS:]

    def warn(self, message: str) -> None:
        with self._lock:
            self._status = replace(self._status, warnings=(*self._status.warnings, message)[-_MAX_WARNINGS:])

    def update(self, **changes: Any) -> None:
        """Change attributes of the status."""
        with self._lock:
            self._status = replace(self._status, **changes)


class _WarningCollector(logging.Handler):
    def __init__(self, control: RunControl) -> None:
        super().__init__(logging.WARNING)
        self._control = control

    def emit(self, record: logging.LogRecord) -> None:
        self._control.warn(record.getMessage())


def _memory_of(placement: Placement) -> int:
    import psutil

    return placement.peak_device_memory() or int(psutil.Process().memory_info().rss)
