"""Ties and the nesting of a PyTorch checkpoint, as safetensors files hold them."""

import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from ckpttool import Checkpoint, DamageError, InputError, Part, Tensor, convert, open_checkpoint, save_checkpoint
from ckpttool.nesting import ORDERED_DICT, Instance, Reference
from tests.helpers import exact

SHARED = replace(Tensor.of(np.arange(4.0)), tie="shared")
NET = Part(
    "net",
    {"a": SHARED, "b": SHARED, "c": Tensor.of(np.ones(4))},
    nesting=Instance(ORDERED_DICT, {key: Reference(key=key) for key in "abc"}, {"_metadata": {"": {"version": 1}}}),
)
RUN = Checkpoint(
    {"net": NET, "other": Part("other", {"best": Tensor.of(np.inf)}, "other")},
    nesting={
        "net": Reference("net"),
        0: [Reference("other", "best"), (1j, b"\xff", {2})],
        "args": Instance("argparse.Namespace", {"lr": np.float32(0.1), "to": Instance("pathlib.Path", "a/b")}),
    },
)


def document_of(path):
    with safe_open(path, "np") as file:
        return json.loads(file.metadata()["ckpt"])


def tied_network():
    network = torch.nn.ModuleDict({"wte": torch.nn.Embedding(5, 3), "head": torch.nn.Linear(3, 5)})
    network.head.weight = network.wte.weight
    return network


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.safetensors"


@pytest.mark.parametrize("options", [{}, {"drop_shared": True}, {"drop_shared": True, "max_shard_size": 32}])
def test_the_nesting_and_the_ties_come_back(path, tmp_path, options):
    save_checkpoint(RUN, path)
    back = open_checkpoint(convert(path, tmp_path / "copy.safetensors", **options).path)
    assert exact([back.nesting, back.parts["net"].nesting]) == exact([RUN.nesting, NET.nesting])
    assert (back.ties, back.metadata) == ([[("net", "a"), ("net", "b")]], {})
    assert back.parts["net"].tensors["b"].read().tolist() == [0, 1, 2, 3]


def test_the_version_rises_only_where_the_first_release_would_miss_something(path):
    save_checkpoint(Checkpoint({"net": NET}), path)
    assert document_of(path)["version"] == 1
    convert(path, path, force=True, drop_shared=True)
    assert document_of(path)["version"] == 2
    save_checkpoint(RUN, path, force=True)  # and an infinite best score is no reason to refuse
    assert (document_of(path)["version"], document_of(path)["ties"]) == (2, [["net/a", "net/b"]])


def test_a_file_from_save_model_is_shown_and_cast_as_it_is_stored(ckpt, path, tmp_path):
    network, half = tied_network(), tmp_path / "half.safetensors"
    safetensors.torch.save_model(network, str(path))
    shown = json.loads(ckpt("inspect", path, "--json").out)
    assert shown["metadata"] == {"wte.weight": "head.weight"}
    assert {each["key"] for each in shown["parts"][0]["tensors"]} == load_file(path).keys()

    convert(path, half, dtype="float16")
    convert(half, half, force=True)
    safetensors.torch.load_model(loaded := tied_network(), half, strict=True)
    torch.testing.assert_close(loaded.half().state_dict(), network.half().state_dict(), rtol=0, atol=0)
    assert document_of(half)["version"] == 1

    state = torch.load(convert(half, tmp_path / "m.pt").path, weights_only=True)
    torch.testing.assert_close(state, dict(network.state_dict()), rtol=0, atol=0)
    assert state["wte.weight"].data_ptr() == state["head.weight"].data_ptr()


def test_a_file_from_save_model_gets_its_names_back_for_choosing(ckpt, path, tmp_path):
    network, full, dropped = tied_network(), tmp_path / "full.safetensors", tmp_path / "dropped.safetensors"
    safetensors.torch.save_model(network, str(path), {"output": "head.bias"})
    assert "--drop-shared" in ckpt("convert", path, full, "--include", "*").err
    torch.testing.assert_close(safetensors.torch.load_file(full), dict(network.state_dict()), rtol=0, atol=0)
    assert (open_checkpoint(full).parameters, open_checkpoint(full).metadata) == (20, {"output": "head.bias"})

    done = json.loads(ckpt("convert", full, dropped, "--drop-shared", "--rename-key", "^=net.", "--json").out)
    assert (done["tensors"], done["bytes"], len(load_file(dropped))) == (2, 20 * 4, 2)
    safetensors.torch.load_model(wrapper := torch.nn.ModuleDict({"net": tied_network()}), dropped, strict=True)
    torch.testing.assert_close(wrapper.net.state_dict(), network.state_dict(), rtol=0, atol=0)


def test_a_dropped_name_can_be_chosen_alone(path, tmp_path):
    save_checkpoint(RUN, path)
    convert(path, path, force=True, drop_shared=True)
    convert(path, tmp_path / "b.safetensors", include="b", drop_shared=True)
    assert load_file(tmp_path / "b.safetensors")["b"].tolist() == [0, 1, 2, 3]


def test_many_names_for_one_tensor_are_refused(path):
    save_file({"w": np.zeros(1 << 20, "u1")}, path, {f"copy.{number}": "w" for number in range(300)})
    with pytest.raises(InputError, match="its tensors expand to"):
        convert(path, path.with_name("copy.safetensors"), include="*")


def nested(plain, hint):
    return {"nesting": plain, "types": {"nesting": hint}}


@pytest.mark.parametrize(
    "change",
    [
        {"ties": [["net/a", "net/c"]]},
        {"ties": [["net/a", "other/best"]]},
        {"ties": [["net/a", "net/gone"]]},
        {"ties": [["net/a", "net/b"], ["net/b", "net/a"]]},
        {"ties": [[]]},
        {"ties": 3},
        nested(["net", "gone"], "reference"),
        nested([None, "a"], "reference"),
        nested([1, 2], "reference"),
        nested([["net", None]] * 2, {"sequence": "list", "items": ["reference"] * 2}),
        nested([["net", None]], {"sequence": "set", "items": ["reference"]}),
        nested(1, {"instance": 5}),
        nested(1, {"instance": "a", "attributes": [[1], None]}),
        nested(1, {"instance": "a", "attributes": [{"x": ["net", None]}, {"dict": {"x": "reference"}}]}),
        nested(json.loads("[" * 40 + "]" * 40), None),
        {"extras": {"x": ["net", None]}, "types": {"extras": {"dict": {"x": "reference"}}}},
    ],
)
def test_a_wrong_document_is_damage(path, change):
    save_checkpoint(RUN, path)
    save_file(load_file(path), path, {"ckpt": json.dumps(document_of(path) | change)})
    with pytest.raises(DamageError, match="metadata is damaged"):
        open_checkpoint(path)
