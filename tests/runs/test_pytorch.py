"""Runs that PyTorch wrote, with PyTorch as the judge of what is left."""

import argparse
import collections
import json

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from ckpttool import inspect
from ckpttool.formats.pytorch import reader
from tests.helpers import tree
from tests.runs.folders import aged, cut, deleted, listed, names_in, needs_links, pruned, trainer_state


def network():
    return torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))


def trained(*steps):
    """Yield each step with the weights and AdamW's state after one more update."""
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW((model := network()).parameters())
    for step in steps:
        model(torch.randn(5, 4)).pow(3).sum().backward()
        optimizer.step()
        yield step, model.state_dict(), optimizer.state_dict()


def script_run(folder, *steps, name="epoch_{epoch}.pt", zipped=True, **extra):
    for epoch, (step, weights, slots) in enumerate(trained(*steps)):
        state = {"model": weights, "optimizer": slots, "step": step, **extra}
        torch.save(state, folder / name.format(epoch=epoch), _use_new_zipfile_serialization=zipped)
    return folder


def lightning_run(folder, epochs, best, version="", **extra):
    """Each epoch is the best until `best` is reached. The recorded paths are from another machine."""
    for step, weights, slots in trained(*range(10, 10 * epochs + 1, 10)):
        epoch, name = step // 10 - 1, lambda epoch: f"epoch={epoch}-step={10 * epoch + 10}{version}.ckpt"
        record = {"best_model_path": f"C:\\logs\\{name(min(epoch, best))}", "kth_value": torch.tensor(torch.inf)}
        state = {"epoch": epoch, "global_step": step, "state_dict": weights, "callbacks": {"ModelCheckpoint": record}}
        torch.save(state | {"optimizer_states": [slots], "lr_schedulers": [], **extra}, folder / name(epoch))
    return folder


def trainer_run(folder, *steps):
    for step, weights, slots in trained(*steps):
        (checkpoint := folder / f"checkpoint-{step}").mkdir()
        safetensors.torch.save_file(weights, checkpoint / "model.safetensors")
        others = {"optimizer.pt": slots, "rng_state.pth": {"cpu": torch.get_rng_state()}, "scheduler.pt": {"epoch": 1}}
        for name, content in others.items():
            torch.save(content, checkpoint / name)
        trainer_state(checkpoint, step)
    return folder


PARAMETERS = sum(tensor.numel() for tensor in network().state_dict().values())
SLOT_BYTES = sum(4 * (2 * weight.numel() + 1) for weight in network().parameters())


# Listing


@pytest.mark.parametrize(
    "make",
    [
        lambda run, steps: script_run(run, *steps),
        lambda run, steps: script_run(run, *steps, loop={"step": 7}),
        lambda run, steps: script_run(run, *steps, zipped=False),
        lambda run, steps: trainer_run(run, *steps),
    ],
    ids=["script", "a second step", "legacy", "Trainer"],
)
def test_each_save_shows_its_own_step(ckpt, tmp_path, make):
    steps = [7, 255, 256, 70_000, 2**31 + 5, 2**50]
    make(tmp_path, steps)
    found = [
        (each["iteration"], each["parameters"], each["optimizer_bytes"]) for each in listed(ckpt, tmp_path).values()
    ]
    assert found == [(step, PARAMETERS, SLOT_BYTES) for step in steps]


@pytest.mark.parametrize("make", [script_run, trainer_run])
def test_one_pickle_is_interpreted_for_a_whole_run(ckpt, tmp_path, monkeypatch, make):
    original, calls = reader.load_zip, []
    monkeypatch.setattr(reader, "load_zip", lambda *given: calls.append(1) or original(*given))
    (folder := tmp_path / "experiment_2026").mkdir()  # its number might be a step
    found = listed(ckpt, make(folder, 1, 2, 3, 4))
    assert (len(found), len(calls)) == (4, 1)
    assert [each["loss"] for each in found.values()] == [
        1 / step if make is trainer_run else None for step in (1, 2, 3, 4)
    ]


def test_a_save_that_differs_from_the_others_is_read_itself(ckpt, tmp_path):
    files = sorted(script_run(tmp_path, 1, 2, 3, 4, 5).iterdir())
    cut(files[1])
    files[2].write_bytes(files[2].read_bytes().replace(b"optimizer", b"optimiser"))
    state = torch.load(files[3])
    torch.save(
        state | {"model": {key: value.half() for key, value in state["model"].items()}, "optimizer": {}}, files[3]
    )
    found = list(listed(ckpt, tmp_path).values())
    assert [each["ok"] for each in found] == [None, False, False, None, None]
    assert [each["optimizer_bytes"] for each in found] == [SLOT_BYTES, None, None, 0, SLOT_BYTES]


def test_a_damaged_optimizer_shows_in_its_folder(ckpt, tmp_path):
    cut(trainer_run(tmp_path, 1, 2) / "checkpoint-2/optimizer.pt")
    assert [each["error"] for each in listed(ckpt, tmp_path).values()] == [None, "optimizer.pt: the file is cut short"]
    assert not deleted(pruned(ckpt, tmp_path))


# Pruning


@needs_links
def test_lightning_keeps_its_best_and_what_last_leads_to(ckpt, tmp_path):
    lightning_run(tmp_path, 6, best=1)
    (tmp_path / "last.ckpt").symlink_to("epoch=3-step=40.ckpt")
    assert {name: rules for name, rules in pruned(ckpt, tmp_path).items() if rules} == {
        "epoch=5-step=60.ckpt": ["newest healthy", "last"],
        "epoch=3-step=40.ckpt": ["linked"],
        "epoch=1-step=20.ckpt": ["best"],
    }
    assert len(names_in(tmp_path)) == 4


def test_a_second_training_in_the_folder_keeps_its_own_newest_and_best(ckpt, tmp_path):
    lightning_run(lightning_run(tmp_path, 5, best=3), 3, best=0, version="-v1")
    pruned(ckpt, tmp_path)
    kept = ("4-step=50", "3-step=40", "2-step=30-v1", "0-step=10-v1")
    assert names_in(tmp_path) == {f"epoch={name}.ckpt" for name in kept}


def test_a_step_that_starts_again_does_not_lose_the_last_epoch(ckpt, tmp_path):
    assert pruned(ckpt, script_run(tmp_path, 5, 90, 7, 3))["epoch_3.pt"] == ["highest number"]
    assert names_in(tmp_path) == {"epoch_1.pt", "epoch_3.pt"}


def test_the_members_of_an_ensemble_are_no_run(ckpt, tmp_path):
    before = tree(script_run(tmp_path, 9, 9, 9, name="model_{epoch}.pt"))
    assert "of the same step" in ckpt("prune", tmp_path, "--run", "--keep-last", 1, "--apply", code=2).err
    assert tree(tmp_path) == before


def test_the_best_is_found_in_a_checkpoint_that_is_a_folder(ckpt, tmp_path):
    for path in list(lightning_run(tmp_path, 3, best=0).iterdir()):  # as Lightning saves with FSDP
        moved = path.rename(tmp_path / "meta.pt")
        path.mkdir()
        moved.rename(path / moved.name)
    assert deleted(pruned(ckpt, tmp_path)) == {"epoch=1-step=20.ckpt"}


def test_the_newest_that_can_resume_stays(ckpt, tmp_path):
    state = torch.load(script_run(tmp_path, 1, 2, 3) / "epoch_2.pt")
    torch.save({"model": state["model"], "step": 3}, tmp_path / "epoch_2.pt")
    assert pruned(ckpt, tmp_path)["epoch_1.pt"] == ["newest with an optimizer"]
    assert names_in(tmp_path) == {"epoch_1.pt", "epoch_2.pt"}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoints_are_whole_folders(ckpt, tmp_path):
    for step, weights, _ in trained(10, 20, 30, 40):
        dcp.save({"model": weights}, checkpoint_id=tmp_path / str(step))
    (tmp_path / "40/.metadata").unlink()
    assert [(each["iteration"], each["parameters"]) for each in listed(ckpt, tmp_path).values()] == [
        *((10, PARAMETERS), (20, PARAMETERS), (30, PARAMETERS), (40, None))
    ]
    assert deleted(pruned(ckpt, tmp_path)) == {"10", "20"}
    dcp.load({"model": network().state_dict()}, checkpoint_id=tmp_path / "30")


# Stripping


def test_a_trainers_folder_loses_only_its_optimizer(ckpt, tmp_path):
    aged(trainer_run(tmp_path, 1, 2))
    before, time = tree(tmp_path), (tmp_path / "checkpoint-1").stat().st_mtime_ns
    pruned(ckpt, tmp_path, "--strip-optimizers")
    assert tree(tmp_path) == {
        path: data for path, data in before.items() if path.parts != ("checkpoint-1", "optimizer.pt")
    }
    assert (tmp_path / "checkpoint-1").stat().st_mtime_ns == time


def test_a_stripped_file_loads_with_all_but_its_optimizer(ckpt, tmp_path):
    path = lightning_run(tmp_path, 3, best=1, hyper_parameters={"widths": (4, 3)}) / "epoch=0-step=10.ckpt"
    expected, before = torch.load(path), tree(tmp_path)
    pruned(ckpt, tmp_path, "--strip-optimizers")
    stripped = torch.load(path, weights_only=True)
    network().load_state_dict(stripped["state_dict"], strict=True)
    torch.testing.assert_close(stripped.pop("state_dict"), expected.pop("state_dict"), rtol=0, atol=0)
    del expected["optimizer_states"]
    assert repr(stripped) == repr(expected)
    assert [name.name for name, data in tree(tmp_path).items() if data != before[name]] == [path.name]
    assert inspect(path).history == []


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        ({"args": argparse.Namespace(width=3)}, "argparse.Namespace"),
        ({"recent": collections.deque([1], 5)}, "deque"),
        ({"mask": torch.eye(2).to_sparse()}, "mask"),
        ({"zipped": False}, "before PyTorch 1.6"),
        ({"optim_params": {"pose": torch.ones(3)}}, "optim_params is not laid out like"),
        ({"optimizer": {"state": {0: {"ax": torch.ones(3)}}, "param_groups": [{"lambd": 0, "t0": 0}]}}, "state.0.ax"),
        ({"optimizer": {"state": {0: {"ema": torch.ones(3)}}, "param_groups": [{"lr": 1}]}}, "state.0.ema"),
        ({"optimizer": {"state": {0: {"m": torch.ones(3)}}, "param_groups": [], "fp32": [torch.ones(3)]}}, "fp32.0"),
    ],
)
def test_a_file_that_would_lose_more_is_left(ckpt, tmp_path, extra, reason):
    script_run(tmp_path, 1, 2)
    before = tree(script_run(tmp_path, 1, **extra))
    shown = ckpt("prune", tmp_path, "--run", "--keep-last", 1, "--strip-optimizers", "--apply", "--json").out
    _newest, entry = json.loads(shown)["entries"]
    assert tree(tmp_path) == before
    assert entry["action"] == "keep"
    assert reason in entry["note"]


def test_a_file_with_damaged_weights_is_not_rewritten(ckpt, tmp_path):
    path = script_run(tmp_path, 1, 2) / "epoch_0.pt"
    weight = torch.load(path)["model"]["0.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, weight[::-1]))
    before = tree(tmp_path)
    assert pruned(ckpt, tmp_path, "--strip-optimizers")[path.name] == ["cannot be stripped"]
    assert tree(tmp_path) == before
