"""`ckpt watch`: taking a snapshot of each healthy save of a model that another program is training."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import CkptError, InputError, WorkError
from ckpttool.segments import TrainingRecord
from ckpttool.store import (
    AnyPath,
    BusyError,
    Entry,
    Location,
    Stamps,
    TrainingProgress,
    draft_copy,
    find_checkpoint,
    list_entries,
    locked_transaction,
    require_space,
    write_lock,
)
from ckpttool.text import some_of
from ckpttool.verification.checks import CheckResult, check_checkpoint
from ckpttool.verification.collapse import conditions_digest, find_collapse, latest_rows, steps_up
from ckpttool.verification.entries import harmful_findings, short_description

if TYPE_CHECKING:
    from ckpttool.jobs.watched_model import WatchedModel
    from ckpttool.web.server import PageServer

DEFAULT_KEEP = 5
DEFAULT_INTERVAL = 2.0
STALL_SECONDS = 120

_REASON = "watch"


@dataclass(frozen=True)
class Sighting:
    """What `watch` did with one save.

    Attributes:
        iteration: The iteration of the save, if it could be read.
        entry: The snapshot, if one was kept.
        harm: What is wrong with the model, one phrase for each fault. Such a save is not kept.
        failure: Why the save could not be read or copied, if it could not.
    """

    iteration: int | None = None
    entry: Entry | None = None
    harm: list[str] = field(default_factory=list)
    failure: str | None = None


def describe_harm(sighting: Sighting) -> str:
    """Return the warning about a bad save, as a clause that begins in lower case."""
    which = "the save" if sighting.iteration is None else f"the save of iteration {sighting.iteration:,}"
    return f"{which} is bad: {some_of(sighting.harm)}. Stop the training, then run `ckpt restore` with last-good."


class _SupersededError(Exception):
    """The trainer began its next save during the copy."""


def watch(
    path: AnyPath,
    *,
    model: str | None = None,
    keep: int = DEFAULT_KEEP,
    interval: float = DEFAULT_INTERVAL,
    server: "PageServer | None" = None,
) -> Iterator[Sighting]:
    """Poll a model that another program is training, and take a snapshot of each finished, healthy save.

    Args:
        path: The model.
        model: The name of one of several models in a folder.
        keep: How many of these snapshots to keep. Older ones are deleted.
        interval: The seconds between two polls.
        server: Shows the saves on its page.

    Returns:
        An iterator with one item for each save. Watching happens only while it is iterated. It is endless, unless the
        page stops it.

    Raises:
        InputError: If the path leads to no single model, its folder is read-only, or `keep` is less than 1.
    """
    watcher = Watcher(find_checkpoint(path, model, purpose="history"), keep)
    with suppress(BusyError), write_lock(watcher.location):
        pass  # refuses a read-only folder now, and not at each save
    if server is None:
        return watcher.sightings(interval)
    from ckpttool.jobs.watched_model import WatchedModel  # slow to import

    watcher.page = WatchedModel(watcher.location)
    server.show(watcher.page)
    return _shown_sightings(watcher, watcher.page, interval)


def _shown_sightings(watcher: "Watcher", page: "WatchedModel", interval: float) -> Iterator[Sighting]:
    """Poll as `Watcher.sightings` does, and serve the page between two polls."""
    try:
        while not page.wants_stop:
            if sighting := watcher.look():
                harm = f"Warning: {describe_harm(sighting)}" if sighting.harm else None
                page.warn(list(filter(None, (harm, sighting.failure))))
                yield sighting
                if sighting.entry:
                    page.kept(sighting.entry)
            page.serve_for(interval)
    finally:
        page.end()


class Watcher:
    """The state of one `watch`. Between two polls it holds no lock and no open file."""

    def __init__(self, location: Location, keep: int) -> None:
        if keep < 1:
            raise InputError(f"{location.path}: watching must keep at least one save.")
        self.location, self.keep = location, keep
        self.page: WatchedModel | None = None  # is told of each save
        self._current: Stamps | None = None  # as of the last poll, and unchanged `_since` this time
        self._since = 0.0
        self._reported: Stamps | None = None  # of the last state that was handled
        self._finished: Stamps = {}  # of the last complete save
        self._unfinished: Stamps | None = None  # of a save known to be incomplete
        self._record, self._last_seen = TrainingRecord(), 0

    def sightings(self, interval: float) -> Iterator[Sighting]:
        while True:
            if sighting := self.look():
                yield sighting
            time.sleep(interval)

    def look(self) -> Sighting | None:
        """Poll once. Files are handled when they have stayed the same since the previous poll, and only once."""
        stamps = self._stamps()
        if stamps != self._current:
            self._current, self._since = stamps, time.monotonic()
            return None
        if stamps == self._reported:
            return None
        try:
            sighting = self._handle(stamps)
        except (BusyError, _SupersededError):
            return None
        except (CkptError, OSError) as error:
            sighting = Sighting(failure=str(error)) if self._stamps() == stamps else None
        if sighting:
            self._reported = stamps
        return sighting

    def _stamps(self) -> Stamps:
        try:
            return self.location.stamps()
        except (InputError, OSError):  # a file between delete and rename, or a mount that is away
            return {}

    def _handle(self, stamps: Stamps) -> Sighting | None:
        """Snapshot a finished save, or report an unfinished one after it has stalled."""
        if not stamps or stamps == self._unfinished or not self.location.has_finished_save(stamps, self._finished):
            self._unfinished = stamps
            return self._stalled(stamps) if time.monotonic() - self._since >= STALL_SECONDS else None
        try:
            with locked_transaction(self.location):
                sighting = self._snapshot(stamps)
        except WorkError as error:  # even without room for a copy, a bad save must be reported
            checked = check_checkpoint(self.location)
            self._require_unchanged(stamps)
            sighting = _not_kept(checked, f"No copy was kept. {error}")
            if self.page:
                self.page.saw(checked.checkpoint, stamps)
        self._finished = stamps
        return sighting

    def _stalled(self, stamps: Stamps) -> Sighting:
        if not stamps:
            return Sighting(failure=f"{self.location.path}: the model's files are gone or cannot be read.")
        return _not_kept(
            check_checkpoint(self.location), f"{self.location.path}: files changed, but no save was finished."
        )

    def _snapshot(self, stamps: Stamps) -> Sighting:
        """Copy the save, check the copy, and add it to the history if it is healthy and new."""
        location = self.location

        def stop_for_next_save(_nbytes: int) -> None:
            # Windows does not let the trainer delete a file that is open here.
            if location.has_begun_next_save(stamps):
                raise _SupersededError

        sizes = [size for size, _ in stamps.values()]
        require_space(location.prefix.sidecar, sum(sizes) + max(sizes))  # leaves room for the trainer's next .tmp
        draft = draft_copy(location, stop_for_next_save)
        self._require_unchanged(stamps)
        checked = check_checkpoint(draft.location)  # the copy, so that the live files stay closed
        collapse = find_collapse(checked.checkpoint, self._observed_segments(checked.checkpoint))
        if self.page:
            self.page.saw(checked.checkpoint, stamps, collapse)
        if harmful_findings(checked):
            return _not_kept(checked)
        if collapse:
            return Sighting(checked.checkpoint.iteration, harm=[f"{collapse}, and stayed there"])
        earlier = [entry for entry in list_entries(location) if entry.reason == _REASON]
        if earlier and draft.duplicates(earlier[0]):
            return Sighting(earlier[0].iteration, earlier[0])
        drops = [entry.id for entry in earlier[self.keep - 1 :]]
        entry = draft.commit(_REASON, TrainingProgress.of(checked.checkpoint), drops=drops)
        return Sighting(checked.checkpoint.iteration, entry)

    def _observed_segments(self, save: Checkpoint) -> TrainingRecord:
        """Return the segments of training that this watcher has seen, up to a new save.

        DeepFaceLab takes other options or faces only when it starts, and it starts from a save. So nothing changed
        between two consecutive saves. Nor did it at a save, unless the options or the loss differ right after it.
        """
        previous, self._last_seen = self._last_seen, save.iteration or 0
        if not 0 < previous <= self._last_seen:  # the first save, or one after a restore
            self._record = TrainingRecord()
        elif previous < self._last_seen:
            rows, first = latest_rows(save)
            record = self._record.continuing(previous, conditions_digest(save.options))
            if steps_up(rows, previous + 1 - first):
                record = record.split_after(previous)
            self._record = record.extended_to(self._last_seen)
        return replace(self._record, metrics=TrainingRecord.of(save).metrics)

    def _require_unchanged(self, stamps: Stamps) -> None:
        if self._stamps() != stamps:
            raise _SupersededError


def _not_kept(checked: CheckResult, failure: str | None = None) -> Sighting:
    """Describe a save of which no snapshot was taken."""
    return Sighting(
        checked.checkpoint.iteration, None, list(map(short_description, harmful_findings(checked))), failure
    )
