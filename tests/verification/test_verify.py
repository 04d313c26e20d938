"""The findings of `verify`, for each kind of damage and each format."""

import gzip
import pickle
import shutil
import tarfile
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from ckpttool import convert, init, open_checkpoint, save_checkpoint
from ckpttool.jobs.snapshot import snapshot
from tests.damage import (
    KERNEL,
    LFS_POINTER,
    autobackup,
    cut,
    file_of,
    findings,
    flip_a_bit,
    lose_a_block,
    middle_of,
    named,
    overwrite,
    poison,
    saved_by_ckpt,
    train,
    zero_fill,
)
from tests.helpers import FACE_FLAGS, NamesCode, editing, rename_model, unpickle
from tests.history.models import version
from tests.one_layer import Own
from tests.paths import FOLDERS, REFERENCE

DECODER = unpickle(FOLDERS / "saehd-liae-ud/tiny_SAEHD_decoder.npy")


def test_all_findings_at_once_and_errors_first(ckpt, model):
    file_of(model, "inter_B").unlink()
    zero_fill(file_of(model, "data"))
    cut(file_of(model, "src_dst_opt"))
    for key in list(DECODER)[:5]:
        poison(file_of(model, "decoder"), key)
    found = findings(ckpt, model)
    codes = ["zero-filled", "truncated", *["non-finite"] * 5, "missing-part"]
    assert [finding["code"] for finding in found] == codes
    assert [finding["tensor"] for finding in found[2:7]] == list(DECODER)[:5]
    shown = ckpt("verify", model, code=1).out
    assert "and 2 more tensors" in shown
    assert "7 errors and 1 warning" in shown


def test_expected_and_found_shapes(ckpt, model):
    with editing(file_of(model, "decoder")) as tensors:
        tensors[KERNEL] = tensors[KERNEL][..., :5]
    [finding] = findings(ckpt, model)
    assert f"(3, 3, 32, 5), but the model's options call for {DECODER[KERNEL].shape}" in finding["message"]


def test_the_first_bad_iteration(ckpt, model):
    with editing(file_of(model, "data")) as state:
        state["loss_history"][6][1] = state["loss_history"][9][0] = float("nan")
    [finding] = findings(ckpt, model, code=0)
    assert (finding["code"], finding["message"]) == ("non-finite", "the loss was NaN or infinite at iteration 7")


def test_a_collapse_names_the_last_copy_before_it(ckpt, model):
    with editing(file_of(model, "data")) as state:
        state["loss_history"] = [[0.2, 0.2] for _ in range(20)]
    for loss in (0.2, 0.2, 18.0, 18.0):
        train(model, 33, loss)
        autobackup(model)
    [finding] = findings(ckpt, model, code=0)
    assert "from 0.2 to 18 at iteration 87" in finding["message"]
    assert "auto-03, of iteration 86" in finding["remedy"]


def test_a_loss_that_stays_nan_is_a_collapse_although_the_weights_are_finite(ckpt, model):
    with editing(file_of(model, "data")) as state:
        state["loss_history"][3][0] = float("nan")
    autobackup(model)
    train(model, 50, float("nan"))
    stray, collapse = findings(ckpt, model, code=0)
    assert stray["message"].endswith("at iteration 4")
    assert "to nan at iteration 21" in collapse["message"]
    ckpt("repair", model, "--apply")
    assert open_checkpoint(model).iteration == 20


def test_a_jump_that_ends_in_nan_is_dated_by_the_jump(ckpt, model):
    train(model, 33, 180.0)
    train(model, 33, float("nan"))
    assert "to 180 at iteration 21" in findings(ckpt, model, code=0)[-1]["message"]


@pytest.mark.parametrize("shift", range(4))
@pytest.mark.parametrize(("part", "key"), [("decoder", KERNEL), ("inter_B", "dense1/weight:0")])
def test_one_lost_block_wherever_it_begins(ckpt, model, part, key, shift):
    lose_a_block(file_of(model, part), key, shift)
    for path in (model, file_of(model, part)):
        assert [(each["code"], each["tensor"]) for each in findings(ckpt, path, code=0)] == [("zero-run", key)]


def test_a_lost_block_across_two_chunks_and_less_than_a_block(ckpt, tmp_path):
    path = tmp_path / "net.npy"
    for size, codes in ((4096, ["zero-run"]), (4095, [])):
        kernel = np.full((1000, 500), 1.1, "f4")
        kernel.reshape(-1).view("u1")[2**20 - 2 :][:size] = 0
        path.write_bytes(pickle.dumps({"dense/weight:0": kernel}))
        assert [finding["code"] for finding in findings(ckpt, path, code=0)] == codes


FOREIGN = {
    "Git LFS pointer": LFS_POINTER.encode(),
    "web page": b"<!DOCTYPE html><title>Google Drive - Virus scan warning</title>",
    "GGUF": b"GGUF\3\0\0\0" + bytes(99),
    "TensorFlow Lite": b"\x1c\0\0\0TFL3" + bytes(99),
    "Flax": b"\x81\xa6params\x80",
    "gzip archive": gzip.compress(b"weights"),
    "tar archive": tarfile.TarInfo("weights").tobuf(tarfile.GNU_FORMAT),
}


@pytest.mark.parametrize("name", ["m.npy", "m.safetensors", "m.ckpt"])
@pytest.mark.parametrize("kind", FOREIGN)
def test_a_foreign_file_is_identified(ckpt, tmp_path, kind, name):
    (tmp_path / name).write_bytes(FOREIGN[kind])
    [finding] = findings(ckpt, tmp_path / name)
    assert finding["code"] == "not-a-checkpoint"
    assert kind in finding["message"]
    assert "cannot repair this" in ckpt("repair", tmp_path / name, "--apply", code=1).out
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_an_export_in_the_place_of_a_network(ckpt, model):
    file_of(model, "encoder").write_bytes((REFERENCE / "exports" / "amp.dfm").read_bytes())
    [finding] = findings(ckpt, model)
    assert (finding["code"], ".dfm" in finding["message"]) == ("not-a-checkpoint", True)


def test_a_folder_of_deepfacelab_1(ckpt, model):
    file_of(model, "encoder").unlink()
    (model / "tiny_SAEHD_encoder.h5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(99))
    assert named(ckpt, model) == {("error", "not-a-checkpoint", "tiny_SAEHD_encoder.h5")}


@pytest.mark.parametrize(
    ("harm", "code"),
    [
        (zero_fill, "zero-filled"),
        (cut, "truncated"),
        (lambda path: poison(path, KERNEL), "non-finite"),
        (lambda path: path.write_bytes(pickle.dumps(NamesCode(path.parent / "ran"))), "unsafe-pickle"),
    ],
)
def test_a_lone_file_and_a_zip(ckpt, model, tmp_path, harm, code):
    harm(file_of(model, "decoder"))
    lone = shutil.copy(file_of(model, "decoder"), tmp_path / "net.npy")
    zipped = shutil.make_archive(tmp_path / "model", "zip", tmp_path, "model")
    for path, remedy in ((lone, "copy it again"), (zipped, "Unpack"), (file_of(model, "decoder"), f"repair {model}`")):
        [finding] = findings(ckpt, path)
        assert finding["code"] == code
        assert code == "unsafe-pickle" or remedy in finding["remedy"]
    assert "Unpack it" in ckpt("repair", zipped, "--apply", code=2).err
    assert not (model / "ran").exists()


def test_a_flipped_bit_in_a_zip(ckpt, model, tmp_path):
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        for path in model.iterdir():
            archive.write(path, f"model/{path.name}")
    flip_a_bit(tmp_path / "m.zip", DECODER[KERNEL])
    [finding] = findings(ckpt, tmp_path / "m.zip")
    assert finding["code"] == "checksum"
    assert "tiny_SAEHD_decoder.npy" in finding["message"]


@pytest.mark.parametrize("shard_size", [None, 300_000])
@pytest.mark.parametrize(
    ("harm", "codes"),
    [
        (zero_fill, ["zero-filled"]),
        (cut, ["truncated"]),
        (lambda path: flip_a_bit(path, DECODER[KERNEL]), ["checksum"]),
        (lambda path: overwrite(path, middle_of(path, DECODER[KERNEL]), b"\xff" * 4), ["checksum", "non-finite"]),
    ],
)
def test_safetensors(ckpt, model, tmp_path, harm, codes, shard_size):
    convert(model, tmp_path / "m.safetensors", max_shard_size=shard_size)
    [path] = [path for path in tmp_path.glob("*.safetensors") if DECODER[KERNEL].tobytes() in path.read_bytes()]
    harm(path)
    found = findings(ckpt, tmp_path / "m.safetensors")
    assert [finding["code"] for finding in found] == codes
    assert found[0]["file"] == path.name


def test_a_missing_shard(ckpt, model, tmp_path):
    convert(model, tmp_path / "m.safetensors", max_shard_size=300_000)
    [shard] = tmp_path.glob("m-00002-*")
    shard.unlink()
    assert named(ckpt, tmp_path / "m.safetensors") == {("error", "not-a-checkpoint", shard.name)}


@pytest.mark.parametrize(
    ("harm", "code"),
    [
        (cut, "truncated"),
        (zero_fill, "checksum"),  # its data has no structure, and may begin with zeros
        (lambda path: overwrite(path, 40, b"\1"), "checksum"),
        (lambda path: path.unlink(), "not-a-checkpoint"),
    ],
)
def test_a_tensorflow_checkpoint(ckpt, tmp_path, harm, code):
    folder = shutil.copytree(REFERENCE / "tf1-checkpoint", tmp_path / "tf")
    [data] = folder.glob("*.data-*")
    harm(data)
    found = findings(ckpt, folder)
    assert {(finding["code"], finding["file"]) for finding in found} == {(code, data.name)}
    assert "ckpt repair" not in found[0]["remedy"]
    assert "cannot repair this" in ckpt("repair", folder, "--apply", code=1).out


def test_an_npz(ckpt, tmp_path):
    path, values = tmp_path / "m.npz", np.arange(5000.0)
    np.savez(path, good=values, bad=np.array([np.inf]))
    assert [(each["code"], each["tensor"]) for each in findings(ckpt, path)] == [("non-finite", "bad")]
    flip_a_bit(path, values)
    assert ("error", "checksum") in {each[:2] for each in named(ckpt, path)}
    cut(path)
    assert named(ckpt, path) == {("error", "truncated", "m.npz")}


def test_what_a_users_own_model_lacks(ckpt, tmp_path):
    init(Own, tmp_path)
    file_of(tmp_path, "net_opt").unlink()
    with editing(file_of(tmp_path, "net")) as tensors:
        tensors.popitem()
    lacking = {("warning", "missing-part", "new_Own_net_opt.npy"), ("error", "missing-tensor", "new_Own_net.npy")}
    assert named(ckpt, tmp_path) == lacking


def test_damaged_digests_are_not_blamed_on_the_tensors(ckpt, model):
    saved_by_ckpt(model)
    notes = model / "tiny_SAEHD_ckpt/state.json"
    notes.write_text(notes.read_text().replace('["', '["0', 1))
    assert named(ckpt, model, code=0) == {("warning", "malformed", "state.json")}
    ckpt("repair", model, "--apply")
    assert findings(ckpt, model, code=0) == []


def test_a_kept_copy_is_not_for_repair(ckpt, model):
    entry = snapshot(model)
    cut(file_of(entry.path, "encoder"))
    assert "ckpt repair" not in findings(ckpt, entry.path)[0]["remedy"]


def test_names_print_as_text(ckpt, model):
    cut(file_of(model, "src_dst_opt"))
    rename_model(model, "tiny", "\x1b[2J[bold]")
    for command in (["verify"], ["repair"]):
        shown = ckpt(*command, model, code=1).out
        assert "\\x1b[2J[bold]_SAEHD" in shown
        assert "\x1b" not in shown


def test_other_commands_suggest_verify(ckpt, model, tmp_path):
    cut(file_of(model, "encoder"))
    assert f"`ckpt verify {model}`" in ckpt("inspect", model, code=2).err
    for command in (["convert", model, tmp_path / "m.safetensors"], ["resume-train", model, *FACE_FLAGS]):
        assert "`ckpt verify`" in ckpt(*command, code=2).err


def test_a_path_that_leads_nowhere_is_refused(ckpt, tmp_path):
    for command in ("verify", "repair"):
        assert "no such file" in ckpt(command, tmp_path / "nothing", code=2).err
        assert "holds no" in ckpt(command, tmp_path, code=2).err


def test_a_save_torn_one_iteration_after_the_last(ckpt, model):
    train(model, steps=1, stop_at="decoder")
    assert named(ckpt, model, code=0) == {("warning", "torn-save", "tiny_SAEHD_summary.txt")}


def test_a_flipped_bit_in_the_preview_batch(ckpt, tmp_path):
    picture, path = np.arange(12, dtype="f4"), tmp_path / "m.safetensors"
    save_checkpoint(replace(version(1), previews=[[picture]]), path)
    assert findings(ckpt, path, code=0) == []
    flip_a_bit(path, picture)
    assert named(ckpt, path) == {("error", "checksum", "m.safetensors")}
