import cv2
import numpy as np
import pytest

from ckpttool.data import mask_batches
from ckpttool.data.alignment import crop_matrix
from ckpttool.data.batches import MaskRecipe, Sampling
from ckpttool.data.face import FaceType
from ckpttool.data.faceset import open_faceset
from ckpttool.data.mask_batches import MaskBatches
from ckpttool.data.masks import polygon_mask
from ckpttool.errors import InputError
from tests.data.cores import assert_same_on_any_cores
from tests.data.distributions import assert_shares
from tests.data.facesets import DST, GREY, SRC, face_jpeg, folder_of

TOP_HALF = [(1, np.float32([[0, 0], [127, 0], [127, 63], [0, 63]]))]
# At another size than the picture, and in greys on either side of a half.
BOTTOM_HALF = cv2.imencode(".png", np.repeat(np.uint8([120, 135]), 128).reshape(16, 16))[1]


def batches(*facesets, pretrain=False, size=4, seed=1, resolution=32, face_type="wf", in_order_from=None):
    return MaskBatches(facesets, MaskRecipe(resolution, face_type, pretrain), Sampling(seed, size, in_order_from))


def flat_faces(folder, *faces):
    """From each face's brightness and metadata."""
    jpegs = [face_jpeg(np.full_like(GREY, brightness), **metadata) for brightness, metadata in faces]
    return open_faceset(folder_of(folder, *jpegs))


def brightness(picture):
    return round(float(picture[16, 16, 0]) * 255)


@pytest.fixture
def unaugmented(monkeypatch):
    monkeypatch.setattr(mask_batches, "with_background", lambda sample, other, random: sample)
    monkeypatch.setattr(mask_batches, "distorted", lambda sample, random: sample)
    monkeypatch.setattr(mask_batches, "degraded", lambda sample, random: sample.picture)


@pytest.mark.parametrize("pretrain", [False, True])
@pytest.mark.parametrize(("face_type", "resolution"), [("wf", 256), ("h", 32), ("head", 32)])
def test_names_shapes_and_ranges(pretrain, face_type, resolution):
    batch = batches(SRC, DST, pretrain=pretrain, face_type=face_type, resolution=resolution).batch(0)
    shapes = {"input": (4, resolution, resolution, 3), "target": (4, resolution, resolution, 1)}
    assert {name: array.shape for name, array in batch.items()} == shapes
    assert all(array.dtype == np.float32 and 0 <= array.min() < array.max() <= 1 for array in batch.values())
    assert pretrain or np.unique(batch["target"]).tolist() == [0, 1]


@pytest.mark.parametrize("pretrain", [False, True])
def test_a_batch_depends_on_the_seed_and_the_iteration_alone(pretrain):
    used = batches(SRC, pretrain=pretrain)
    first = used.batch(0)
    np.testing.assert_equal(used.batch(5_000_000), batches(SRC, pretrain=pretrain).batch(5_000_000))
    np.testing.assert_equal(used.batch(0), first)
    others = [used.batch(1), batches(SRC, pretrain=pretrain, seed=2).batch(0)]
    assert len({picture.tobytes() for batch in (first, *others) for picture in batch["input"]}) == 12


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    assert_same_on_any_cores(monkeypatch, lambda: batches(SRC, size=3, resolution=256))


def test_drawn_faces_of_both_sets_are_pooled_and_outrank_applied_masks(tmp_path, unaugmented, caplog):
    drawn, applied = {"seg_ie_polys": TOP_HALF}, {"xseg_mask": BOTTOM_HALF}
    src = flat_faces(tmp_path / "src", (10, drawn), (20, applied), (30, {"seg_ie_polys": {"polys": []}}))
    dst = flat_faces(tmp_path / "dst", (40, {}), (50, drawn | applied))
    batch = batches(src, dst).batch(0)
    assert sorted(map(brightness, batch["input"])) == [10, 10, 50, 50]
    assert batch["target"][:, [8, 24], 16, 0] == pytest.approx(np.tile([1, 0], (4, 1)), abs=1e-5)
    assert not caplog.text


def test_without_drawn_faces_applied_masks_are_resized_and_cut_at_a_half(tmp_path, unaugmented, caplog):
    faceset = flat_faces(tmp_path, (10, {}), (20, {"xseg_mask": BOTTOM_HALF}))
    batch = batches(faceset).batch(0)
    assert list(map(brightness, batch["input"])) == [20] * 4
    assert batch["target"][0, [2, 13, 18, 29], 16, 0] == pytest.approx([0, 0, 1, 1], abs=1e-5)
    assert "learns from the masks that were applied" in caplog.text


def test_no_labelled_face(tmp_path):
    facesets = [flat_faces(tmp_path / name, (10, {})) for name in ("src", "dst")]
    with pytest.raises(InputError, match=r"src and .*dst: no face has .* Label some faces"):
        batches(*facesets)


def test_an_unknown_face_type():
    with pytest.raises(InputError, match="face_type is 'whole', but must be one of"):
        batches(SRC, face_type="whole")


def test_another_face_type_is_cropped_by_lanczos_with_a_black_border(unaugmented):
    face, batch = SRC.faces[0], batches(SRC, face_type="head", in_order_from=0).batch(0)
    matrix = crop_matrix(face.landmarks, FaceType.HEAD, 32)
    for name, source in {"input": face.picture(), "target": polygon_mask(face)}.items():
        expected = cv2.warpAffine(source, matrix, (32, 32), flags=cv2.INTER_LANCZOS4)
        assert np.array_equal(batch[name][0].squeeze(), expected)
    assert not batch["input"][0, 0, 0].any()


def test_half_the_samples_get_the_background_of_another_face(tmp_path, unaugmented, monkeypatch):
    monkeypatch.setattr(mask_batches, "with_background", lambda sample, other, random: other)
    faceset = flat_faces(tmp_path, *((value, {"seg_ie_polys": TOP_HALF}) for value in (0, 10, 20)))
    pictures = batches(faceset, size=300, in_order_from=0).batch(0)["input"]
    steps = [(brightness(picture) // 10 - slot) % 3 for slot, picture in enumerate(pictures)]
    assert_shares(steps, {0: 0.5, 1: 0.25, 2: 0.25})


def test_a_lone_labelled_face_gives_ever_new_masks_and_colours(tmp_path):
    batch = batches(flat_faces(tmp_path, (128, {"seg_ie_polys": TOP_HALF})), size=16).batch(0)
    assert len({mask.tobytes() for mask in batch["target"]}) == 16
    assert np.ptp(batch["input"][:, 16, 16], axis=1).max() > 0.2


def test_pretraining_takes_every_face_in_its_own_colours(tmp_path):
    facesets = [flat_faces(tmp_path / str(value), (value, {})) for value in (10, 20)]
    assert sorted(map(brightness, batches(*facesets, pretrain=True).batch(0)["input"])) == [10, 10, 20, 20]


def test_the_pretraining_target_is_the_grey_of_the_warped_input(monkeypatch):
    warp, placement = mask_batches.draw_distortion(np.random.default_rng(0), 128)
    monkeypatch.setattr(mask_batches, "draw_distortion", lambda random, resolution: (warp, placement))
    batch = batches(SRC, pretrain=True, resolution=128, in_order_from=0).batch(0)
    assert np.array_equal(batch["input"][1], warp.then(placement).apply(SRC.faces[1].picture()).clip(0, 1))
    np.testing.assert_allclose(batch["target"][..., 0], batch["input"] @ [0.114, 0.587, 0.299], atol=1e-6)
