"""Which stretches of a loss history were trained with the same options and data.

Switching on eyes priority can triple the loss, and so can a collapse. Only a record of what changed tells them apart.
The record is among a checkpoint's extras. In a folder it is stored in ckpt's `state.json`, so that it leaves
DeepFaceLab's files as they are and outlasts its saves.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from ckpttool.checkpoint import Checkpoint

RECORD_KEY = "ckpt_segments"
_MOST_SEGMENTS = 1000


@dataclass(frozen=True)
class Segment:
    """The iterations `first` to `last`, whose losses can be compared with each other. It may be empty."""

    first: int
    last: int
    conditions: str = ""
    """A digest of the options and the data."""
    restarts: bool = False
    """Whether weights were replaced just before it, so that earlier losses say nothing about the model."""

    def __len__(self) -> int:
        return self.last - self.first + 1


@dataclass(frozen=True)
class DeadOutputs:
    """A training run's finding that the outputs of the saved weights are useless."""

    iteration: int
    """The first one whose loss shows it."""
    symptom: str
    """Completes "the outputs are ...", as "saturated" does."""


@dataclass(frozen=True)
class TrainingRecord:
    """What ckpt knows about a loss history beyond its numbers. Iterations in no segment were trained elsewhere."""

    segments: tuple[Segment, ...] = ()
    metrics: tuple[int, ...] = ()
    """The columns that the family declares to be no losses."""
    dead_outputs: DeadOutputs | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        """Read a checkpoint's record. One that is malformed, or that describes other losses, counts as empty."""
        try:
            stored = checkpoint.extras[RECORD_KEY]
            end, last_losses = int(stored["iteration"]), stored["losses"]
            if last_losses != _losses_at(checkpoint, end):
                return cls()
            segments = tuple(
                Segment(int(each["first"]), int(each["last"]), str(each["conditions"]), bool(each["restarts"]))
                for each in stored["segments"][-_MOST_SEGMENTS:]
            )
            if not all(each.first - 1 <= each.last <= end for each in segments):
                return cls()
            dead = stored["dead_outputs"] if end == checkpoint.iteration else None
            dead_outputs = DeadOutputs(int(dead["iteration"]), str(dead["symptom"])) if dead else None
            return cls(segments, tuple(map(int, stored["metrics"])), dead_outputs)
        except (LookupError, TypeError, ValueError, OverflowError):
            return cls()

    def stored_in(self, checkpoint: Checkpoint) -> Checkpoint:
        """Return the checkpoint with this record, which describes it up to its present iteration."""
        iteration = checkpoint.iteration or 0
        stored: dict[str, Any] = {
            "iteration": iteration,
            "losses": _losses_at(checkpoint, iteration),
            "segments": list(map(asdict, self.segments[-_MOST_SEGMENTS:])),
            "metrics": list(self.metrics),
            "dead_outputs": asdict(self.dead_outputs) if self.dead_outputs else None,
        }
        return replace(checkpoint, extras=checkpoint.extras | {RECORD_KEY: stored})

    def latest(self, iteration: int | None) -> Segment | None:
        """Return the segment that holds the loss of `iteration`, the checkpoint's last, if ckpt trained that."""
        return next((each for each in reversed(self.segments) if each.last == iteration and len(each)), None)

    def continuing(self, iteration: int, conditions: str, *, restarts: bool = False) -> Self:
        """Return the record for training on from `iteration`. Its last segment is the one to extend."""
        segments = self.segments
        if segments and (last := segments[-1]).last == iteration:
            if last.conditions == conditions and not restarts:
                return self
            if not len(last):
                segments, restarts = segments[:-1], restarts or last.restarts
        new = Segment(iteration + 1, iteration, conditions, restarts)
        return replace(self, segments=(*segments, new), dead_outputs=None if restarts else self.dead_outputs)

    def split_after(self, iteration: int) -> Self:
        """Return the record with a new, empty segment after the last one, which ends at `iteration`."""
        last = self.segments[-1]
        new = Segment(iteration + 1, iteration, last.conditions)
        return replace(self, segments=(*self.segments, new)) if len(last) else self

    def extended_to(self, iteration: int) -> Self:
        """Return the record with its last segment ending at `iteration`."""
        return replace(self, segments=(*self.segments[:-1], replace(self.segments[-1], last=iteration)))

    def shifted(self, by: int) -> Self:
        """Return the record for the same losses after the iteration count has changed `by` so much."""
        segments = tuple(replace(each, first=each.first + by, last=each.last + by) for each in self.segments)
        dead = self.dead_outputs
        return replace(self, segments=segments, dead_outputs=dead and replace(dead, iteration=dead.iteration + by))


def plain_record(checkpoint: Checkpoint) -> Any:
    """Return a checkpoint's record in JSON's types, whatever its extras hold, or None if it has none."""
    record = TrainingRecord.of(checkpoint)
    return record.stored_in(checkpoint).extras[RECORD_KEY] if record != TrainingRecord() else None


def _losses_at(checkpoint: Checkpoint, iteration: int) -> str | None:
    """Return that iteration's losses in hexadecimal. The history's last row is that of the checkpoint's iteration."""
    history, age = checkpoint.loss_history, (checkpoint.iteration or 0) - iteration
    if age < 0:
        return None
    return history.values[len(history) - 1 - age].astype("<f8").tobytes().hex() if age < len(history) else ""
