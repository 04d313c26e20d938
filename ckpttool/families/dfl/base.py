"""What DeepFaceLab's families have in common beyond their networks."""

from abc import abstractmethod

from ckpttool.checkpoint import Checkpoint
from ckpttool.families.dfl import layouts, notices
from ckpttool.families.family import Family


class DflFamily(Family):
    @property
    @abstractmethod
    def native_rules(self) -> tuple[str, ...]:
        """The update rules with which the program that made the model can train it."""

    def notices(self, stored: Checkpoint) -> list[str]:
        return [
            *notices.of_stored(stored),
            *notices.of_ignored_options(stored, self),
            *notices.of_optimizers(self, self.native_rules),
        ]

    @classmethod
    def upgrade(cls, checkpoint: Checkpoint) -> Checkpoint:
        return layouts.upgrade(checkpoint, cls)
