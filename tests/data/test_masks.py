from dataclasses import replace

import cv2
import numpy as np
import pytest

from ckpttool.data.masks import eyes_mouth_mask, priority_levels, priority_mask
from tests.data.facesets import LANDMARKS, SRC

EYES = (slice(36, 42), slice(42, 48))


def soft_hulls(face, *parts):
    layer = np.zeros((face.side, face.side), np.float32)
    for part in parts:
        cv2.fillConvexPoly(layer, cv2.convexHull(face.landmarks[part].astype(np.int32)), [1])
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (face.side // 32,) * 2)
    return cv2.GaussianBlur(cv2.dilate(layer, disc), (face.side // 16 + 1,) * 2, 0)


@pytest.mark.parametrize("eyes", [False, True])
@pytest.mark.parametrize("mouth", [False, True])
def test_the_priority_masks_of_mve(eyes, mouth):
    face = SRC.faces[1]
    visible = np.full((128, 128), 0.5, np.float32)
    visible[:, :55] = 0
    over_eyes, over_mouth = (soft_hulls(face, *parts) * (visible > 0) for parts in (EYES, [slice(48, 60)]))
    expected = np.where(over_eyes > 0.1, eyes * over_eyes, 0)
    expected = np.where(over_mouth > 0.1, mouth * over_mouth + eyes * (1 - over_mouth), expected)
    mask = priority_mask(priority_levels(face, visible), eyes=eyes, mouth=mouth)
    np.testing.assert_allclose(mask, expected, atol=1e-6)
    assert mask.any() == (eyes or mouth)


@pytest.mark.parametrize("side", [100, 512])
@pytest.mark.parametrize("shift", [0, -0.35, 0.4, 2], ids=["centred", "top left", "bottom right", "outside"])
def test_working_near_the_features_gives_what_the_whole_picture_would(side, shift):
    face = replace(SRC.faces[1], side=side, landmarks=(LANDMARKS / 128 + shift) * side)
    visible = np.ones((side, side), np.float32)
    visible[:, : side // 3] = 0

    expected = soft_hulls(face, *EYES) + soft_hulls(face, slice(60, 68))
    np.testing.assert_allclose(eyes_mouth_mask(face, visible), expected.clip(0, 1) * visible, atol=1e-6)
