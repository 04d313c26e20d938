import shutil
import subprocess
import sys

import pytest

from ckpttool import Session, convert, init
from tests.helpers import FACE_FLAGS, FACE_PATHS, THOROUGH, TINY, stored
from tests.train import small

OPTIONS = TINY | {
    "archi": "df-ud",
    "lr_dropout": "y",
    "clipgrad": True,
    "gan_power": 0.1,
    "ct_mode": "idt",
    "random_hsv_power": 0.1,
    "uniform_yaw": True,
}
if THOROUGH:
    OPTIONS |= {"true_face_power": 0.1, "face_style_power": 1, "bg_style_power": 1}


def fresh(path):
    init("saehd", path, options=OPTIONS, seed=7)
    return path


@pytest.fixture(scope="module")
def five_steps(tmp_path_factory):
    path = fresh(tmp_path_factory.mktemp("five"))
    Session(path, **FACE_PATHS).train(steps=5)
    return stored(path)


@pytest.fixture(scope="module")
def three_steps(tmp_path_factory):
    path = fresh(tmp_path_factory.mktemp("three"))
    Session(path, **FACE_PATHS).train(steps=3, save_every=2)
    return path


def test_two_more_in_a_new_process_equal_five(three_steps, five_steps, tmp_path):
    model = shutil.copytree(three_steps, tmp_path / "model")
    command = [sys.executable, "-m", "ckpttool", "resume-train", model, *FACE_FLAGS, "--steps", "2"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert stored(model) == five_steps
    assert all(line.startswith(("Training on", "iteration")) for line in run.stderr.splitlines()), "TensorFlow is quiet"


def test_resuming_from_safetensors_equals_resuming_from_the_folder(three_steps, five_steps, tmp_path):
    convert(three_steps, tmp_path / "m.safetensors")
    Session(tmp_path / "m.safetensors", **FACE_PATHS).train(steps=2, save_every=1)
    convert(tmp_path / "m.safetensors", tmp_path / "back")
    assert stored(tmp_path / "back") == five_steps


def test_another_seed_trains_differently(tmp_path):
    first, second = (small.trained(tmp_path / str(seed), seed=seed)["net/conv/weight:0"] for seed in (7, 8))
    assert (first != second).all()
