"""Geometry from a face's landmarks: the crop that a model trains on, and the direction of the head."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from ckpttool.data.face import Face, FaceType
from ckpttool.tensor import Array

# The face types that can be cropped from landmarks, by the value of a model's face_type option.
FACE_TYPE_OPTIONS = {
    "h": FaceType.HALF_FACE,
    "mf": FaceType.MIDFULL_FACE,
    "f": FaceType.FULL_FACE,
    "wf": FaceType.WHOLE_FACE,
    "head": FaceType.HEAD,
}

# The (x, y) of an average face's brows, nose, eyes and mouth corners in a unit square, by landmark number.
TEMPLATE = {
    17: (0.000213256, 0.106454), 18: (0.0752622, 0.038915), 19: (0.18113, 0.0187482), 20: (0.29077, 0.0344891),
    21: (0.393397, 0.0773906), 22: (0.586856, 0.0773906), 23: (0.689483, 0.0344891), 24: (0.799124, 0.0187482),
    25: (0.904991, 0.038915), 26: (0.98004, 0.106454), 27: (0.490127, 0.203352), 28: (0.490127, 0.307009),
    29: (0.490127, 0.409805), 30: (0.490127, 0.515625), 31: (0.36688, 0.587326), 32: (0.426036, 0.609345),
    33: (0.490127, 0.628106), 34: (0.554217, 0.609345), 35: (0.613373, 0.587326), 36: (0.121737, 0.216423),
    37: (0.187122, 0.178758), 38: (0.265825, 0.179852), 39: (0.334606, 0.231733), 40: (0.260918, 0.245099),
    41: (0.182743, 0.244077), 42: (0.645647, 0.231733), 43: (0.714428, 0.179852), 44: (0.793132, 0.178758),
    45: (0.858516, 0.216423), 46: (0.79751, 0.244077), 47: (0.719335, 0.245099), 48: (0.254149, 0.780233),
    54: (0.726104, 0.780233),
}  # fmt: skip

# For each face type: the padding around the template's unit square, and the y of the crop's centre.
_FRAMING = {
    FaceType.HALF_FACE: (0.0, 0.5),
    FaceType.MIDFULL_FACE: (0.0675, 0.5),
    FaceType.FULL_FACE: (0.2109375, 0.5),
    FaceType.WHOLE_FACE: (0.40, 0.43),
    FaceType.HEAD: (0.70, 0.0),
}


# The (x, y, z) of an average head's jaw, brows and nose, by landmark number.
_HEAD_MODEL = {
    0: (-73.393523, -29.801432, 47.667532), 1: (-72.775014, -10.949766, 45.909403),
    2: (-70.533638, 7.929818, 44.842580), 3: (-66.850058, 26.074280, 43.141114),
    4: (-59.790187, 42.564390, 38.635298), 5: (-48.368973, 56.481080, 30.750622),
    6: (-34.121101, 67.246992, 18.456453), 7: (-17.875411, 75.056892, 3.609035),
    8: (0.098749, 77.061286, -0.881698), 9: (17.477031, 74.758448, 5.181201),
    10: (32.648966, 66.929021, 19.176563), 11: (46.372358, 56.311389, 30.770570),
    12: (57.343480, 42.419126, 37.628629), 13: (64.388482, 25.455880, 40.886309),
    14: (68.212038, 6.990805, 42.281449), 15: (70.486405, -11.666193, 44.142567),
    16: (71.375822, -30.365191, 47.140426), 17: (-61.119406, -49.361602, 14.254422),
    18: (-51.287588, -58.769795, 7.268147), 19: (-37.804800, -61.996155, 0.442051),
    20: (-24.022754, -61.033399, -6.606501), 21: (-11.635713, -56.686759, -11.967398),
    22: (12.056636, -57.391033, -12.051204), 23: (25.106256, -61.902186, -7.315098),
    24: (38.338588, -62.777713, -1.022953), 25: (51.191007, -59.302347, 5.349435),
    26: (60.053851, -50.190255, 11.615746), 30: (1.226783, -8.414541, -36.948060),
    31: (-14.772472, 2.598255, -20.132003), 32: (-7.180239, 4.751589, -23.536684),
    33: (0.555920, 6.562900, -25.944448), 34: (8.272499, 4.661005, -23.695741),
    35: (15.214351, 2.643046, -20.858157),
}  # fmt: skip
_HEAD_POINTS = np.array(list(_HEAD_MODEL.values()), np.float32)

# The edges between 128 bins of yaw, in radians. The first and last bins are unbounded.
_YAW_EDGES = np.linspace(-1.2, 1.2, 128)[1:]


@dataclass(frozen=True, eq=False)
class Crop:
    """The transformation from a stored face to a square of `resolution` pixels, for its picture and its masks.

    `matrix` is an affine map, or None to resize the whole picture.
    """

    resolution: int
    matrix: Array | None

    @classmethod
    def of(cls, face: Face, face_type: FaceType, resolution: int) -> "Crop":
        """Return the crop of `face` to `face_type`. A face that already has that type is only resized."""
        matrix = None if face.face_type is face_type else crop_matrix(face.landmarks, face_type, resolution)
        return cls(resolution, matrix)

    def apply_to_picture(self, picture: Array) -> Array:
        """Crop a picture. Beyond its edges, its border is repeated."""
        return self._apply(picture, cv2.INTER_CUBIC, cv2.BORDER_REPLICATE)

    def apply_to_mask(self, mask: Array) -> Array:
        """Crop a mask. Beyond its edges, it is 0."""
        return self._apply(mask, cv2.INTER_LINEAR, cv2.BORDER_CONSTANT)

    def apply_lanczos(self, values: Array) -> Array:
        """Crop with Lanczos interpolation, as XSeg's training does for both pictures and masks."""
        return self._apply(values, cv2.INTER_LANCZOS4, cv2.BORDER_CONSTANT)

    def _apply(self, values: Array, interpolation: int, border: int) -> Array:
        size = (self.resolution, self.resolution)
        if self.matrix is None:
            return cv2.resize(values, size, interpolation=interpolation)
        return cv2.warpAffine(values, self.matrix, size, flags=interpolation, borderMode=border)


def crop_matrix(landmarks: Array, face_type: FaceType, resolution: int) -> Array:
    """Return the 2 × 3 affine map from a picture's pixels to those of the crop."""
    # Fit the landmarks to the template. With points as complex numbers, rotating and scaling is one multiplication,
    # so the fit is a linear regression.
    points = landmarks @ np.array([1, 1j])
    found, wanted = points[list(TEMPLATE)], np.array([complex(*point) for point in TEMPLATE.values()])
    centred = found - found.mean()
    factor = np.vdot(centred, wanted) / np.vdot(centred, centred)
    shift = wanted.mean() - factor * found.mean()

    padding, centre_y = _FRAMING[face_type]
    centre_x = 0.5 + (_skull_offset((factor * points + shift).real) if face_type is FaceType.HEAD else 0)
    half_side = 0.5 + math.sqrt(2) * padding
    zoom = resolution / (2 * half_side)
    factor, shift = zoom * factor, zoom * (shift + complex(half_side - centre_x, half_side - centre_y))
    return np.array([[factor.real, -factor.imag, shift.real], [factor.imag, factor.real, shift.imag]])


def _skull_offset(x: Array) -> float:
    """Estimate from the temples and the nose how far a turned head's centre lies to the side of its face."""
    turn = float(x[:3].sum() + x[14:17].sum() - 2 * x[27:30].sum()) / 3
    return turn * abs(math.tanh(2 * turn)) / 2


def pitch_yaw_roll(landmarks: Array, side: int) -> tuple[float, float, float]:
    """Estimate the head's rotation in a picture of `side` pixels. The angles are radians, clipped to ±π/2."""
    camera = np.array([[side, 0, side / 2], [0, side, side / 2], [0, 0, 1]])
    _, rotation, _ = cv2.solvePnP(_HEAD_POINTS, landmarks[list(_HEAD_MODEL)], camera, np.zeros(4))
    m: Array = cv2.Rodrigues(rotation)[0]
    angles = (
        -math.atan2(m[2, 1], m[2, 2]),
        math.atan2(-m[2, 0], math.hypot(m[0, 0], m[1, 0])),
        math.atan2(m[1, 0], m[0, 0]),
    )
    pitch, yaw, roll = np.clip(angles, -math.pi / 2, math.pi / 2).tolist()
    return pitch, yaw, roll


def group_by_yaw(yaws: Sequence[float]) -> list[Array]:
    """Sort the indices of `yaws` into bins of about one degree, and return the bins that are not empty."""
    bins = np.digitize(np.negative(yaws), _YAW_EDGES)
    return [np.flatnonzero(bins == number) for number in np.unique(bins)]
