from dataclasses import replace

import cv2
import numpy as np
import pytest

from ckpttool.data.masks import eyes_mouth_mask
from tests.data.facesets import LANDMARKS, SRC


@pytest.mark.parametrize("side", [100, 512])
@pytest.mark.parametrize("shift", [0, -0.35, 0.4, 2], ids=["centred", "top left", "bottom right", "outside"])
def test_working_near_the_features_gives_what_the_whole_picture_would(side, shift):
    face = replace(SRC.faces[1], side=side, landmarks=(LANDMARKS / 128 + shift) * side)
    visible = np.ones((side, side), np.float32)
    visible[:, : side // 3] = 0

    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side // 32, side // 32))
    expected = np.zeros_like(visible)
    for parts in ([slice(36, 42), slice(42, 48)], [slice(60, 68)]):
        layer = np.zeros_like(visible)
        for part in parts:
            cv2.fillConvexPoly(layer, cv2.convexHull(face.landmarks[part].astype(np.int32)), [1])
        expected += cv2.GaussianBlur(cv2.dilate(layer, disc), (side // 16 + 1, side // 16 + 1), 0)
    np.testing.assert_allclose(eyes_mouth_mask(face, visible), expected.clip(0, 1) * visible, atol=1e-6)
