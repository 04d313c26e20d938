import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from ckpttool.data.augment import Placement, Warp
from tests.data.distributions import assert_uniform

SIDE = 64
Y, X = np.indices((SIDE, SIDE), np.float32)
# A picture whose colours tell where each pixel came from.
COORDINATES = np.dstack([X, Y, np.ones_like(X)])


def placements(scale=0.15, flip=True):
    random = np.random.default_rng(0)
    return [Placement.draw(random, SIDE, scale=scale, flip=flip) for _ in range(2000)]


@pytest.mark.parametrize("scale", [0.05, 0.15])
def test_rotation_zoom_and_shift_are_uniform(scale):
    matrices = np.array([placement.matrix for placement in placements(scale)])
    turns = matrices[:, 0, 0] + 1j * matrices[:, 0, 1]
    assert_uniform(np.angle(turns, deg=True), -10, 10)
    assert_uniform(np.abs(turns), 1 / (1 + scale), 1 + scale)
    shifts = (matrices @ [SIDE / 2, SIDE / 2, 1] - SIDE / 2).T / SIDE
    assert_uniform(shifts[0], -0.05, 0.05)
    assert_uniform(shifts[1], -0.05, 0.05)
    assert abs(np.corrcoef(shifts)[0, 1]) < 0.1


def test_two_in_five_are_flipped():
    assert np.mean([placement.flipped for placement in placements()]) == pytest.approx(0.4, abs=0.03)
    assert not any(placement.flipped for placement in placements(flip=False))


def test_the_flip_follows_the_shift_and_only_pictures_repeat_their_border():
    placement = Placement(np.array([[1.0, 0, 3], [0, 1, 0]]), flipped=True)
    assert placement.apply_to_picture(COORDINATES + 1)[0, :, 0] == pytest.approx([*range(61, 0, -1), 1, 1, 1])
    assert placement.apply_to_mask(X + 1)[0] == pytest.approx([*range(61, 0, -1), 0, 0, 0])


def test_a_warp_takes_y_from_the_transpose_of_x():
    warp = Warp.draw(np.random.default_rng(0), SIDE)
    warped, inner = warp.apply(COORDINATES), np.s_[4:-4, 4:-4]
    assert np.abs(warp.x - X).max() > 1
    assert np.array_equal(warp.y, warp.x.T)
    np.testing.assert_allclose(warped[..., 0][inner], warp.x[inner], atol=0.1)
    np.testing.assert_allclose(warped[..., 1][inner], warp.y[inner], atol=0.1)


def test_a_warp_then_a_placement_looks_up_the_warp_where_the_placement_takes_each_pixel_from():
    random = np.random.default_rng(0)
    for placement in placements()[:30]:
        warp, inverse = Warp.draw(random, SIDE), np.linalg.inv(np.vstack([placement.matrix, [0, 0, 1]]))
        x, y, _ = np.moveaxis((COORDINATES[:, ::-1] if placement.flipped else COORDINATES) @ inverse.T, -1, 0)
        both = warp.then(placement)
        for actual, field in ((both.x, warp.x), (both.y, warp.y)):
            np.testing.assert_allclose(actual, map_coordinates(field, [y, x], order=1, mode="nearest"), atol=0.1)


def test_warps_have_three_grids_whose_inner_nodes_jitter_by_two_bounded_normals():
    random, side = np.random.default_rng(0), 256
    jitters = {2: [], 4: [], 8: []}
    for _ in range(900):
        offsets = Warp.draw(random, side).x - (np.arange(side) + 0.5)
        # The field is straight between nodes, so the coarsest grid that explains its bends is the one drawn.
        bends = np.flatnonzero(np.abs(np.diff(offsets[::16], 2)).max(axis=0) > 1e-3)
        cells = next(cells for cells in jitters if not ((bends + 2) % (side // cells) > 1).any())
        cell = side // cells
        assert np.abs(offsets[[0, -1]]).max() < 0.25 > np.abs(offsets[:, [0, -1]]).max()
        jitters[cells].append(offsets[cell::cell, cell::cell] / cell)
    for drawn in jitters.values():
        assert len(drawn) == pytest.approx(300, abs=45)
        assert np.abs(drawn).max() <= 0.48
        # A normal cut at 2.5 has a deviation of 0.9546.
        assert np.std(drawn) == pytest.approx(0.24 * np.sqrt(2) * 0.9546 / 2.5, rel=0.1)
