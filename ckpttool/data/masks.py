"""A face's masks: float32 in [0, 1], at the size of its stored picture."""

from collections.abc import Iterable

import cv2
import numpy as np

from ckpttool.data.face import Face
from ckpttool.tensor import Array

# Groups of landmarks, each of which stands for its convex hull.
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


def face_mask(face: Face) -> Array:
    """The mask that XSeg applied, or else the outline of the landmarks."""
    applied = face.xseg_mask()
    if applied is None:
        points = _with_raised_eyebrows(face.landmarks.astype(np.int32), face.eyebrows_expand)
        return _hulls(points, _FACE_PARTS, face.side).astype(np.float32)
    mask: Array = cv2.resize(applied, (face.side, face.side), interpolation=cv2.INTER_CUBIC)
    np.clip(mask, 0, 1, out=mask)
    return mask


def eyes_mouth_mask(face: Face, visible: Array) -> Array:
    """Soft patches over the eyes and the mouth, wherever the face mask `visible` is not zero."""
    points = face.landmarks.astype(np.int32)
    growth, blur = max(1, face.side // 32), face.side // 16 | 1
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (growth, growth))
    mask = np.zeros((face.side, face.side), np.float32)
    for parts in (_EYES, _INNER_LIPS):
        layer = _hulls(points, parts, face.side)
        # Such wide kernels would take most of a sample's time if they ran over the whole picture.
        near = _surroundings(layer, margin=growth // 2 + blur // 2 + 1)
        patch = cv2.GaussianBlur(cv2.dilate(layer[near], disc).astype(np.float32), (blur, blur), 0)
        mask[near] = np.minimum(mask[near] + patch, 1) * (visible[near] != 0)
    return mask


def polygon_mask(face: Face) -> Array:
    """What was labelled in the XSeg editor. Excluding wins, whatever the order of drawing."""
    mask = np.zeros((face.side, face.side), np.float32)
    for polygon in sorted(face.polygons, key=lambda polygon: not polygon.include):
        cv2.fillPoly(mask, [polygon.points.astype(np.int32)], [float(polygon.include)])
    return mask


def _with_raised_eyebrows(points: Array, amount: float) -> Array:
    """Each point of the brows, moved away from the point below it on the line of the eyes."""
    left, right = ((points[eye] + (points[eye] + points[temple]) // 2) // 2 for eye, temple in ((36, 0), (45, 16)))
    below = np.vstack([left, points[36:40], points[42:46], right])
    raised = points.copy()
    raised[17:27] = points[17:27] + 0.5 * amount * (points[17:27] - below)
    return raised


def _hulls(points: Array, parts: Iterable[list[int]], side: int) -> Array:
    canvas = np.zeros((side, side), np.uint8)
    for part in parts:
        cv2.fillConvexPoly(canvas, cv2.convexHull(points[part]), [1])
    return canvas


def _surroundings(layer: Array, margin: int) -> tuple[slice, slice]:
    x, y, width, height = cv2.boundingRect(layer)
    return slice(max(0, y - margin), y + height + margin), slice(max(0, x - margin), x + width + margin)
