"""The training loop."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from ckpttool.data.batches import Batch, prefetch
from ckpttool.errors import InputError, WorkError
from ckpttool.store.writer import Writer
from ckpttool.train.live_model import LiveModel
from ckpttool.train.memory import has_room_for
from ckpttool.train.observer import Observer
from ckpttool.train.saver import Saved, Saver
from ckpttool.train.schedule import SaveSchedule
from ckpttool.train.tensorboard import Board

log = logging.getLogger(__name__)


@dataclass
class Run:
    """Trains up to iteration `last`. Of several workers, only the chief has a `writer`."""

    live: LiveModel
    last: int | None
    writer: Writer | None
    schedule: SaveSchedule
    observer: Observer
    is_unsaved: bool
    drops_previews: bool
    background: bool
    tensorboard: Path | None
    losses: dict[str, float] = field(default_factory=dict)
    _saver: Saver | None = None
    _board: Board | None = None

    def train(self) -> None:
        live, first = self.live, self.live.iteration
        with ExitStack() as stack:
            if self.writer:
                _ = live.previewer  # now, so that a face that turns unreadable later cannot stand in the way of a save
                self._board = stack.enter_context(closing(Board(self.tensorboard, first))) if self.tensorboard else None
                self._saver = stack.enter_context(Saver(self.writer, self._saved))
            batches = stack.enter_context(prefetch(live.source, first))
            _ = live.trainer
            self.observer.started(first, self.last, str(live.placement))
            try:
                self._loop(batches)
            except WorkError:
                raise
            except Exception as error:
                if not live.is_torn:
                    self._save_progress(first, error)
                elif live.iteration > first and isinstance(error, InputError):
                    raise WorkError(f"{error} Training stopped, and the last save is intact.") from error
                raise
            self._finish()

    def _loop(self, batches: Iterator[Batch]) -> None:
        live = self.live
        while True:
            is_done = (self.last is not None and live.iteration >= self.last) or self.observer.wants_stop()
            batch = {} if is_done else next(batches)
            # Before the vote, after which the other workers could no longer be told of an error here.
            if self.schedule.is_due and not is_done:
                self._save(background=self.background and has_room_for(live.nbytes))
                self.schedule.restart()
            if self._is_over(is_done):
                return
            self.losses, self.is_unsaved = live.step(batch), True
            self.schedule.count_step()
            if self._board:
                self._board.stepped(live.iteration, self.losses, live.rates())
            self.observer.stepped(live.iteration, self.losses)
            if self._saver:
                self._saver.poll()

    def _save_progress(self, first: int, error: Exception) -> None:
        """The data, the terminal or an observer failed between two steps, which left the model sound."""
        self._is_over(True)
        if self.live.iteration == first:
            return
        self.observer = Observer()
        self._finish()
        outcome = f"Training stopped at iteration {self.live.iteration:,}, which is saved."
        if isinstance(error, InputError | OSError):
            raise WorkError(f"{error} {outcome}") from error
        log.warning("%s", outcome)

    def _finish(self) -> None:
        """All workers wait for the last save, since a launcher may kill the rest once one has left."""
        self._save(background=False)
        self._is_over(True)

    def _is_over(self, here: bool) -> bool:
        """One worker's word ends the run for all."""
        return bool(self.live.placement.gather(here).any())

    def _save(self, *, background: bool) -> None:
        if self._saver is None:
            return
        self._saver.wait()
        if self.is_unsaved:
            checkpoint, draw = self.live.capture(lasting=background)
            self._saver.start(replace(checkpoint, previews=None) if self.drops_previews else checkpoint, draw)
            self.is_unsaved = False
        if not background:
            self._saver.wait()

    def _saved(self, saved: Saved) -> None:
        if self._board:
            self._board.saved(saved)
        self.observer.saved(saved.iteration)
