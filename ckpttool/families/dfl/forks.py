"""The families that forks of DeepFaceLab add, and that are SAEHD under another name."""

from ckpttool.checkpoint import Checkpoint
from ckpttool.families.dfl.saehd import Saehd


class Me(Saehd):
    """The SAEHD of the "ME" builds, which descend from DeepFaceLab-MVE."""

    name = "ME"

    def notices(self, stored: Checkpoint) -> list[str]:
        notice = (
            "ckpt trains ME as the SAEHD that it is. The ME builds rotate faces less, flip dst as they flip src, "
            "and keep warp and flips as set while pretraining."
        )
        return [notice, *super().notices(stored)]


class SaehdX(Saehd):
    """The faster training step of DeepFaceLab-Revamped, with SAEHD's networks, losses and files."""

    name = "SAEHDX"
