"""What the commands make of the object in a PyTorch file."""

import argparse
import collections
import json
import pickle
import shutil
from pathlib import PurePosixPath, PureWindowsPath

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import ckpttool
from ckpttool import open_checkpoint
from ckpttool.nesting import plain
from tests.pytorch.files import assert_same, saved, trained, training_state


class Stopper:
    def __init__(self):
        self.patience, self.best, self.owner = 3, torch.tensor(0.5), self


def lightning():
    state = training_state()
    return {
        "epoch": 2,
        "global_step": 3,
        "state_dict": state["model"],
        "optimizer_states": [state["optimizer"]],
        "callbacks": {Stopper: Stopper(), "saver": {"folder": PurePosixPath("/runs/a"), "top": torch.ones(2)}},
        "hyper_parameters": argparse.Namespace(lr=0.1, data=PureWindowsPath("C:/data")),
    }


def inspected(ckpt, path):
    return json.loads(ckpt("inspect", path, "--json").out)


def roles(path):
    return {name: part.role for name, part in open_checkpoint(path).parts.items()}


def test_a_training_checkpoint(ckpt, tmp_path):
    path = saved(tmp_path, state := training_state(), "m.tar")
    found = inspected(ckpt, path)
    assert (found["format"], found["iteration"], found["epoch"], found["globals"]) == ("pytorch", 3, 2, [])
    model, optimizer = found["parts"]
    assert (model["name"], model["role"], optimizer["name"]) == ("model", "weights", "optimizer")
    assert (optimizer["optimizer"], optimizer["step"], optimizer["settings"][0]["lr"]) == ("adamw", 3, 0.001)
    slots = state["optimizer"]["state"]
    expected = {f"state.{index}.{name}": slot for index in slots for name, slot in slots[index].items()}
    assert_same(open_checkpoint(path).parts["optimizer"].tensors, expected)
    screen = " ".join(ckpt("inspect", path, "--tensors").out.split())
    for words in ("iteration 3, epoch 2, 52 parameters", "adamw, step 3", "weight_decay 0.01", "slot of embed.weight"):
        assert words in screen
    assert "Tied model/embed.weight = model/head.weight" in screen
    weights, stripped = 4 * 51 + 8, 4 * (2 * 43 + 4)
    assert f"Could be stripped {stripped} bytes, or {stripped / (weights + stripped):.0%}" in screen


def test_foreign_classes_are_inert_data(ckpt, tmp_path):
    path = saved(tmp_path, state := lightning(), "m.ckpt")
    assert roles(path) == {"state_dict": "weights", "optimizer_states.0": "optimizer", "other": "other"}
    found = inspected(ckpt, path)
    assert found["globals"] == sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    assert found["parameters"] == 52
    assert found["values"] == {
        "epoch": 2,
        "global_step": 3,
        f"callbacks.{__name__}.Stopper.patience": 3,
        f"callbacks.{__name__}.Stopper.owner": None,
        "callbacks.saver.folder": "/runs/a",
        "hyper_parameters.lr": 0.1,
        "hyper_parameters.data": "C:\\data",
    }
    assert "Would import  argparse.Namespace" in ckpt("inspect", path).out
    [finding] = ckpttool.verify(path).findings
    assert (finding.severity, finding.code, "Stopper" in finding.damage.cause) == ("warning", "foreign-class", True)
    assert "Stopper" in ckpt("convert", path, tmp_path / "m.safetensors", "--no-optimizer").err
    assert_same({key: load_file(tmp_path / "m.safetensors")[key] for key in state["state_dict"]}, state["state_dict"])


def test_plain_values_keep_their_types(tmp_path):
    values = {1: (2.5, None), "1": {b"\xff"}, (1, 2): 3j, "big": 2**80, "counts": collections.Counter("aab")}
    typed = {"size": torch.Size([2]), "device": torch.device("cuda:1"), "dtype": torch.half, "raw": bytearray(b"\xfe")}
    checkpoint = open_checkpoint(saved(tmp_path, values | typed))
    assert plain(checkpoint.nested()) == values | {"size": (2,), "device": "cuda:1", "dtype": "float16", "raw": b"\xfe"}
    assert (checkpoint.parts, checkpoint.globals) == ({}, ())


W = torch.ones(2)


@pytest.mark.parametrize(
    ("value", "keys"),
    [
        (W, {"m": ["tensor"]}),
        ([W, W + 1], {"m": ["0", "1"]}),
        ({1: W, "1": W, "step": 3}, {"m": ["1", "1_"]}),
        ({"a.weight": W, "a._extra_state": {"scale": W}}, {"m": ["a.weight", "a._extra_state.scale"]}),
        ({"nets": {"g": {"w": W}, "d": {"w": W}}, "loss": W}, {"nets.g": ["w"], "nets.d": ["w"], "other": ["loss"]}),
        (
            {"ema": {"decay": 0.9, "shadow_params": [W]}, "other": {"w": W}},
            {"ema.shadow_params": ["0"], "other_": ["w"]},
        ),
        ({"model": nn.Linear(1, 1), "rng_states": [W]}, {"model": ["weight", "bias"], "other": ["rng_states.0"]}),
    ],
)
def test_parts_and_keys(tmp_path, value, keys):
    checkpoint = open_checkpoint(saved(tmp_path, value))
    assert {name: list(part.tensors) for name, part in checkpoint.parts.items()} == keys


def test_a_tensor_gives_the_iteration_unless_it_is_a_networks_buffer(tmp_path):
    assert open_checkpoint(saved(tmp_path, {"model": {"w": W}, "step": torch.tensor(7)})).iteration == 7
    assert open_checkpoint(saved(tmp_path, {"w": W, "step": torch.tensor(7)})).iteration is None


@pytest.mark.parametrize(
    "rule",
    [
        "Adam",
        "AdamW",
        "NAdam",
        "RAdam",
        "Adamax",
        "SGD",
        "RMSprop",
        "Adagrad",
        "Adadelta",
        "Adafactor",
        "ASGD",
        "Rprop",
    ],
)
def test_the_rule_is_told_from_the_settings(ckpt, tmp_path, rule):
    _, optimizer = trained(getattr(torch.optim, rule), steps=1)
    [part] = inspected(ckpt, saved(tmp_path, optimizer.state_dict()))["parts"]
    assert (part["role"], part["optimizer"]) == ("optimizer", rule.lower())


def test_the_settings_of_several_groups(ckpt, tmp_path):
    first, second = nn.Linear(1, 1).parameters()
    optimizer = torch.optim.Adam([{"params": first}, {"params": second, "eps": 0.5}], lr=torch.tensor(0.25))
    screen = ckpt("inspect", saved(tmp_path, optimizer.state_dict())).out
    assert ("lr 0.25" in screen, "group 1: eps 0.5" in screen, "group 1: lr" in screen) == (True, True, False)


def owners(folder, net, weights, **more):
    optimizer = torch.optim.Adam(weights)
    for weight in net.parameters():
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    checkpoint = open_checkpoint(
        saved(folder, {"model": net.state_dict(), "optimizer": optimizer.state_dict(), **more})
    )
    return [role.owner for role in checkpoint.parts["optimizer"].roles.values() if role.slot == "exp_avg"]


def test_a_slots_weight_is_named_only_where_the_file_proves_it(tmp_path):
    net = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False), nn.Linear(2, 3))
    assert owners(tmp_path, net, [*net.parameters()][::-1]) == ["2.bias", "2.weight", None, None]
    assert owners(tmp_path, net, net.parameters(), ema=net.state_dict()) == [None, None, "2.weight", "2.bias"]
    assert owners(tmp_path, net, [*net.named_parameters()][::-1]) == ["2.bias", "2.weight", "1.weight", "0.weight"]
    # These slots are of a network that the file lacks, though one shape happens to fit.
    other = nn.Linear(9, 3)
    assert owners(tmp_path, other, other.parameters(), model=net.state_dict()) == [None, None]


def test_diff_shows_tensors_values_and_settings(ckpt, tmp_path):
    a, state = saved(tmp_path, training_state(), "a.pt"), training_state()
    ckpt("convert", a, tmp_path / "a.safetensors")
    ckpt("diff", a, tmp_path / "a.safetensors")
    state["epoch"], state["optimizer"]["param_groups"][0]["lr"] = 5, 0.5
    screen = ckpt("diff", a, saved(tmp_path, state, "b.pt"), code=1).out
    assert "epoch: 2 -> 5" in screen
    assert "optimizer.param_groups.0.lr: 0.001 -> 0.5" in screen
    state["model"]["head.bias"] += 1
    assert [each.name for each in ckpttool.diff(a, saved(tmp_path, state, "b.pt")).differing] == ["model/head.bias"]


def test_average_keeps_the_ties(tmp_path):
    a, b = (trained(steps=steps)[0].state_dict() for steps in (1, 3))
    ckpttool.average([saved(tmp_path, a, "a.pt"), saved(tmp_path, b, "b.pt")], output := tmp_path / "m.safetensors")
    assert torch.equal(load_file(output)["head.weight"], (a["head.weight"] + b["head.weight"]) / 2)
    assert open_checkpoint(output).parameters == 52


def test_report(ckpt, tmp_path):
    ckpt("report", saved(tmp_path, lightning() | {"<b>": "<i>"}), "--output", tmp_path / "m.html")
    page = (tmp_path / "m.html").read_text("utf-8")
    for words in ("foreign-class", "adamw", "weight_decay", "hyper_parameters.lr", "&lt;b&gt;", "&lt;i&gt;"):
        assert words in page


@pytest.fixture
def port(model):
    for path in model.glob("*.npy"):
        weights = {
            key.replace("/", ".").removesuffix(":0"): value for key, value in pickle.loads(path.read_bytes()).items()
        }
        torch.save({key: torch.tensor(value) for key, value in weights.items()}, path.with_suffix(".pth"))
        path.unlink()
    return model


def test_a_ports_folder_is_one_model(ckpt, port, tmp_path):
    found = inspected(ckpt, port)
    assert (found["format"], found["name"], found["family"]) == ("pytorch", "tiny", "SAEHD")
    assert found["iteration"] == pickle.loads((port / "tiny_SAEHD_data.dat").read_bytes())["iter"]
    assert [part["name"] for part in found["parts"] if part["role"] == "optimizer"] == ["src_dst_opt"]
    ckpt("convert", port / "tiny_SAEHD_data.dat", tmp_path / "m.safetensors")
    for path in (port, tmp_path / "m.safetensors"):
        assert [each.code for each in ckpttool.verify(path).findings] == ["untrainable"]
        parts = open_checkpoint(path).parts
        assert len(parts) == len(list(port.glob("*.pth")))
        for name, part in parts.items():
            assert_same(part.tensors, torch.load(port / f"tiny_SAEHD_{name}.pth"))
    assert "never changes one" in ckpt("edit", port, "--set", "batch_size=2", code=2).err
    assert len(json.loads(ckpt("ls", port, "--json").out)["checkpoints"]) == 1


def test_a_damaged_port(port):
    (port / "tiny_SAEHD_inter_B.pth").unlink()
    (path := port / "tiny_SAEHD_encoder.pth").write_bytes(path.read_bytes()[:999])
    found = {(each.code, each.file) for each in ckpttool.verify(port).findings}
    assert found >= {("truncated", "tiny_SAEHD_encoder.pth"), ("missing-part", "tiny_SAEHD_inter_B.pth")}


def test_a_pth_file_beside_a_models_own_files_is_not_a_port(model, tmp_path):
    shutil.copy(saved(tmp_path, {"w": W}), model / "tiny_SAEHD_encoder.pth")
    shutil.copy(tmp_path / "m.pt", model / "vae_encoder.pth")
    shutil.copy(tmp_path / "m.pt", model / "old_SAEHD_encoder.pth")
    assert ckpttool.inspect(model).format == "leras"
    assert list(ckpttool.inspect(model, model="old").checkpoint.parts) == ["encoder"]
