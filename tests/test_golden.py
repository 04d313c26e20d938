"""Stored files keep opening: those that the first release wrote are in golden/v1."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from ckpttool import load_model, open_checkpoint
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
