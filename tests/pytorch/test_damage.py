"""Damaged files get `verify`'s codes, and a file that names code is never run."""

import collections
import os
import pickle
import subprocess
import zipfile

import pytest
import torch

import ckpttool
from tests.pytorch.files import repacked, saved, training_state


def codes(path):
    return sorted({finding.code for finding in ckpttool.verify(path).findings if finding.is_error})


@pytest.mark.parametrize("legacy", [False, True], ids=["zip", "legacy"])
def test_cut_anywhere(tmp_path, legacy):
    data = saved(tmp_path, training_state(), legacy=legacy).read_bytes()
    for length in (*range(64, len(data), 397), len(data) - 1):
        (tmp_path / "m.tar").write_bytes(data[:length])
        assert codes(tmp_path / "m.tar") == ["truncated"], length


def flip(path, name):
    data = bytearray(path.read_bytes())
    with zipfile.ZipFile(path) as archive:
        content = archive.read(f"m/{name}")
    data[data.rindex(content) + len(content) - 1] ^= 1
    path.write_bytes(data)
    return path


VALUES = torch.arange(1.0, 13.0)


@pytest.mark.parametrize(
    ("tensor", "name"),
    [(VALUES, "data/0"), (VALUES[:2], "data/0"), (VALUES.view(3, 4).T, "data/0"), (VALUES, "data.pkl")],
    ids=["whole", "slice", "transposed", "pickle"],
)
def test_a_wrong_crc(ckpt, tmp_path, tensor, name):
    path = flip(saved(tmp_path, {"w": tensor}), name)
    assert codes(path) == ["checksum"]
    assert "checksum" in ckpt("convert", path, tmp_path / "out.safetensors", code=2).err
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["data/0", ".data/serialization_id"])
def test_verify_checks_the_crc_of_what_no_part_holds(tmp_path, name):
    assert codes(flip(saved(tmp_path, {"omitted": VALUES.to(torch.complex128), "w": VALUES}), name)) == ["checksum"]


def test_a_report_on_a_file_with_a_damaged_step_count(tmp_path):
    path = flip(saved(tmp_path, {"state": {0: {"step": torch.tensor(77.0)}}, "param_groups": [{}]}), "data/0")
    assert [each.code for each in ckpttool.write_report(path, tmp_path / "m.html").findings] == ["checksum"]


def test_an_attribute_whose_name_is_not_text(tmp_path):
    vars(state := collections.OrderedDict(w=VALUES))[1] = 2
    assert codes(saved(tmp_path, state)) == ["malformed"]


def test_a_lost_storage(tmp_path):
    path = repacked(saved(tmp_path, {"w": VALUES}), lambda name, data: None if name == "data/0" else data)
    assert codes(path) == ["malformed"]


def test_a_legacy_file_that_ends_in_zeros(tmp_path):
    path = saved(tmp_path, {"a": VALUES, "b": VALUES + 1}, legacy=True)
    path.write_bytes(path.read_bytes()[:-60] + bytes(60))
    assert codes(path) == ["zero-filled"]


def test_nan(tmp_path):
    assert codes(saved(tmp_path, {"w": VALUES.log().log().log()})) == ["non-finite"]


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("legacy", [False, True], ids=["zip", "legacy"])
@pytest.mark.parametrize("function", [os.mkdir, os.system, eval, subprocess.run, open, getattr])
def test_code_is_named_and_never_run(ckpt, tmp_path, function, legacy):
    path = saved(tmp_path, {"w": VALUES, "x": Calls(function, str(tmp_path / "made"))}, legacy=legacy)
    assert codes(path) == ["unsafe-pickle"]
    assert ckpttool.inspect(path).checkpoint.globals == (f"{function.__module__}.{function.__name__}",)
    assert "ran none of it" in ckpt("convert", path, tmp_path / "out.safetensors", code=2).err
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "pickled",
    [
        b"cos\nmkdir\n(S'made'\ntR.",
        b"(ios\ngetcwd\n.",
        b"\x80\x04\x8c\x13torch.serialization\x8c\x09os.getcwd\x93)R.",
        b"cbuiltins\ngetattr\n(ctorch\nSize\nU\x08__base__tR.",
        b"cbuiltins\ngetattr\nq\0(cnets\nNet\nU\x07forwardtRh\0\x86.",
    ],
    ids=["protocol 0", "INST", "through another module", "through getattr", "getattr as a value"],
)
def test_code_in_disguise(tmp_path, pickled):
    path = repacked(saved(tmp_path, {}), lambda name, data: pickled if name == "data.pkl" else data)
    assert codes(path) == ["unsafe-pickle"]


class Outer:
    class Inner:
        pass


def test_pickles_own_spelling_of_a_nested_class_is_not_code(tmp_path):
    path = saved(tmp_path, {"w": VALUES, "x": Outer.Inner()})
    assert b"getattr" in pickle.dumps(Outer.Inner(), 2)
    assert codes(path) == []
    assert ckpttool.inspect(path).checkpoint.globals == (f"{__name__}.Outer", f"{__name__}.Outer.Inner")


@pytest.mark.parametrize(("extra", "code"), [(Outer(), 0), (Calls(os.getcwd), 1)], ids=["a class", "code"])
def test_repair_does_not_rewrite_a_file_for_what_it_names(ckpt, tmp_path, extra, code):
    before = (path := saved(tmp_path, {"w": VALUES, "x": extra})).read_bytes()
    ckpt("repair", path, "--apply", code=code)
    assert path.read_bytes() == before
