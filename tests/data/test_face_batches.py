import hashlib
import io
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from ckpttool.data.batches import Augmentation, FaceRecipe, Sampling
from ckpttool.data.face_batches import FaceBatches
from ckpttool.data.faceset import open_faceset
from ckpttool.data.masks import face_mask
from ckpttool.errors import DamageError, InputError
from tests.data.cores import assert_same_on_any_cores
from tests.data.facesets import DST, GREY, SRC, face_jpeg, folder_of
from tests.paths import FACES

PLAIN = Augmentation(warp=False, flip=False)
EVERYTHING = Augmentation(warp=True, flip=True, uniform_yaw=True, hsv_power=0.1)
MODES = ["none", "rct", "lct", "mkl", "idt", "sot"]


def batches(augmentation=PLAIN, src=SRC, dst=DST, *, size=4, seed=1, resolution=32, face_type="wf", in_order_from=None):
    recipe = FaceRecipe(resolution, face_type, augmentation, PLAIN)
    return FaceBatches(src, dst, recipe, Sampling(seed, size, in_order_from))


def numbered(folder, faces):
    """Flat faces whose brightness tells their number."""
    jpegs = [face_jpeg(np.full_like(GREY, 16 * number), landmarks=face.landmarks) for number, face in enumerate(faces)]
    return open_faceset(folder_of(folder, *jpegs))


def numbers(pictures):
    return (pictures.mean(axis=(1, 2, 3)) * 255 / 16).round().astype(int).tolist()


def digest(iteration):
    sources = [batches(replace(EVERYTHING, color_transfer=mode), size=1, resolution=96) for mode in MODES]
    arrays = [array for source in sources for array in source.batch(iteration).values()]
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


@pytest.mark.parametrize(("mode", "face_type"), list(zip(MODES, ["h", "mf", "f", "wf", "head", "wf"], strict=True)))
def test_names_shapes_and_ranges(mode, face_type):
    batch = batches(replace(EVERYTHING, color_transfer=mode), face_type=face_type).batch(0)
    channels = {"warped": 3, "target": 3, "mask": 1, "eyes_mouth": 1}
    shapes = {f"{kind}_{side}": (4, 32, 32, count) for kind, count in channels.items() for side in ("src", "dst")}
    assert {name: array.shape for name, array in batch.items()} == shapes
    assert all(array.dtype == np.float32 and 0 <= array.min() < array.max() <= 1 for array in batch.values())
    assert batch["eyes_mouth_src"].max(axis=(1, 2, 3)).tolist() == [1] * 4


def test_a_batch_does_not_depend_on_those_before():
    used = batches(EVERYTHING)
    first = used.batch(0)
    np.testing.assert_equal(used.batch(5_000_000), batches(EVERYTHING).batch(5_000_000))
    np.testing.assert_equal(used.batch(0), first)


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    assert_same_on_any_cores(
        monkeypatch, lambda: batches(replace(EVERYTHING, color_transfer="rct"), size=2, resolution=256)
    )


@pytest.mark.parametrize("folder", ["src", "packed"])
def test_a_sample_opens_its_file_once(monkeypatch, folder):
    faceset = open_faceset(FACES / folder)
    assert any(face.stored_mask for face in faceset.faces)
    opened, real_open = [], io.open
    monkeypatch.setattr(io, "open", lambda path, *args, **more: opened.append(path) or real_open(path, *args, **more))
    batches(PLAIN, faceset, faceset, size=len(faceset)).batch(0)
    assert len(opened) == 2 * len(faceset)


def test_another_process_gives_the_same_bits():
    program = "from tests.data.test_face_batches import digest; print(digest(5_000_000))"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[2], env=environment)
    assert printed.decode().strip() == digest(5_000_000)


def test_every_seed_iteration_side_and_slot_has_its_own_draw():
    one = replace(SRC, faces=SRC.faces[:1])
    drawn = [batches(PLAIN, one, one, seed=seed).batch(iteration) for seed in (1, 2) for iteration in (0, 1)]
    targets = {target.tobytes() for batch in drawn for side in ("src", "dst") for target in batch[f"target_{side}"]}
    assert len(targets) == 2 * 2 * 2 * 4


@pytest.mark.parametrize(
    ("change", "affected"),
    [
        ({"warp": True}, {"warped"}),
        ({"hsv_power": 0.1}, {"warped"}),
        ({"color_transfer": "rct"}, {"warped", "target"}),
        ({"flip": True}, {"warped", "target", "mask", "eyes_mouth"}),
        ({"scale": 0.05}, {"warped", "target", "mask", "eyes_mouth"}),
    ],
)
def test_what_each_augmentation_touches(change, affected):
    plain, changed = batches(size=8).batch(0), batches(replace(PLAIN, **change), size=8).batch(0)
    assert {name for name in plain if not np.array_equal(plain[name], changed[name])} == {f"{a}_src" for a in affected}


@pytest.mark.parametrize("mode", MODES)
def test_only_random_transfers_differ_between_input_and_target(mode):
    batch = batches(replace(PLAIN, color_transfer=mode)).batch(0)
    assert np.array_equal(batch["warped_src"], batch["target_src"]) == (mode not in ("idt", "sot"))


def test_masks_move_with_their_picture(tmp_path):
    silhouette = cv2.cvtColor(face_mask(SRC.faces[1]) * 255, cv2.COLOR_GRAY2BGR).astype(np.uint8)
    faceset = open_faceset(folder_of(tmp_path, face_jpeg(silhouette)))
    batch = batches(EVERYTHING, faceset, size=8, resolution=64, face_type="head").batch(0)
    assert np.abs(batch["target_src"] - batch["mask_src"]).max() < 0.35
    assert batch["mask_src"].std(axis=0).max() > 0.45


def test_a_model_that_reads_no_eyes_and_mouth_masks_gets_the_same_batch_without_them():
    recipe = FaceRecipe(64, "wf", EVERYTHING, PLAIN)
    whole, lean = (
        FaceBatches(SRC, DST, replace(recipe, uses_eyes_mouth=uses), Sampling(1, 4)).batch(0) for uses in (True, False)
    )
    np.testing.assert_equal(lean, {name: array * ("eyes" not in name) for name, array in whole.items()})


def test_covered_eyes_and_mouth_give_an_empty_mask(tmp_path):
    faceset = open_faceset(folder_of(tmp_path, face_jpeg(xseg_mask=cv2.imencode(".png", GREY[..., 0] * 0)[1])))
    assert not batches(src=faceset).batch(0)["eyes_mouth_src"].any()


def test_one_faceset_on_both_sides_is_shuffled_twice_or_taken_in_order(tmp_path):
    faceset = numbered(tmp_path, SRC.faces)
    batch = batches(PLAIN, faceset, faceset, size=12).batch(0)
    src, dst = numbers(batch["target_src"]), numbers(batch["target_dst"])
    assert sorted(src) == sorted(dst) == list(range(12))
    assert src != dst
    batch = batches(PLAIN, faceset, faceset, size=5, in_order_from=7).batch(9)
    assert numbers(batch["target_src"]) == numbers(batch["target_dst"]) == [10, 11, 0, 1, 2]


def test_color_references_make_their_own_passes_over_dst(tmp_path):
    source = batches(replace(PLAIN, color_transfer="mkl"), dst=numbered(tmp_path, DST.faces), size=12)
    first, second = source.batch(0), source.batch(1)
    orders = [numbers(first["target_src"]), numbers(second["target_src"]), numbers(first["target_dst"])]
    assert (np.sort(orders) == np.arange(12)).all()
    assert len(np.unique(orders, axis=0)) == 3


def test_uniform_yaw_shows_a_rare_pose_as_often_as_a_common_one(tmp_path):
    faceset = numbered(tmp_path, [SRC.faces[0]] + [SRC.faces[7]] * 9)
    assert numbers(batches(PLAIN, faceset, size=20).batch(0)["target_src"]).count(0) == 2
    assert numbers(batches(replace(PLAIN, uniform_yaw=True), faceset, size=20).batch(0)["target_src"]).count(0) == 10


def test_a_damaged_face_fails_its_batch(tmp_path):
    faceset = open_faceset(folder_of(tmp_path, face_jpeg(xseg_mask=np.ones(50, np.uint8))))
    with pytest.raises(DamageError, match=r"000\.jpg"):
        batches(src=faceset).batch(0)


def test_unknown_options_are_refused():
    with pytest.raises(InputError, match="did you mean head"):
        batches(face_type="heads")
    with pytest.raises(InputError, match="ct_mode is 'fs-aug', but must be one of"):
        batches(replace(PLAIN, color_transfer="fs-aug"))


@pytest.mark.parametrize("face_type", ["custom", "h", "head"])
def test_a_custom_face_is_never_cropped(tmp_path, face_type):
    pixels = (SRC.faces[1].picture() * 255).astype(np.uint8)
    custom, whole = (
        open_faceset(folder_of(tmp_path / kind, face_jpeg(pixels, face_type=kind)))
        for kind in ("mve_custom", "whole_face")
    )
    expected = batches(src=whole, dst=whole, face_type="wf").batch(0)
    np.testing.assert_equal(batches(src=custom, dst=custom, face_type=face_type).batch(0), expected)


def test_a_custom_model_takes_no_other_faces():
    with pytest.raises(InputError, match="12 of its 12 faces are not of the type custom"):
        batches(face_type="custom")


def test_the_priorities_of_mve_choose_the_eyes_and_mouth_mask():
    def mask(*priorities):
        recipe = FaceRecipe(64, "wf", PLAIN, PLAIN, priorities=priorities)
        return FaceBatches(SRC, DST, recipe, Sampling(1, 4)).batch(0)["eyes_mouth_src"]

    eyes, mouth = mask(True, False), mask(False, True)
    rows = np.arange(64)[:, None, None]
    assert (eyes * rows).sum() / eyes.sum() < (mouth * rows).sum() / mouth.sum() - 5
    np.testing.assert_allclose(eyes + mouth, mask(True, True), atol=1e-6)
