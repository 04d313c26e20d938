"""The ways a checkpoint lies on disk, behind one interface."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import DamageError
from ckpttool.formats.detect import Format
from ckpttool.formats.source import Source
from ckpttool.store.consistency import undisturbed
from ckpttool.store.site import Site
from ckpttool.store.staging import Content

STATE = "<state>"


@dataclass(frozen=True)
class Reading:
    """What could be read, and the errors of what could not: by part name, or `STATE` for all that is no part."""

    checkpoint: Checkpoint
    damage: dict[str, DamageError] = field(default_factory=dict)

    def whole(self) -> Checkpoint:
        for error in self.damage.values():
            raise error
        return self.checkpoint


@dataclass(frozen=True)
class Location(ABC):
    site: Site

    @property
    @abstractmethod
    def format(self) -> Format: ...

    @property
    @abstractmethod
    def path(self) -> Path:
        """What a user would call this place."""

    @abstractmethod
    def files(self) -> dict[str, Path]:
        """The files that are there now, by suffix."""

    def read(self) -> Reading:
        """Read the structure of one whole save, even while a trainer is saving here."""
        return undisturbed(self.site, self._read, self.is_being_saved)

    @abstractmethod
    def _read(self) -> Reading: ...

    def is_being_saved(self, reading: Reading) -> bool:
        """Return whether a program that makes no atomic commits is in the middle of the save that was read."""
        return False

    @abstractmethod
    def contents(self, checkpoint: Checkpoint) -> dict[str, Content]:
        """The files that hold `checkpoint` here, by suffix, in the order in which they go live."""

    def stamps(self) -> dict[str, tuple[int, int]]:
        """Each file's size and time, by suffix: these change when anyone saves here."""
        sources = {suffix: Source.at(path) for suffix, path in self.files().items()}
        return {suffix: (source.size, source.modified_ns) for suffix, source in sources.items()}

    def part_path(self, name: str) -> Path:
        """The file in which a part is, or would be."""
        return self.path

    def backups(self) -> list[Path]:
        """Copies that other programs have made."""
        return []
