"""The training loop."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from ckpttool.data.batches import Batch, prefetch
from ckpttool.errors import InputError, WorkError
from ckpttool.train.live_model import LiveModel, NonFiniteLossError
from ckpttool.train.observer import Observer
from ckpttool.train.saver import Saved, Saves
from ckpttool.train.tensorboard import Board

log = logging.getLogger(__name__)


class _Vote(IntEnum):
    """What one worker tells the others between two steps. The highest counts."""

    GO_ON = 0
    END = 1
    COLLAPSED = 2


@dataclass
class Run:
    """Trains up to iteration `last`, or until a collapse. Of several workers, only the chief has `saves`."""

    live: LiveModel
    last: int | None
    saves: Saves | None
    observer: Observer
    tensorboard: Path | None
    announces_start: bool = True
    losses: dict[str, float] = field(default_factory=dict)
    was_stopped: bool = False
    """Whether the observer ended it."""
    has_collapsed: bool = False
    """Whether it ended in a collapse, whose state is not saved."""
    _board: Board | None = None

    def train(self) -> None:
        live, first = self.live, self.live.iteration
        with ExitStack() as stack:
            if self.saves:
                _ = live.previewer  # now, so that a face that turns unreadable later cannot stand in the way of a save
                self._board = stack.enter_context(closing(Board(self.tensorboard, first))) if self.tensorboard else None
                stack.enter_context(self.saves.running(self._saved))
            batches = stack.enter_context(prefetch(live.source, first))
            _ = live.trainer
            if self.announces_start:
                self.observer.started(first, self.last, str(live.placement))
            try:
                if self.saves:
                    self.saves.guard.start()
                self._loop(batches)
            except NonFiniteLossError:
                if not (self.saves and self.saves.takes_nan_for_collapse()):
                    raise
                self.has_collapsed = True
                return
            except WorkError:
                raise
            except Exception as error:
                if not live.is_torn:
                    self._save_progress(first, error)
                elif live.iteration > first and isinstance(error, InputError):
                    raise WorkError(f"{error} Training stopped, and the last save is intact.") from error
                if not self.has_collapsed:
                    raise
            else:
                self._finish()

    def _loop(self, batches: Iterator[Batch]) -> None:
        live, saves = self.live, self.saves
        while True:
            is_done = self._is_done()
            batch = {} if is_done else next(batches)
            # Before the vote, after which the other workers could no longer be told of an error here.
            if saves and not is_done:
                saves.save_if_due()
            if self._vote(_Vote.END if is_done else _Vote.GO_ON):
                return
            self.losses = live.step(batch)
            if saves:
                saves.count_step()
            if self._board:
                self._board.stepped(live.iteration, self.losses, live.rates())
            self.observer.stepped(live.iteration, self.losses)
            if saves:
                saves.poll()

    def _is_done(self) -> bool:
        if (self.saves and self.saves.guard.must_stop) or (self.last is not None and self.live.iteration >= self.last):
            return True
        self.was_stopped = self.observer.wants_stop()
        return self.was_stopped

    def _save_progress(self, first: int, error: Exception) -> None:
        """Save after the data, the terminal or an observer failed between two steps, which left the model sound."""
        self._vote(_Vote.END)
        if self.live.iteration == first:
            return
        self.observer, self.was_stopped = Observer(), True
        self._finish()
        if self.has_collapsed:
            log.warning("%s", error)
            return
        outcome = f"Training stopped at iteration {self.live.iteration:,}, which is saved."
        if isinstance(error, InputError | OSError):
            raise WorkError(f"{error} {outcome}") from error
        log.warning("%s", outcome)

    def _finish(self) -> None:
        """Make the last save. All workers wait for it, since a launcher may kill the rest once one has left."""
        if self.saves:
            self.saves.save_last()
        has_collapsed = self.saves and self.saves.guard.must_stop
        self.has_collapsed = self._vote(_Vote.COLLAPSED if has_collapsed else _Vote.END) == _Vote.COLLAPSED

    def _vote(self, own: _Vote) -> int:
        return int(self.live.placement.gather(own).max())

    def _saved(self, saved: Saved) -> None:
        if self._board:
            self._board.saved(saved)
        self.observer.saved(saved.iteration)
