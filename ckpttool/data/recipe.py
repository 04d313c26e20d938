"""How a model wants its faces prepared."""

from collections.abc import Collection
from dataclasses import dataclass

from ckpttool.errors import InputError, suggest


@dataclass(frozen=True)
class Augmentation:
    """The random changes made to one side's faces."""

    warp: bool
    flip: bool
    scale: float = 0.15  # faces are zoomed by up to 1 + scale, in or out
    uniform_yaw: bool = False
    color_transfer: str = "none"  # or rct, lct, mkl, idt, sot: towards a face of the other side
    hsv_power: float = 0.0


@dataclass(frozen=True)
class FaceRecipe:
    resolution: int
    face_type: str  # h, mf, f, wf, head or custom
    src: Augmentation
    dst: Augmentation
    one_faceset: bool = False  # pretraining draws both sides from the same faces
    priorities: tuple[bool, bool] | None = None  # eyes, mouth: asks for DeepFaceLab-MVE's eyes_mouth masks


@dataclass(frozen=True)
class MaskRecipe:
    resolution: int
    face_type: str
    pretrain: bool  # on unlabelled faces, with their grey picture as the target


def require_choice(option: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"The option {option} cannot be {value!r}. {suggest(str(value), choices)}")
