import json
import os
import shutil
import unicodedata

import pytest

from ckpttool import InputError, open_checkpoint
from ckpttool.store import find_checkpoint
from tests.helpers import editing, rename_model, stored
from tests.paths import FOLDERS

PARTS = ["encoder", "inter_AB", "inter_B", "decoder", "src_dst_opt"]
NAMES = [
    "my model",
    " ",
    "a_192",
    "[v2] (best)",
    "a*b?",
    "模型",
    "лицо",
    "x_SAEHD",
    "[bold]x",
    os.fsdecode(b"\xeb\xe8"),
]


def add_model(folder, name, source="saehd-liae-ud"):
    for path in (FOLDERS / source).glob("tiny_*"):
        shutil.copy(path, folder / (name + path.name.removeprefix("tiny")))


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_any_name_behaves_like_a_plain_one(ckpt, model, tmp_path, name):
    rename_model(model, "tiny", name)
    add_model(model, "a")
    assert json.loads(ckpt("inspect", model, "--model", name, "--json").out)["name"] == name
    assert "iteration 20" in ckpt("inspect", model, "--model", name).out
    middle = tmp_path / f"{name}.safetensors"
    ckpt("convert", model, middle, "--model", f"{name}_SAEHD", "--keep-previews")
    ckpt("convert", middle, tmp_path / name)
    assert stored(tmp_path / name) == {
        file: content for file, content in stored(model).items() if not file.startswith("a_SAEHD")
    }


def test_a_name_matches_however_its_accents_are_stored(model):
    rename_model(model, "tiny", unicodedata.normalize("NFD", "José"))
    assert open_checkpoint(model, model="José").iteration == 20


def test_a_lost_model_is_found_by_the_same_names(tmp_path):
    (tmp_path / unicodedata.normalize("NFD", "José_SAEHD_summary.txt")).write_text("== Current iteration: 5 ==")
    assert find_checkpoint(tmp_path, "José", purpose="history").read_summary().iteration == 5


def test_one_models_prefix_may_start_anothers(model):
    add_model(model, "tiny_SAEHD_b")
    assert list(open_checkpoint(model, model="tiny_SAEHD").parts) == PARTS
    assert list(open_checkpoint(model, model="tiny_SAEHD_b").parts) == PARTS


def test_other_files_in_the_folder_are_passed_over(model):
    others = ["notes_summary.txt", "my_data.dat", "._tiny_SAEHD_data.dat", "tiny_SAEHD_encoder (1).npy", "labels.npy"]
    for name in [*others, "tiny_SAEHD_encoder.npy.tmp", "encoder.npy"]:
        (model / name).write_text("other")
    (model / "tiny_SAEHD_history").mkdir()
    assert list(open_checkpoint(model).parts) == PARTS


def test_several_models_are_listed_and_never_guessed_between(ckpt, model, tmp_path):
    add_model(model, "tiny", "amp")
    listed = [{"name": "tiny", "family": family, "iteration": 20} for family in ("AMP", "SAEHD")]
    assert json.loads(ckpt("inspect", model, "--json").out) == {"models": listed}
    assert "--model" in ckpt("inspect", model).out
    for choice in ([], ["--model", "tiny"], ["--model", "other"]):
        assert '"tiny_AMP", "tiny_SAEHD"' in ckpt("convert", model, tmp_path / "out", *choice, code=2).err


@pytest.mark.parametrize("file", ["tiny_SAEHD_data.dat", "tiny_SAEHD_summary.txt"])
def test_a_state_file_means_its_model(model, file):
    add_model(model, "other")
    assert list(open_checkpoint(model / file).parts) == PARTS


def test_a_weight_file_means_itself(model):
    checkpoint = open_checkpoint(model / "tiny_SAEHD_inter_AB.npy")
    assert (list(checkpoint.parts), checkpoint.family, checkpoint.iteration) == (["inter_AB"], None, None)


def test_a_model_without_a_name(model):
    rename_model(model, "tiny_SAEHD", "XSeg")
    checkpoint = open_checkpoint(model)
    assert (checkpoint.name, checkpoint.family) == (None, "XSeg")


def test_parts_without_a_prefix_go_there_and_back(ckpt, model, tmp_path):
    (tmp_path / "bare").mkdir()
    for part in PARTS[:2]:
        shutil.copy(model / f"tiny_SAEHD_{part}.npy", tmp_path / "bare" / f"{part}.npy")
    ckpt("convert", tmp_path / "bare", tmp_path / "bare.safetensors")
    ckpt("convert", tmp_path / "bare.safetensors", tmp_path / "back")
    assert stored(tmp_path / "back") == stored(tmp_path / "bare")


def test_the_workspace_points_to_its_model_folder(model, tmp_path):
    with pytest.raises(InputError, match=r"Did you mean .*model"):
        open_checkpoint(tmp_path)


def test_options_that_a_model_lacks_come_from_the_default_options(model):
    with editing(model / "tiny_SAEHD_data.dat") as state:
        del state["options"]["random_dst_flip"]
    with editing(model / "SAEHD_default_options.dat") as defaults:
        defaults.update(random_dst_flip=False, batch_size=99)
    options = open_checkpoint(model).options
    assert (options["random_dst_flip"], options["batch_size"]) == (False, 2)


@pytest.mark.parametrize("name", ["x_SAEHD", "x_AMP_2", "XSeg"])
def test_a_forks_model_may_be_named_like_a_stock_one(model, name):
    rename_model(model, "tiny_SAEHD", f"{name}_ME")
    checkpoint = open_checkpoint(model)
    assert (checkpoint.name, checkpoint.family, list(checkpoint.parts)) == (name, "ME", PARTS)
