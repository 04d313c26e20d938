"""The training loop: fetch a batch, save if due, take a step, report it."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from ckpttool.data.batches import Batch, prefetch
from ckpttool.errors import InputError, WorkError
from ckpttool.train.control import RunControl
from ckpttool.train.live_model import LiveModel, NonFiniteLossError
from ckpttool.train.observer import Observer, SaveScore
from ckpttool.train.saver import Saver, SaveResult
from ckpttool.train.tensorboard import TensorBoardLog

log = logging.getLogger(__name__)


class _Vote(IntEnum):
    """What each worker tells the others between two steps. All of them act on the highest vote."""

    GO_ON = 0
    END = 1
    COLLAPSED = 2


@dataclass
class Run:
    """Trains a model until it reaches iteration `last`, it is stopped, or it collapses.

    Attributes:
        live: The model.
        last: The iteration at which to end, or None for no limit.
        saver: Saves the model. With several workers, only the chief has one.
        observer: Is told of each step and save, and can stop the run.
        control: Is told the same, for other threads to read, and has their requests.
        tensorboard: The folder for TensorBoard's log, if one is wanted.
        losses: The losses of the last step.
        scores: The scores on held-out data so far.
        was_stopped: Whether the observer or the control ended the run.
        has_collapsed: Whether a collapse ended the run. The collapsed state is not saved.
    """

    live: LiveModel
    last: int | None
    saver: Saver | None
    observer: Observer
    control: RunControl
    tensorboard: Path | None
    losses: dict[str, float] = field(default_factory=dict)
    scores: list[SaveScore] = field(default_factory=list)
    was_stopped: bool = False
    has_collapsed: bool = False
    _board: TensorBoardLog | None = None

    def train(self, *, announce_start: bool) -> None:
        """Train, and save at the end. `announce_start` is False after a rollback, which continues an earlier run."""
        live, first = self.live, self.live.iteration
        with ExitStack() as stack:
            if self.saver:
                # Read the preview's faces first, so that a face that becomes unreadable later cannot prevent a save.
                _ = live.previewer
                if self.tensorboard:
                    self._board = stack.enter_context(closing(TensorBoardLog(self.tensorboard, first)))
                stack.enter_context(self.saver.running(self._report_save))
            batches = stack.enter_context(prefetch(live.source, first))
            _ = live.trainer  # creates the variables while the first batches are being prepared
            self.control.started(live)
            if announce_start:
                self.observer.started(first, self.last, str(live.placement))
            try:
                if self.saver:
                    self.saver.guard.start()
                    self._report_score(self.saver.score_first_state() if announce_start else None)
                self._loop(batches)
            except NonFiniteLossError:
                if not (self.saver and self.saver.confirm_nan_as_collapse()):
                    raise
                self.has_collapsed = True
                return
            except WorkError:  # a failed save or step, after which nothing more may be saved
                raise
            except Exception as error:
                if not live.is_unusable:
                    self._save_after_error(first, error)
                elif live.iteration > first and isinstance(error, InputError):
                    raise WorkError(f"{error} Training stopped, and the last save is intact.") from error
                if not self.has_collapsed:
                    raise
            else:
                self._finish()

    def _loop(self, batches: Iterator[Batch]) -> None:
        live, saver = self.live, self.saver
        while True:
            is_done = self._is_done()
            batch = {} if is_done else next(batches)
            if not is_done:
                self.control.previews.serve(live)
            # Save before the vote: after it the other workers start the step, and cannot be told of an error here.
            if saver and not is_done:
                saver.save_if_due()
            if self._vote(_Vote.END if is_done else _Vote.GO_ON):
                return
            self.losses = live.step(batch)
            if saver:
                saver.count_step()
            self.control.stepped(live, self.losses)
            if self._board:
                self._board.stepped(live.iteration, self.losses, live.rates())
            self.observer.stepped(live.iteration, self.losses)
            if saver:
                saver.poll()

    def _is_done(self) -> bool:
        if (self.saver and self.saver.guard.must_stop) or (self.last is not None and self.live.iteration >= self.last):
            return True
        self.was_stopped = self.observer.wants_stop() or self.control.wants_stop
        return self.was_stopped

    def _save_after_error(self, first: int, error: Exception) -> None:
        """Save after an error between two steps, as from the data or an observer, which leaves the model intact."""
        self._vote(_Vote.END)
        if self.live.iteration == first:
            return
        self.observer, self.was_stopped = Observer(), True  # the caller's observer may be what failed
        self._finish()
        if self.has_collapsed:
            log.warning("%s", error)
            return
        outcome = f"Training stopped at iteration {self.live.iteration:,}, which is saved."
        if isinstance(error, InputError | OSError):
            raise WorkError(f"{error} {outcome}") from error
        log.warning("%s", outcome)

    def _finish(self) -> None:
        """Make the last save. All workers wait for it, because a launcher may kill the others once one has exited."""
        if self.saver:
            self.saver.save_last()
        has_collapsed = self.saver and self.saver.guard.must_stop
        self.has_collapsed = self._vote(_Vote.COLLAPSED if has_collapsed else _Vote.END) == _Vote.COLLAPSED

    def _vote(self, own: _Vote) -> int:
        """Exchange votes with the other workers, and return the highest."""
        return int(self.live.placement.gather(own).max())

    def _report_save(self, saved: SaveResult) -> None:
        if self._board:
            self._board.saved(saved)
        self.observer.saved(saved.iteration)
        self._report_score(saved.score)

    def _report_score(self, result: SaveScore | None) -> None:
        if result is None:
            return
        self.scores.append(result)
        self.control.update(score=result)
        if self._board:
            self._board.scored(result)
        self.observer.scored(result)
