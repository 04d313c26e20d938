"""Damaged files get `verify`'s codes, and a file that names code is never run."""

import collections
import io
import logging
import os
import pathlib
import pickle
import subprocess
import typing
import zipfile

import pytest
import torch

import ckpttool
from tests.pytorch.files import Net, assert_same, lone_tensors, repacked, saved, training_state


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


def test_a_module_with_a_bound_method_and_other_everyday_attributes_converts(tmp_path):
    net = Net()
    net.run, net.log, net.extra = net.head.forward, logging.getLogger("net"), io.BytesIO(b"state")
    net.hints = typing.get_args(int | None), list[int]
    path = saved(tmp_path, net)
    assert "torch.nn.modules.linear.Linear.forward" in ckpttool.inspect(path).checkpoint.globals
    assert_same(lone_tensors(ckpttool.convert(path, tmp_path / "m.safetensors").path), net.state_dict())


@pytest.mark.parametrize(
    "value",
    [pathlib.Path("made").mkdir, Calls(getattr, Outer(), "__class__"), Calls(type, "A", (), {})],
    ids=["a method of the standard library", "an object's internals", "a new class"],
)
def test_other_uses_of_getattr_and_type_are_code(ckpt, tmp_path, value):
    path = saved(tmp_path, {"w": VALUES, "x": value})
    assert codes(path) == ["unsafe-pickle"]
    assert "state_dict()" in ckpt("convert", path, tmp_path / "m.safetensors", code=2).err


def test_too_many_imported_names(tmp_path):
    pickled = b"".join(b"cnets\nNet%d\n" % number for number in range(10_001)) + b"."
    path = repacked(saved(tmp_path, {}), lambda name, data: pickled if name == "data.pkl" else data)
    with pytest.raises(ckpttool.DamageError, match="10,000 imported names"):
        ckpttool.open_checkpoint(path)


def test_a_huge_container_is_one_value_so_that_its_paths_cannot_fill_the_memory():
    table = dict.fromkeys(range(100_001))
    checkpoint = ckpttool.Checkpoint({}, nesting={"table": table, "args": {"lr": 0.1}})
    assert checkpoint.values == {"table": table, "args.lr": 0.1}


def test_keys_that_become_alike_lose_no_tensor(tmp_path):
    path = saved(tmp_path, {Outer(): VALUES, 0: VALUES + 1, "cpu": VALUES + 2, torch.device("cpu"): VALUES + 3})
    assert [tensor.read()[0] for tensor in lone_tensors(path).values()] == [1, 2, 3, 4]


@pytest.mark.parametrize(("extra", "code"), [(Outer(), 0), (Calls(os.getcwd), 1)], ids=["a class", "code"])
def test_repair_does_not_rewrite_a_file_for_what_it_names(ckpt, tmp_path, extra, code):
    before = (path := saved(tmp_path, {"w": VALUES, "x": extra})).read_bytes()
    ckpt("repair", path, "--apply", code=code)
    assert path.read_bytes() == before
