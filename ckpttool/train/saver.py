"""Saving a run's checkpoints while it trains on."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import WorkError
from ckpttool.store.writer import Writer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Saved:
    iteration: int
    preview: bytes | None


class Saver:
    """One save at a time, in a thread of its own. Leaving waits for the one in flight, whatever else went wrong."""

    def __init__(self, writer: Writer, on_saved: Callable[[Saved], None]) -> None:
        self._writer, self._on_saved = writer, on_saved
        self._thread = ThreadPoolExecutor(1, "save")
        self._in_flight: Future[Saved] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        with self._thread:
            self.wait()

    def start(self, checkpoint: Checkpoint, draw: Callable[[], bytes | None]) -> None:
        assert self._in_flight is None
        self._in_flight = self._thread.submit(self._save, checkpoint, draw)

    def poll(self) -> None:
        """Report a save that has ended, or raise its error."""
        if self._in_flight and self._in_flight.done():
            self.wait()

    def wait(self) -> None:
        in_flight, self._in_flight = self._in_flight, None
        if in_flight:
            self._on_saved(in_flight.result())

    def _save(self, checkpoint: Checkpoint, draw: Callable[[], bytes | None]) -> Saved:
        try:
            picture = draw()
        except Exception as error:  # a picture is not worth a model
            log.warning("This save has no preview. %s", error)
            picture = None
        try:
            self._writer.save(checkpoint, picture, finite_only=True)
        except WorkError:
            raise
        except Exception as error:  # after any error but a WorkError, the run would report its state as saved
            cause = str(error) or type(error).__name__
            raise WorkError(f"{self._writer.location.path}: not saved, and the last save is intact. {cause}") from error
        return Saved(checkpoint.iteration or 0, picture)
