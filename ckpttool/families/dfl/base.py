"""What DeepFaceLab's families have in common beyond their networks."""

from typing import ClassVar

from ckpttool.checkpoint import Checkpoint
from ckpttool.families.dfl import layouts, notices
from ckpttool.families.family import Family


class DflFamily(Family):
    native_rules: ClassVar[tuple[str, ...]]
    """The update rules with which DeepFaceLab itself can train the family."""

    def notices(self, stored: Checkpoint) -> list[str]:
        return [*notices.of_stored(stored), *notices.of_optimizers(self, self.native_rules)]

    @classmethod
    def upgrade(cls, checkpoint: Checkpoint) -> Checkpoint:
        return layouts.upgrade(checkpoint, cls, cls.native_rules)
