import json
import shutil

import numpy as np

from ckpttool import convert, list_checkpoints, save_checkpoint, snapshot
from tests.history.models import version
from tests.runs.folders import cut, listed, needs_links, numbered, tensorflow_run, trainer_run, weights


def test_checkpoints_are_grouped_by_run_and_ordered_by_step(ckpt, tmp_path):
    trainer_run(tmp_path / "a", 1000, 20, 300)
    numbered(tmp_path / "b", 10, 9)
    weights(tmp_path / "b/last.safetensors")
    found = listed(ckpt, tmp_path)
    assert [(path, each["iteration"]) for path, each in found.items()] == [
        *((f"a/checkpoint-{step}", step) for step in (20, 300, 1000)),
        *(("b/step_9.safetensors", 9), ("b/step_10.safetensors", 10), ("b/last.safetensors", None)),
    ]
    first = found["a/checkpoint-20"]
    size = sum(path.stat().st_size for path in (tmp_path / "a/checkpoint-20").iterdir())
    assert [first[key] for key in ("format", "parameters", "bytes", "optimizer_bytes", "ok")] == [
        *("safetensors", 6, size, 0, None)
    ]
    runs = [(run.folder.name, run.name) for run in list_checkpoints(tmp_path).runs]
    assert runs == [("a", "checkpoint-*"), ("b", "step_*.safetensors")]
    assert "In all: 6 checkpoints" in ckpt("ls", tmp_path).out


def test_a_stored_step_counts_for_more_than_a_name(ckpt, tmp_path):
    for slot, iteration in enumerate((400, 200, 300)):
        save_checkpoint(version(iteration), tmp_path / f"ckpt_{slot}.safetensors")
    assert [each["iteration"] for each in listed(ckpt, tmp_path).values()] == [200, 300, 400]


def test_the_files_of_one_checkpoint_count_once(ckpt, tmp_path, model):
    tensorflow_run(tmp_path / "tf", "model.ckpt-5")
    convert(model, tmp_path / "shards/m.safetensors", max_shard_size=500_000)
    found = listed(ckpt, tmp_path)
    assert list(found) == ["model", "shards/m.safetensors.index.json", "tf/model.ckpt-5"]
    assert found["shards/m.safetensors.index.json"]["parameters"] == found["model"]["parameters"]
    assert found["tf/model.ckpt-5"]["bytes"] == sum(path.stat().st_size for path in tmp_path.glob("tf/model*"))


def test_damage_hides_no_other_checkpoint(ckpt, tmp_path):
    files = numbered(tmp_path, 1, 2, 3, 4)
    cut(files[0])
    files[1].write_text("version https://git-lfs.github.com/spec/v1")
    weights(files[2], np.nan)
    assert [each["ok"] for each in listed(ckpt, tmp_path).values()] == [False, False, None, None]
    found = list(listed(ckpt, tmp_path, "--verify", code=1).values())
    assert [each["ok"] for each in found] == [False, False, False, True]
    for each, word in zip(found, ("cut short", "Git LFS", "NaN"), strict=False):
        assert word in each["error"]
    assert "3 with an error" in ckpt("ls", tmp_path, "--verify", code=1).out


def test_a_damaged_record_of_a_save_hides_no_other_checkpoint(ckpt, model):
    numbered(model, 1, 2)
    (model / "tiny_SAEHD_ckpt").mkdir()
    (model / "tiny_SAEHD_ckpt/commit.json").write_text("{")
    found = listed(ckpt, model)
    assert {path: each["ok"] for path, each in found.items()} == {
        ".": False,
        "step_1.safetensors": None,
        "step_2.safetensors": None,
    }


def test_content_decides_what_is_a_checkpoint(ckpt, tmp_path):
    numbered(tmp_path, 1, 2, name="model.save-{}")
    (tmp_path / "train.bin").write_bytes(b"token" * 100)
    (tmp_path / "data_1.pkl").write_bytes(b"\x80\x04}\x94.")
    (tmp_path / "notes.txt").write_text("notes")
    for hidden in (".git", "tmp-checkpoint-3", "model.ckpt-3_temp"):
        weights(tmp_path / hidden / "model.safetensors")
    assert list(listed(ckpt, tmp_path)) == ["model.save-1", "model.save-2"]


def test_autobackups_are_listed_and_the_history_is_summed(ckpt, model):
    backup = shutil.copytree(model, model.parent / "01")
    (model / "tiny_SAEHD_autobackups").mkdir()
    shutil.move(backup, model / "tiny_SAEHD_autobackups")
    entry = snapshot(model)
    found = listed(ckpt, model)
    assert list(found) == ["tiny_SAEHD_autobackups/01", "."]
    assert [each["history_bytes"] for each in found.values()] == [0, entry.nbytes]
    assert {each["run"]["name"] for each in found.values()} == {"tiny_SAEHD"}


@needs_links
def test_a_link_is_listed_only_if_its_file_lies_elsewhere(ckpt, tmp_path):
    run, outside = tmp_path / "run", weights(tmp_path / "blobs/0a1b")
    numbered(run, 1)
    for name, target in {
        "last.ckpt": "step_1.safetensors",
        "base.safetensors": outside,
        "up": "..",
        "x.pt": "x.pt",
    }.items():
        (run / name).symlink_to(target)
    assert [(path, each["parameters"]) for path, each in listed(ckpt, run).items()] == [
        *(("step_1.safetensors", 6), ("base.safetensors", 6))
    ]


def test_the_folder_is_the_current_one_and_may_be_empty(ckpt, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "no checkpoint" in ckpt("ls").out
    assert json.loads(ckpt("ls", "--verify", "--json").out)["checkpoints"] == []
    assert "no such file" in ckpt("ls", "absent", code=2).err
    assert "Give the folder" in ckpt("ls", weights(tmp_path / "m.safetensors"), code=2).err


@needs_links
def test_a_name_stays_text(ckpt, tmp_path):
    numbered(tmp_path / "\x1b[2J", 1, 2, name="\x1b[31m_{}.safetensors")
    assert "\x1b" not in ckpt("ls", tmp_path).out + ckpt("prune", tmp_path, "--run", "--keep-last", 1).out
