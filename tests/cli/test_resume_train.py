import re
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests.families.formulas import face_batch
from tests.helpers import FACE_FLAGS, THOROUGH, exact, stored, tree, unpickle
from tests.train import small


def layout(value):
    """Types, keys, order, shapes and dtypes, without the values."""
    if isinstance(value, dict):
        return [(key, layout(item)) for key, item in value.items()]
    if isinstance(value, list):
        return [layout(item) for item in value[:2]]
    return type(value), getattr(value, "shape", None), getattr(value, "dtype", None)


@pytest.mark.parametrize("folder", ["saehd-liae-ud", "saehd-df-gan"] if THOROUGH else ["saehd-df-gan"])
def test_training_carries_on_and_keeps_deepfacelabs_layout(ckpt, copy_of, folder):
    model, original = copy_of(folder), copy_of(folder, "original")
    result = ckpt("resume-train", model, *FACE_FLAGS, "--steps", 4)
    assert re.search(r"iteration 24  src \d\.\d+  dst \d\.\d+  .*s/step  0:00:00 left", result.err)

    assert {path.name for path in model.iterdir()} == {path.name for path in original.iterdir()} | {"tiny_SAEHD_ckpt"}
    for name in stored(original):
        assert layout(unpickle(model / name)) == layout(unpickle(original / name))
    before, after = (unpickle(each / "tiny_SAEHD_data.dat") for each in (original, model))
    assert (
        after["iter"] == len(after["loss_history"]) == unpickle(model / "tiny_SAEHD_src_dst_opt.npy")["iters:0"] == 24
    )
    assert after["loss_history"][:20] == before["loss_history"]
    assert exact(after["sample_for_preview"]) == exact(before["sample_for_preview"])
    assert re.search(r"Current iteration: 24 ", (model / "tiny_SAEHD_summary.txt").read_text())
    assert cv2.imread(str(model / "tiny_SAEHD_ckpt/preview.png")).shape == (25 + 2 * 132, 12 + 5 * 132, 3)
    [kept] = (model / "tiny_SAEHD_ckpt/history").iterdir()
    assert stored(kept) == stored(original)


def test_output_leaves_the_source_alone(ckpt, model, tmp_path):
    before = tree(model)
    command = ["resume-train", model, *FACE_FLAGS, "--until", 20, "--set", "batch_size=3", "--output", tmp_path / "out"]
    ckpt(*command)
    assert tree(model) == before
    assert unpickle(tmp_path / "out/tiny_SAEHD_data.dat")["options"]["batch_size"] == 3
    assert "--force" in ckpt(*command, code=2).err


@pytest.mark.parametrize("family", ["small", "saehd"] if THOROUGH else ["small"])
def test_a_dry_run_reports_the_next_steps_losses_and_changes_nothing(ckpt, copy_of, tmp_path, family):
    if family == "small":
        flags, names = small.flags(model := small.make(tmp_path)), ["loss"]
    else:
        np.savez(data := tmp_path / "data.npz", **face_batch(0, 5, 64))
        flags, names = [model := copy_of("saehd-liae-ud"), "--data", data], ["src", "dst"]
    before = tree(model)
    out = ckpt("resume-train", *flags, "--dry-run").out
    assert tree(model) == before
    preview = Path(re.search(r"Preview: (.*)", out)[1])
    assert preview.read_bytes().startswith(b"\x89PNG")
    preview.unlink()
    ckpt("resume-train", *flags, "--steps", 1)
    losses = unpickle(next(model.glob("*_data.dat")))["loss_history"][-1]
    assert "  ".join(f"{name} {loss:.4f}" for name, loss in zip(names, losses, strict=True)) in out


def test_a_goal_that_is_reached_changes_nothing(ckpt, model):
    before = tree(model)
    assert "Nothing to train" in ckpt("resume-train", model, *FACE_FLAGS, "--until", 20).out
    assert tree(model) == before
