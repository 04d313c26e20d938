"""Which way a head is turned, estimated from its landmarks."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from ckpttool.tensor import Array

# The jaw, brows and nose of an average head in three dimensions, by landmark.
_HEAD = {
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
_HEAD_POINTS = np.array(list(_HEAD.values()), np.float32)

# The inner edges of 128 bins; the outer two are open.
_YAW_EDGES = np.linspace(-1.2, 1.2, 128)[1:]


def pitch_yaw_roll(landmarks: Array, side: int) -> tuple[float, float, float]:
    """In radians, each within ±π/2."""
    camera = np.array([[side, 0, side / 2], [0, side, side / 2], [0, 0, 1]])
    _, rotation, _ = cv2.solvePnP(_HEAD_POINTS, landmarks[list(_HEAD)], camera, np.zeros(4))
    m: Array = cv2.Rodrigues(rotation)[0]
    angles = (
        -math.atan2(m[2, 1], m[2, 2]),
        math.atan2(-m[2, 0], math.hypot(m[0, 0], m[1, 0])),
        math.atan2(m[1, 0], m[0, 0]),
    )
    pitch, yaw, roll = np.clip(angles, -math.pi / 2, math.pi / 2).tolist()
    return pitch, yaw, roll


def group_by_yaw(yaws: Sequence[float]) -> list[Array]:
    """The indices that fall into each bin of about one degree, without the empty bins."""
    bins = np.digitize(np.negative(yaws), _YAW_EDGES)
    return [np.flatnonzero(bins == number) for number in np.unique(bins)]
