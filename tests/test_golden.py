"""Stored files keep opening: those of release 0.1 are in golden/v1, and what 0.2 added is in golden/v2."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from ckpttool import load_model, open_checkpoint
from ckpttool.segments import TrainingRecord
from ckpttool.store.transaction.entry_folders import StoredScore, read_record
from tests.helpers import exact, stored, unpickle

GOLDEN = Path(__file__).parent / "golden/v1"
EXPECTED = json.loads((GOLDEN / "expected.json").read_bytes())
NOW, BEFORE = EXPECTED["now"], EXPECTED["before"]
FORMS = {"folder": "folder/*.npy", "model.safetensors": "model.safetensors", "shards": "shards/*.safetensors"}
STATES = dict.fromkeys(FORMS, NOW) | dict.fromkeys(("folder@first", "folder@s2"), BEFORE)


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    """Git keeps no times, so here the history is younger than the model, and its entries are in the wrong order."""
    shutil.copytree(GOLDEN, tmp_path, dirs_exist_ok=True)
    for age, path in enumerate(sorted(tmp_path.rglob("*"))):
        os.utime(path, (2e9 - age, 2e9 - age))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def v2(tmp_path):
    return shutil.copytree(GOLDEN.with_name("v2"), tmp_path / "v2")


def digest(arrays):
    whole = hashlib.sha256()
    for key in sorted(arrays):
        array = np.asarray(arrays[key])
        whole.update(f"{key} {array.dtype} {array.shape}".encode() + array.tobytes())
    return whole.hexdigest()[:16]


def state(path):
    found = open_checkpoint(path)
    assert (found.name, found.family, found.seed) == ("gold", "SAEHD", 7)
    arrays = {name: {key: tensor.read() for key, tensor in part.tensors.items()} for name, part in found.parts.items()}
    return {
        "iteration": found.iteration,
        "options": found.options,
        "losses": found.loss_history.values.tolist(),
        "parts": {name: digest(part) for name, part in arrays.items()},
    }


def test_plain_pickle_reads_the_expected_values():
    files = Path().glob(FORMS["folder"])
    assert {path.stem.removeprefix("gold_SAEHD_"): digest(unpickle(path)) for path in files} == NOW["parts"]
    data = unpickle(Path("folder/gold_SAEHD_data.dat"))
    assert (data["iter"], data["options"], data["loss_history"]) == (NOW["iteration"], NOW["options"], NOW["losses"])


@pytest.mark.parametrize("form", ["model.safetensors", "shards"])
def test_the_safetensors_library_reads_the_expected_values(form):
    parts = {}
    for path in Path().glob(FORMS[form]):
        for name, array in load_file(path).items():
            part, _, key = name.partition("/")
            parts.setdefault(part, {})[f"{key}:0"] = array
    assert parts.pop("__ckpt__")["loss_history:0"].tolist() == NOW["losses"]
    assert {name: digest(part) for name, part in parts.items()} == NOW["parts"]


@pytest.mark.parametrize("path", STATES)
def test_it_opens_verifies_and_builds(ckpt, path):
    assert state(path) == STATES[path]
    assert json.loads(ckpt("verify", path, "--json").out) == {"ok": True, "findings": []}
    assert load_model(path).optimizers["src_dst_opt"].rate(0) == pytest.approx(2e-4)


@pytest.mark.parametrize("form", ["model.safetensors", "shards"])
def test_it_converts_back_to_the_same_types_and_bits(ckpt, form):
    ckpt("convert", form, "back")
    assert stored(Path("back")) == stored(Path("folder"))
    assert exact(unpickle(Path("back/gold_SAEHD_data.dat"))["fork"]) == exact((1, np.float32(0.5)))


@pytest.mark.parametrize("form", FORMS)
def test_its_digests_still_notice_a_flipped_bit(ckpt, form):
    values = unpickle(Path("folder/gold_SAEHD_encoder.npy"))["down1/downs_0/conv1/weight:0"].tobytes()
    [path] = [path for path in Path().glob(FORMS[form]) if values in path.read_bytes()]
    path.write_bytes(path.read_bytes().replace(values, bytes([values[0] ^ 1]) + values[1:]))
    assert [each["code"] for each in json.loads(ckpt("verify", form, "--json", code=1).out)["findings"]] == ["checksum"]


def test_the_history_is_listed(ckpt):
    entries = json.loads(ckpt("log", "folder", "--json").out)["entries"]
    loss = np.mean(BEFORE["losses"])
    assert [[entry[key] for key in ("id", "reason", "label", "iteration", "loss")] for entry in entries] == [
        ["s2", "replaced", None, 3, loss],
        ["s1", "snapshot", "first", 3, loss],
    ]


@pytest.mark.parametrize("ref", ["first", "s2", "last-good"])
def test_an_entry_is_restored_and_the_history_carries_on(ckpt, ref):
    ckpt("restore", "folder", ref)
    assert (state("folder"), state("folder@s3")) == (BEFORE, NOW)


@pytest.mark.parametrize("form", ["trained", "trained@best", "trained.safetensors"])
def test_a_trained_model_keeps_its_training_record(ckpt, v2, form):
    found = open_checkpoint(v2 / form)
    assert [(each.first, each.last) for each in TrainingRecord.of(found).segments] == [(2, 3), (4, 6)]
    assert found.loss_history.values.tolist() == unpickle(v2 / "trained/gold_SAEHD_data.dat")["loss_history"]
    assert json.loads(ckpt("verify", v2 / form, "--json").out) == {"ok": True, "findings": []}


def test_the_best_save_keeps_its_score(v2):
    record = read_record(v2 / "trained/gold_SAEHD_ckpt/history/s4-best")
    assert (record.label, record.score) == ("best", StoredScore(0.3321033641695976, "39f3cc8c173ae81f"))


def test_an_interrupted_rename_is_finished(ckpt, v2):
    ckpt("snapshot", model := v2 / "renaming")
    assert {path.name.partition("_")[0] for path in model.iterdir() if path.is_file()} == {"silver"}
    assert {path.stem.removeprefix("silver_SAEHD_"): digest(unpickle(path)) for path in model.glob("*.npy")} == NOW[
        "parts"
    ]


def test_an_interrupted_cast_of_a_folder_is_finished(ckpt, v2):
    ckpt("snapshot", model := v2 / "casting")
    assert exact(load_file(model / "model.safetensors")) == exact({"w": np.arange(6, dtype="f2").reshape(2, 3)})
    assert json.loads((model / "config.json").read_bytes())["dtype"] == "float16"
