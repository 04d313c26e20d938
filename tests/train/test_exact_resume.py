import subprocess
import sys

import pytest

from ckpttool import Session, convert, init
from tests.helpers import FACE_FLAGS, FACE_PATHS, TINY, stored

EVERYTHING = TINY | {
    "archi": "df-ud",
    "lr_dropout": "y",
    "clipgrad": True,
    "gan_power": 0.1,
    "true_face_power": 0.1,
    "face_style_power": 1,
    "bg_style_power": 1,
    "ct_mode": "idt",
    "random_hsv_power": 0.1,
    "uniform_yaw": True,
}


def fresh(path):
    init("saehd", path, options=EVERYTHING, seed=7)
    return path


@pytest.fixture(scope="module")
def five_steps(tmp_path_factory):
    path = fresh(tmp_path_factory.mktemp("five"))
    Session(path, **FACE_PATHS).train(steps=5)
    return stored(path)


def test_three_steps_and_two_in_a_new_process_equal_five(five_steps, tmp_path):
    Session(fresh(tmp_path), **FACE_PATHS).train(steps=3, save_every=2)
    command = [sys.executable, "-m", "ckpttool", "resume-train", tmp_path, *FACE_FLAGS, "--steps", "2"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert stored(tmp_path) == five_steps
    assert all(line.startswith(("Training on", "iteration")) for line in run.stderr.splitlines()), "TensorFlow is quiet"


def test_resuming_from_safetensors_equals_resuming_from_the_folder(five_steps, tmp_path):
    Session(fresh(tmp_path / "folder"), **FACE_PATHS).train(steps=3, output=tmp_path / "m.safetensors")
    Session(tmp_path / "m.safetensors", **FACE_PATHS).train(steps=2, save_every=1)
    convert(tmp_path / "m.safetensors", tmp_path / "back")
    assert stored(tmp_path / "back") == five_steps


def test_another_seed_trains_differently(five_steps, tmp_path):
    Session(fresh(tmp_path), **FACE_PATHS, seed=8).train(steps=5)
    assert stored(tmp_path)["new_SAEHD_encoder.npy"] != five_steps["new_SAEHD_encoder.npy"]
