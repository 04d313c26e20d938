import numpy as np
import pytest

from ckpttool.data import augment, mask_batches
from ckpttool.data.mask_batches import Labelled, degraded, distorted, draw_distortion, recolor, with_background
from tests.data.distributions import assert_shares, assert_uniform, draws

SIDE = 32
Y, X = np.indices((SIDE, SIDE), np.float32)
WHITE = np.ones((SIDE, SIDE, 3), np.float32)
LEFT = (X < SIDE / 2).astype(np.float32)


def backgrounds(sample, other, count):
    return draws(lambda random: with_background(sample, other, random).picture, count=count)


def test_a_background_shows_by_up_to_85_percent_and_only_outside_both_faces(monkeypatch):
    monkeypatch.setattr(mask_batches, "recolor", lambda picture, random: picture / 2)
    spot = (np.hypot(X - SIDE / 2, Y - SIDE / 2) < 9).astype(np.float32)
    pictures = backgrounds(Labelled(WHITE, LEFT), Labelled(WHITE, spot), 1500)
    assert (pictures[:, :, : SIDE // 2] == 1).all()
    assert (pictures[:, SIDE // 2, SIDE // 2] == 1).all()
    assert_uniform(2 * (1 - pictures[:, 0, -1, 0]), 0, 0.85, rounding=1e-5)


def test_a_background_is_turned_zoomed_shifted_and_flipped_widely(monkeypatch):
    # The third channel tells how strongly the coordinates in the first two show.
    monkeypatch.setattr(mask_batches, "recolor", lambda picture, random: picture)
    coordinates = np.dstack([X - SIDE / 2, Y - SIDE / 2, np.ones_like(X)])
    pictures = backgrounds(Labelled(0 * WHITE, 0 * X), Labelled(coordinates, 0 * X), 4000)
    origins = (pictures[..., 0] + 1j * pictures[..., 1]) / pictures[..., 2]
    across, down = (origins[:, 16, 24] - origins[:, 16, 8]) / 16, (origins[:, 24, 16] - origins[:, 8, 16]) / 16
    flipped = (down / across).imag < 0
    assert_shares(flipped, {True: 0.4, False: 0.6})
    assert_uniform(np.angle(down), -np.pi, np.pi, rounding=1e-6)
    assert_uniform(1 / np.abs(down), 1 / 1.1, 1.1, rounding=0.01)
    shifts = -(origins[:, 16, 16] / across)[~flipped] / SIDE
    assert_uniform(np.concatenate([shifts.real, shifts.imag]), -0.1, 0.1, rounding=0.005)


def test_picture_and_mask_are_warped_and_placed_alike():
    mask = ((X // 8 + Y // 8) % 2).astype(np.float32)
    for seed in range(20):
        result = distorted(Labelled(WHITE * mask[..., None], mask), np.random.default_rng(seed))
        warp, placement = draw_distortion(np.random.default_rng(seed), SIDE)
        expected = warp.then(placement).apply(mask)
        np.testing.assert_allclose(result.picture[..., 0], expected.clip(0, 1), atol=1e-5)
        assert np.array_equal(result.mask[7:-7, 7:-7], expected[7:-7, 7:-7] >= 0.5)
        assert not np.array_equal(result.mask, mask)


def test_a_distortion_zooms_by_up_to_5_percent_and_flips():
    placements = draws(lambda random: draw_distortion(random, SIDE)[1], count=1500)
    assert_uniform(np.array([np.hypot(*placement.matrix[0, :2]) for placement in placements]), 1 / 1.05, 1.05)
    assert_shares([placement.flipped for placement in placements], {True: 0.4, False: 0.6})


def test_recoloring_is_by_hue_or_by_levels(monkeypatch):
    monkeypatch.setattr(augment, "turn_hue", lambda picture, random: "hue")
    monkeypatch.setattr(augment, "shift_levels", lambda picture, random: "levels")
    assert_shares(draws(recolor, WHITE), {"hue": 0.5, "levels": 0.5})


def test_the_order_and_chances_of_the_degradations(monkeypatch):
    runs = []

    def note(name, picture):
        runs[-1].append(name)
        return picture + 1

    monkeypatch.setattr(augment, "locally", lambda effect, picture, random: note(effect.__name__, picture))
    monkeypatch.setattr(augment, "glow", lambda picture, mask, random: note("face" if mask[0, 0] else "rest", picture))
    for seed in range(3000):
        runs.append([])
        picture = degraded(Labelled(WHITE, LEFT), np.random.default_rng(seed))
        assert picture.max() == 1 + ("compress" in runs[-1])  # everything before it is clipped

    chances = {"face": 1 / 2, "rest": 1 / 2, "recolor": 1, "sharpen": 1 / 8, "motion_blur": 1 / 8, "defocus": 1 / 8}
    chances |= {"lower_resolution": 1 / 4, "compress": 1 / 4}
    assert all(run == [name for name in chances if name in run] for run in runs)
    assert {name: np.mean([name in run for run in runs]) for name in chances} == pytest.approx(chances, abs=0.025)
    assert not any("sharpen" in run and {"motion_blur", "defocus"} & set(run) for run in runs)
