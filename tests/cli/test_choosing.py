"""Choosing and renaming tensors in `convert`, and printing them with `inspect --values`."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import ckpttool
from tests.helpers import exact, stored, tree, unpickle
from tests.paths import REFERENCE

KEYS = ["module.a.weight", "module.a.bias", "module.b.weight", "ema.a.weight"]


@pytest.fixture
def source(tmp_path):
    """A file in which each tensor's value is its place in `KEYS`."""
    save_file({key: np.array(at) for at, key in enumerate(KEYS)}, tmp_path / "in.safetensors", {"a": "1", "b": "2"})
    return tmp_path / "in.safetensors"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.safetensors"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--include *.bias --include ema.*", {"module.a.bias": 1, "ema.a.weight": 3}),
        ("--include module.* --exclude *.bias --exclude in/*.b.*", {"module.a.weight": 0}),
        (r"--exclude ema.* --rename-key ^module\.=", {"a.weight": 0, "a.bias": 1, "b.weight": 2}),
        (r"--include ema.* --rename-key (\w+)\.a=\1_a --rename-key _(?=a)=/", {"ema/a.weight": 3}),
        (r"--include m*t --rename-key \.a=.c --rename-key \.b=.a", {"module.c.weight": 0, "module.a.weight": 2}),
    ],
)
def test_tensors_are_chosen_and_then_renamed_in_order(ckpt, source, out, flags, expected):
    ckpt("convert", source, out, *flags.split())
    assert load_file(out) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--part ema", "has no part ema. Its parts are in."),
        ("--include ema.* --include nothing", "--include nothing matches no tensor"),
        ("--exclude nothing", "--exclude nothing matches no tensor"),
        ("--exclude *", "leaves no tensor"),
        (r"--rename-key ^(module|ema)\.=", "the key a.weight"),
        ("--rename-key ^ema.*=", "leaves nothing of the key ema.a.weight"),
        ("--rename-key (=x", "is not valid"),
        (r"--rename-key a=\g<x>", "is not valid"),
        ("--rename-key module", "is not REGEX=REPLACEMENT"),
        ("--metadata =x", "is not KEY=VALUE"),
        ("--metadata ckpt=x", "Choose another"),
    ],
)
def test_a_wrong_choice_is_refused(ckpt, source, out, tmp_path, flags, message):
    before = tree(tmp_path)
    assert message in ckpt("convert", source, out, *flags.split(), code=2).err
    assert tree(tmp_path) == before


def test_a_rename_that_changes_nothing_gets_one_notice(ckpt, source):
    assert ckpt("convert", source, source, "--force", "--rename-key", "^net=").err.count("changes no key") == 1


def test_metadata_is_set_and_removed(ckpt, source, out):
    ckpt("convert", source, out, "--metadata", "a=", "--metadata", "url=x?y=z ", "--metadata", "format=np")
    with safe_open(out, "np") as file:
        assert file.metadata() | {"ckpt": ""} == {"b": "2", "url": "x?y=z ", "format": "np", "ckpt": ""}


def test_only_safetensors_takes_metadata(ckpt, source, tmp_path):
    assert "only safetensors" in ckpt("convert", source, tmp_path / "w.npy", "--metadata", "a=b", code=2).err


def test_the_function_takes_strings_and_dicts(source, out):
    ckpttool.convert(source, out, part="in", include="ema.*", rename_key={r"^ema\.": ""}, metadata={"b": ""})
    assert load_file(out) == {"a.weight": 3}
    assert ckpttool.open_checkpoint(out).metadata == {"a": "1"}


def test_a_lone_part_of_a_model_is_its_weight_file(ckpt, model, out, tmp_path):
    expected = unpickle(model / "tiny_SAEHD_encoder.npy")
    assert "no longer a whole SAEHD" in ckpt("convert", model, out, "--part", "encoder").err
    assert {f"{key}:0" for key in load_file(out)} == expected.keys()
    ckpt("convert", model, tmp_path / "e.npy", "--part", "encoder")
    assert exact(unpickle(tmp_path / "e.npy")) == exact(expected)


def test_some_parts_of_a_model_are_healthy_tensors(ckpt, model, out):
    ckpt("convert", model, out, "--part", "encoder", "--part", "decoder")
    assert {key.partition("/")[0] for key in load_file(out)} == {"encoder", "decoder"}
    assert json.loads(ckpt("verify", out, "--json").out) == {"ok": True, "findings": []}


def test_a_model_without_its_optimizer_stays_a_model(ckpt, model, tmp_path):
    ckpt("convert", model, tmp_path / "copy", "--exclude", "src_dst_opt/*")
    assert stored(tmp_path / "copy") == {name: each for name, each in stored(model).items() if "_opt" not in name}


def test_a_slot_follows_its_renamed_weight(ckpt, out):
    def owners(path):
        parts = json.loads(ckpt("inspect", path, "--json").out)["parts"]
        return {each["key"]: each["of"] for part in parts for each in part["tensors"] if each["of"]}

    ckpt("convert", REFERENCE / "tf1-checkpoint", out, "--rename-key", "^=net/")
    expected = {f"net/{key}": f"net/{owner}" for key, owner in owners(REFERENCE / "tf1-checkpoint").items()}
    assert owners(out) == expected != {}


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 7), (1001,), (700, 2, 500)])
def test_values_are_printed_as_numpy_prints_them(ckpt, source, shape):
    values = np.random.default_rng(0).normal(size=shape).astype("f4")
    save_file({"w": values, "other": np.ones(2)}, source)
    printed = ckpt("inspect", source, "--values", "--match", "w").out
    assert printed.rpartition("\nw\n")[2].split() == np.array2string(values).split()


def test_values_in_json(ckpt, source):
    small = np.array([[0.5, np.nan]], ml_dtypes.bfloat16)
    save_file({"long": np.arange(2000).reshape(2, -1), "small": small, "deep": np.zeros((2,) * 17, "u1")}, source)
    [part] = json.loads(ckpt("inspect", source, "--values", "--json").out)["parts"]
    assert {each["key"]: each["values"] for each in part["tensors"]} == {
        "long": [[0, 1, 2, "...", 997, 998, 999], [1000, 1001, 1002, "...", 1997, 1998, 1999]],
        "small": [[0.5, None]],
        "deep": None,
    }
