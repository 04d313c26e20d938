"""The copies on which a repair may draw. None is used before it has been read in full."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.errors import InputError
from ckpttool.health.copies import Copy, copies_of
from ckpttool.health.scan import OnProgress
from ckpttool.health.verification import Examination, examine
from ckpttool.store.location import Location


class Donors:
    def __init__(self, live: Examination, on_progress: OnProgress | None) -> None:
        self._live = live
        self._on_progress = on_progress
        self._examined: dict[Location, Examination] = {}

    def twins(self, iteration: int | None) -> Iterator[Examination]:
        """Copies of the very save that is live: at its iteration, and alike in each network that both have whole."""
        for copy in self._verified([copy for copy in self._copies if copy.iteration == iteration]):
            shared = [part.name for part in _networks(self._live) if copy.is_sound(part.name)]
            if shared and all(_digests(copy, name) == _digests(self._live, name) for name in shared):
                yield copy

    def earlier(self, last: int | None) -> Iterator[Examination]:
        """Copies of this model up to that iteration, the furthest trained first."""
        return self._verified([copy for copy in self._copies if last is None or copy.iteration <= last])

    def later(self, last: int | None) -> Iterator[Examination]:
        """The others, which a restore or the end of pretraining has left behind."""
        return self._verified([copy for copy in self._copies if last is not None and copy.iteration > last])

    @cached_property
    def _copies(self) -> list[Copy]:
        return copies_of(self._live.location)

    def _verified(self, copies: list[Copy]) -> Iterator[Examination]:
        for location in (copy.location for copy in copies):
            with suppress(InputError):
                if location not in self._examined:
                    self._examined[location] = examine(location, self._on_progress)
                if self._is_same_model(self._examined[location].checkpoint):
                    yield self._examined[location]

    def _is_same_model(self, other: Checkpoint) -> bool:
        """The history also holds any other model that this one was written over."""
        networks = [part for part in _networks(self._live) if part.name in other.parts]
        alike = sum(_shapes(part) == _shapes(other.parts[part.name]) for part in networks)
        return self._live.checkpoint.family in (None, other.family) and 2 * alike >= len(_networks(self._live))


def is_whole(copy: Examination) -> bool:
    """Whether a model could go back to this copy. Only an optimizer may be missing from it."""
    return not any(finding.is_damage or finding.is_missing_network for finding in copy.findings)


def _networks(model: Examination) -> list[Part]:
    return [part for part in model.checkpoint.parts.values() if part.role == "weights" and model.is_sound(part.name)]


def _digests(model: Examination, part: str) -> dict[str, str]:
    return {key: scan.digest.whole for key, scan in model.scans[part].items()}


def _shapes(part: Part) -> object:
    return {key: tensor.shape for key, tensor in part.tensors.items()}
