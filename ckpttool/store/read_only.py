"""Formats that ckpt reads and does not write."""

from abc import abstractmethod

from ckpttool.checkpoint import Checkpoint
from ckpttool.formats.source import read_only
from ckpttool.store.location import Location
from ckpttool.store.staging import Content


class ReadOnly(Location):
    @property
    @abstractmethod
    def kind(self) -> str:
        """What a message calls it."""

    def contents(self, checkpoint: Checkpoint) -> dict[str, Content]:
        raise read_only(self.path, self.kind)
