"""The masks of a face. Each is float32 in [0, 1], at the size of the stored picture."""

from collections.abc import Iterable

import cv2
import numpy as np

from ckpttool.data.face import Face
from ckpttool.tensor import Array

# Each list of landmark numbers stands for the convex hull of those landmarks.
_FACE_PARTS = (
    [*range(9), 17],
    [*range(8, 17), 26],
    [*range(17, 20), 8],
    [*range(24, 27), 8],
    [*range(19, 25), 8],
    [*range(17, 22), 27, *range(31, 36), 8],
    [*range(22, 27), 27, *range(31, 36), 8],
    [*range(27, 36)],
)
_EYES = ([*range(36, 42)], [*range(42, 48)])
_INNER_LIPS = ([*range(60, 68)],)
_OUTER_LIPS = ([*range(48, 60)],)
_MIN_PRIORITY = 0.1


def face_mask(face: Face) -> Array:
    """Return the mask that XSeg applied, or else one made from the landmarks."""
    applied = face.xseg_mask()
    if applied is None:
        points = _with_raised_eyebrows(face.landmarks.astype(np.int32), face.eyebrows_expand)
        return _hulls(points, _FACE_PARTS, face.side).astype(np.float32)
    mask: Array = cv2.resize(applied, (face.side, face.side), interpolation=cv2.INTER_CUBIC)
    np.clip(mask, 0, 1, out=mask)
    return mask


def eyes_mouth_mask(face: Face, visible: Array) -> Array:
    """Return soft patches over the eyes and the mouth, limited to where the face mask `visible` is not zero."""
    mask = np.zeros((face.side, face.side), np.float32)
    for parts in (_EYES, _INNER_LIPS):
        region, patch = _soft_patch(face, parts)
        mask[region] = np.minimum(mask[region] + patch, 1) * (visible[region] != 0)
    return mask


def priority_levels(face: Face, visible: Array) -> Array:
    """Stack DeepFaceLab-MVE's three masks in one picture: the face in 0 to 1, the eyes to 2 and the mouth to 3.

    DeepFaceLab-MVE crops and rotates them in this form, which affects their edges. `priority_mask` separates them.
    """
    levels = visible.copy()
    for floor, parts in enumerate((_EYES, _OUTER_LIPS), 1):
        region, patch = _soft_patch(face, parts)
        is_covered = (patch > _MIN_PRIORITY) & (visible[region] != 0)
        levels[region] = np.where(is_covered, floor + np.minimum(patch, 1), levels[region])
    return levels


def priority_mask(levels: Array, *, eyes: bool, mouth: bool) -> Array:
    """Extract the chosen parts from `priority_levels`. As in DeepFaceLab-MVE, the eyes include the mouth's rim."""
    both, mouth_alone = (levels - 1).clip(0, 1), (levels - 2).clip(0, 1)
    mask: Array = (both if mouth else both - mouth_alone) if eyes else mouth_alone * mouth
    return mask


def polygon_mask(face: Face) -> Array:
    """Return the mask that was drawn in the XSeg editor. Excluding outlines win, whatever their order."""
    mask = np.zeros((face.side, face.side), np.float32)
    for polygon in sorted(face.polygons, key=lambda polygon: not polygon.include):
        cv2.fillPoly(mask, [polygon.points.astype(np.int32)], [float(polygon.include)])
    return mask


def label_mask(face: Face) -> Array:
    """Return the mask that XSeg should predict, as 0 and 1: the drawn one, or else the applied one."""
    return polygon_mask(face) if face.polygons else (face_mask(face) >= 0.5).astype(np.float32)


def _with_raised_eyebrows(points: Array, amount: float) -> Array:
    """Move each eyebrow landmark away from the point below it on the line of the eyes."""
    left, right = ((points[eye] + (points[eye] + points[temple]) // 2) // 2 for eye, temple in ((36, 0), (45, 16)))
    below = np.vstack([left, points[36:40], points[42:46], right])
    raised = points.copy()
    raised[17:27] = points[17:27] + 0.5 * amount * (points[17:27] - below)
    return raised


def _soft_patch(face: Face, parts: Iterable[list[int]]) -> tuple[tuple[slice, slice], Array]:
    """Dilate and blur the hulls of `parts`. Return the affected region of the picture, and the values in it."""
    growth, blur = max(1, face.side // 32), face.side // 16 | 1
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (growth, growth))
    points = face.landmarks.astype(np.int32)
    # Such wide kernels would take most of a sample's time if they ran over the whole picture.
    region = _surroundings(points[list(parts)].reshape(-1, 2), face.side, margin=growth // 2 + blur // 2 + 1)
    layer = _hulls(points, parts, face.side)[region]
    return region, cv2.GaussianBlur(cv2.dilate(layer, disc).astype(np.float32), (blur, blur), 0)


def _hulls(points: Array, parts: Iterable[list[int]], side: int) -> Array:
    canvas = np.zeros((side, side), np.uint8)
    for part in parts:
        cv2.fillConvexPoly(canvas, cv2.convexHull(points[part]), [1])
    return canvas


def _surroundings(points: Array, side: int, margin: int) -> tuple[slice, slice]:
    """Return the bounding box of the points' nearest pixels in the picture, with a margin."""
    x, y, width, height = cv2.boundingRect(points.clip(0, side - 1))
    return slice(max(0, y - margin), y + height + margin), slice(max(0, x - margin), x + width + margin)
