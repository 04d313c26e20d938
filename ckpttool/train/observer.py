"""What a caller learns of a run: as it goes, and when it has ended."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


class Observer:
    """Subclass this to follow a run, or to end it. All methods are called in the thread that trains."""

    def started(self, iteration: int, last: int | None, device: str) -> None: ...

    def stepped(self, iteration: int, losses: Mapping[str, float]) -> None: ...

    def saved(self, iteration: int) -> None:
        """That iteration's state is on disk. Training may be further by now."""

    def wants_stop(self) -> bool:
        """Asked before each step. True saves and ends the run, on every worker."""
        return False


@dataclass(frozen=True)
class CollapseReport:
    """A collapse that lasted: its first `iteration`, and the loss `before` it and `after`."""

    iteration: int
    before: float
    after: float
    kept: str | None
    """The id under which the history has the last good save, if the run's destination had one."""


@dataclass(frozen=True)
class Outcome:
    path: Path
    steps: int
    iteration: int
    losses: dict[str, float]
    """Of the last step, if there was one."""
    saves: int = 0
    preview: Path | None = None
    kept: str | None = None
    """The id under which the history has the state from before the run."""
    collapses: tuple[CollapseReport, ...] = ()
