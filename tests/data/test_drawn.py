import numpy as np
import pytest

from ckpttool.data.alignment import crop_matrix
from ckpttool.data.drawn import draw_faceset
from ckpttool.data.face import FaceType
from ckpttool.data.faceset import open_faceset
from ckpttool.data.masks import face_mask


def drawn(folder, seed):
    draw_faceset(folder, count=6, size=96, seed=seed)
    return open_faceset(folder)


def test_drawn_faces_are_aligned_whole_faces_in_varied_poses(tmp_path):
    faceset = drawn(tmp_path / "new" / "顔", seed=1)
    assert len(faceset) == 6
    assert len(faceset.yaw_groups) >= 4
    for face in faceset.faces:
        assert (face.face_type, face.picture().shape) == (FaceType.WHOLE_FACE, (96, 96, 3))
        assert crop_matrix(face.landmarks, FaceType.WHOLE_FACE, 96) == pytest.approx(np.eye(2, 3), abs=1e-3)
        assert 0.2 < face_mask(face).mean() < 0.5
        x, y = face.landmarks.T
        assert x[0] < x[36] < x[45] < x[16] and x[48] < x[60] < x[64] < x[54]
        assert y[19] < y[37] < y[30] < y[51] < y[62] < y[66] < y[57] < y[8]


def test_the_seed_decides_the_person(tmp_path):
    first, again, other = (
        np.array([face.picture() for face in drawn(tmp_path / name, seed).faces])
        for name, seed in [("first", 1), ("again", 1), ("other", 2)]
    )
    assert np.array_equal(first, again)
    colors, other_colors = first.mean(axis=(1, 2)), other.mean(axis=(1, 2))
    assert np.abs(colors.mean(axis=0) - other_colors.mean(axis=0)).max() > 3 * colors.std(axis=0).max()
