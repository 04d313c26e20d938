"""What a repair would do."""

from dataclasses import dataclass, field
from pathlib import Path

from ckpttool.checkpoint import Checkpoint
from ckpttool.health.findings import Finding


@dataclass(frozen=True)
class Step:
    """`action` is a word for programs. `loses` says what the step does not get back, if anything."""

    action: str
    message: str
    loses: str | None = None
    part: str | None = None
    source: Path | None = None


@dataclass(frozen=True)
class Plan:
    findings: list[Finding]
    iteration: int | None
    """How far the model had been trained, as well as can be told."""
    steps: list[Step] = field(default_factory=list)
    result: Checkpoint | None = None
    """The repaired model. Without steps there is none."""
    obstacle: str | None = None
    """Why damage would remain, and what a user can do about that."""

    @property
    def iterations_lost(self) -> int | None:
        if self.result is None or self.result.iteration is None or self.iteration is None:
            return None
        return max(0, self.iteration - self.result.iteration)


class NoRepairError(Exception):
    """One way to repair is closed. The message says why, and what would open it."""
