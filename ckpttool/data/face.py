"""One aligned face. Its pixels and its mask stay in the file until they are asked for."""

from dataclasses import dataclass
from enum import IntEnum

import cv2
import numpy as np

from ckpttool.data.jpeg import Jpeg
from ckpttool.tensor import Array, Tensor


class FaceType(IntEnum):
    """How much of the head a picture shows. JPEGs store the name in lower case, and packs the number."""

    HALF_FACE = 0
    MIDFULL_FACE = 1
    FULL_FACE = 2
    FULL_FACE_NO_ALIGN = 3
    WHOLE_FACE = 4
    MVE_CUSTOM = 5  # framed by its user, in DeepFaceLab-MVE
    HEAD = 10
    HEAD_NO_ALIGN = 20
    MARK_ONLY = 100


@dataclass(frozen=True, eq=False, slots=True)
class Polygon:
    """An outline drawn in the XSeg editor, around the face or around something that hides it."""

    include: bool
    points: Array


@dataclass(frozen=True, eq=False, slots=True)
class Face:
    """A picture of `side` × `side` pixels. Points are (x, y) in those pixels; landmarks are the 68 of iBUG."""

    jpeg: Jpeg
    side: int
    face_type: FaceType
    landmarks: Array
    eyebrows_expand: float
    polygons: tuple[Polygon, ...]
    stored_mask: Tensor | None  # the bytes of a PNG or JPEG, or in older packs the values themselves

    def picture(self) -> Array:
        """Float32 BGR in [0, 1]."""
        pixels = self.jpeg.pixels()
        if pixels.shape[:2] != (self.side, self.side):
            raise self.jpeg.damage("malformed", f"the picture is not {self.side} × {self.side}, as its metadata says")
        return _unit_range(pixels)

    def xseg_mask(self) -> Array | None:
        """The mask that XSeg applied. It spans the whole picture, but has a size of its own."""
        if self.stored_mask is None:
            return None
        stored = self.stored_mask.read()
        if self.stored_mask.is_float:
            return stored.reshape(stored.shape[:2]).astype(np.float32)
        return _unit_range(self.jpeg.decode(stored.ravel(), cv2.IMREAD_GRAYSCALE, "XSeg mask"))


def _unit_range(pixels: Array) -> Array:
    values: Array = np.divide(pixels, 255, dtype=np.float32)
    return values
