import errno
import json
import shutil

import numpy as np
import pytest

from ckpttool import convert, edit, open_checkpoint, save_checkpoint, snapshot, verify
from ckpttool.jobs import prune_run as job
from ckpttool.store import find_checkpoint, write_lock
from ckpttool.store.transaction import disk
from tests.crashes.deleted import prove_deletion
from tests.helpers import tree
from tests.history.models import version
from tests.runs.folders import (
    aged,
    cut,
    deleted,
    listed,
    names_in,
    needs_links,
    numbered,
    pruned,
    tensorflow_run,
    trainer_run,
    trainer_state,
    weights,
)


def refusal(ckpt, folder, *flags):
    before = tree(folder)
    message = ckpt("prune", folder, "--run", "--apply", *flags, code=2).err
    assert tree(folder) == before
    return message


# The rules


def test_it_deletes_exactly_what_the_plan_lists(ckpt, tmp_path):
    trainer_run(tmp_path, *range(100, 1100, 100))
    others = [weights(tmp_path / "model.safetensors"), weights(tmp_path / "final/model.safetensors")]
    (tmp_path / "checkpoint-50").mkdir()
    (tmp_path / "checkpoint-50/sample.png").write_bytes(b"picture")
    before, flags = tree(tmp_path), ("--keep-last", 2, "--keep-every", 500)
    assert "would delete 6 checkpoints" in ckpt("prune", tmp_path, "--run", *flags).out
    plan = json.loads(ckpt("prune", tmp_path, "--run", "--json", *flags).out)
    assert (tree(tmp_path), plan["applied"]) == (before, False)
    gone = {f"checkpoint-{step}" for step in (200, 300, 400, 600, 700, 800)}
    assert {each["path"] for each in plan["entries"] if not each["rules"]} == {str(tmp_path / name) for name in gone}
    assert deleted(pruned(ckpt, tmp_path, *flags)) == gone
    assert tree(tmp_path) == {path: data for path, data in before.items() if path.parts[0] not in gone}
    assert all(path.exists() for path in others)
    assert not deleted(pruned(ckpt, tmp_path, *flags))


@pytest.mark.parametrize("flags", [(), ("--strip-optimizers",), ("--keep-last", 0)])
def test_it_needs_a_rule(ckpt, tmp_path, flags):
    assert "needs a rule" in refusal(ckpt, trainer_run(tmp_path, 1, 2), *flags)


def test_flags_of_the_other_kind_of_pruning_are_refused(ckpt, model):
    assert "--keep-best" in refusal(ckpt, model, "--keep-best", 1)
    assert "only used with --run" in ckpt("prune", model, "--strip-optimizers", code=2).err


def test_every_counts_epochs_where_no_step_is_known(ckpt, tmp_path):
    numbered(tmp_path, *range(1, 13), name="epoch_{}.safetensors")
    pruned(ckpt, tmp_path, "--keep-every", 5)
    assert names_in(tmp_path) == {f"epoch_{epoch}.safetensors" for epoch in (1, 5, 10, 12)}


def test_the_newest_healthy_one_is_found_by_reading_it(ckpt, tmp_path):
    files = numbered(tmp_path, 1, 2, 3, 4)
    weights(files[2], np.nan)
    cut(files[3])
    aged(tmp_path)
    rules = pruned(ckpt, tmp_path)
    assert rules["step_2.safetensors"] == ["newest healthy"]
    assert names_in(tmp_path) == {file.name for file in files[1:]}


def test_all_stay_if_none_is_healthy(ckpt, tmp_path):
    files = [weights(file, np.inf) for file in numbered(tmp_path, 1, 2, 3)]
    assert "No checkpoint of this run is healthy" in ckpt("prune", tmp_path, "--run", "--keep-last", 1, "--apply").out
    assert all(file.exists() for file in files)


def test_the_best_is_that_of_the_latest_readable_record(ckpt, tmp_path):
    trainer_run(tmp_path, 10, 20, 30, 40, 50, best=20)
    (tmp_path / "checkpoint-50/trainer_state.json").write_text("{")
    assert pruned(ckpt, tmp_path)["checkpoint-20"] == ["best"]
    assert names_in(tmp_path) >= {"checkpoint-20", "checkpoint-50"}
    assert not names_in(tmp_path) & {"checkpoint-10", "checkpoint-30"}


def test_the_record_of_a_finished_run_counts_too(ckpt, tmp_path):
    trainer_state(trainer_run(tmp_path, 1, 2, 3), 3, best="/elsewhere/checkpoint-1/")
    assert deleted(pruned(ckpt, tmp_path)) == {"checkpoint-2"}


def test_one_that_is_named_best_stays(ckpt, tmp_path):
    numbered(tmp_path, 1, 2, name="epoch_{}.safetensors")
    weights(tmp_path / "best_acc_epoch_1.safetensors")
    assert deleted(pruned(ckpt, tmp_path)) == {"epoch_1.safetensors"}


def test_the_last_save_of_another_model_stays(ckpt, tmp_path):
    for step, size in enumerate((3, 3, 5, 5)):
        weights(tmp_path / f"model_{step}.safetensors", size=size)
    assert deleted(pruned(ckpt, tmp_path)) == {"model_0.safetensors", "model_2.safetensors"}


def test_an_old_one_goes_if_it_is_cut_but_not_if_it_is_unknown(ckpt, tmp_path):
    files = numbered(tmp_path, 1, 2, 3)
    cut(files[0])
    files[1].write_bytes(b"GGUF" * 100)
    aged(tmp_path)
    assert pruned(ckpt, tmp_path)["step_2.safetensors"] == ["unreadable"]
    assert names_in(tmp_path) == {file.name for file in files[1:]}


def sharded(run, *steps):
    for step in steps:
        save_checkpoint(version(step), source := run.with_name(f"{step}.safetensors"))
        convert(source, run / f"m-{step}.safetensors", max_shard_size=12)
    return run


def test_shards_go_together(ckpt, tmp_path):
    sharded(tmp_path / "run", 1, 10, 100)
    kept = {name for name in names_in(tmp_path / "run") if name.startswith("m-100")}
    assert len(deleted(pruned(ckpt, tmp_path / "run"))) == 2
    assert names_in(tmp_path / "run") == kept
    assert verify(tmp_path / "run").ok


# Several runs


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a/step_1", "a/step_2", "b/step_3"], "several runs"),
        (["G_1", "G_2", "D_1", "D_2"], "several runs"),
        (["epoch1_fold1", "epoch2_fold2"], "several runs"),
        (["alpha=0.5-step=1", "alpha=0.7-step=1", "alpha=0.7-step=2"], "several runs"),
        (["epoch10/step_1", "epoch10/step_2", "epoch20/step_1", "epoch20/step_2"], "several runs"),
        (["checkpoint-1/model", "checkpoint-1/checkpoint-5/model", "checkpoint-2/model"], "several runs"),
        (["1/model", "2/model"], "no series"),
        (["bert-1/model", "bert-2/model"], "no series"),
        (["model_seed_1", "model_seed_2"], "no series"),
    ],
)
def test_what_may_be_several_runs_is_refused(ckpt, tmp_path, names, message):
    for name in names:
        weights(tmp_path / f"{name}.safetensors")
    assert message in refusal(ckpt, tmp_path, "--keep-last", 1)


def test_model_picks_one_of_several_runs(ckpt, tmp_path):
    for name in "GD":
        numbered(tmp_path, 1, 2, name=f"{name}_{{}}.safetensors")
    assert '"D_*.safetensors", "G_*.safetensors"' in refusal(ckpt, tmp_path, "--keep-last", 1, "--model", "E")
    pruned(ckpt, tmp_path, "--model", "G_*.safetensors")
    assert names_in(tmp_path) == {f"{name}.safetensors" for name in ("D_1", "D_2", "G_2")}


def test_a_folder_with_a_bare_number_is_a_step_if_it_stores_that_step(ckpt, tmp_path):
    for step in (5, 10):
        save_checkpoint(version(step), tmp_path / f"copy-{step}")
    assert deleted(pruned(ckpt, tmp_path)) == {"copy-5"}


# Beside a trainer


def test_a_checkpoint_that_is_being_written_is_neither_deleted_nor_relied_on(ckpt, tmp_path):
    trainer_run(tmp_path, 1, 2, 3, 4, 5, 6)
    (tmp_path / "checkpoint-6/optimizer.pt.tmp").touch()
    cut(tmp_path / "checkpoint-1/model.safetensors")
    for step in (2, 5):
        (tmp_path / f"checkpoint-{step}/trainer_state.json").unlink()
    rules = pruned(ckpt, tmp_path)
    assert {name for name in rules if "being written" in rules[name]} == {f"checkpoint-{step}" for step in (1, 2, 5, 6)}
    assert (rules["checkpoint-4"], deleted(rules)) == (["newest healthy"], {"checkpoint-3"})


def test_one_that_ckpt_is_writing_stays(ckpt, tmp_path):
    first, _ = numbered(tmp_path, 1, 2)
    with write_lock(find_checkpoint(first)):
        assert pruned(ckpt, tmp_path)[first.name] == ["being written"]


def test_the_lock_of_a_killed_command_protects_only_once(ckpt, tmp_path):
    first, last = numbered(tmp_path, 1, 2)
    weights(tmp_path / f"{first.name}_ckpt/staging/{first.name}")
    (tmp_path / f"{first.name}_ckpt/lock").touch()
    assert pruned(ckpt, tmp_path)[first.name] == ["being written"]
    pruned(ckpt, tmp_path)
    assert names_in(tmp_path) == {last.name}


@pytest.fixture
def while_verifying(monkeypatch):
    def arrange(change):
        original = job.check_checkpoint
        monkeypatch.setattr(job, "check_checkpoint", lambda location: (original(location), change())[0])

    return arrange


def test_one_that_changes_after_it_was_listed_stays(ckpt, tmp_path, while_verifying):
    trainer_run(tmp_path, 1, 2, 3)
    while_verifying(lambda: (tmp_path / "checkpoint-1/results.txt").write_text("new"))
    assert pruned(ckpt, tmp_path)["checkpoint-1"] == ["being written"]
    assert names_in(tmp_path) == {"checkpoint-1", "checkpoint-3"}


def test_nothing_goes_if_the_verified_one_has_gone(ckpt, tmp_path, while_verifying):
    first, newest = numbered(tmp_path, 1, 2)
    while_verifying(newest.unlink)
    assert "Nothing was deleted" in ckpt("prune", tmp_path, "--run", "--keep-last", 1, "--apply", code=2).err
    assert first.exists()


# Links


@needs_links
def test_what_a_link_leads_to_stays(ckpt, tmp_path):
    run = trainer_run(tmp_path / "run", *range(1, 7))
    (run / "last").symlink_to("checkpoint-1")
    (tmp_path / "best.safetensors").symlink_to(run / "checkpoint-2/model.safetensors")
    (run / "checkpoint-3/latest").symlink_to("../../far")
    (run / "checkpoint-6/through").symlink_to("../checkpoint-3/latest")
    (run / "loop").symlink_to("loop")
    assert deleted(pruned(ckpt, run)) == {"checkpoint-4", "checkpoint-5"}


@needs_links
def test_no_link_is_followed(ckpt, tmp_path):
    outside, run = trainer_run(tmp_path / "outside", 1, 9), trainer_run(tmp_path / "run", 2, 3, 4)
    before = tree(outside)
    for step in (1, 9):
        (run / f"checkpoint-{step}").symlink_to(outside / f"checkpoint-{step}")
    (run / "checkpoint-2/data").symlink_to(outside)
    (run / "checkpoint-3/model.safetensors").unlink()
    (run / "checkpoint-3/model.safetensors").symlink_to(outside / "checkpoint-1/model.safetensors")
    (run / ".ckpt-deleting").symlink_to(outside)
    pruned(ckpt, run)
    assert (names_in(run), tree(outside)) == ({"checkpoint-1", "checkpoint-4", "checkpoint-9"}, before)


def test_a_junction_is_not_entered(ckpt, tmp_path, monkeypatch):
    trainer_run(tmp_path, 1, 2, 3)
    monkeypatch.setattr(disk, "is_link", lambda path: path.name == "checkpoint-1")
    assert list(pruned(ckpt, tmp_path)) == ["checkpoint-3", "checkpoint-2"]
    assert names_in(tmp_path) == {"checkpoint-1", "checkpoint-3"}


# TensorFlow


def test_tensorflow_goes_on_with_a_pruned_run(ckpt, tmp_path):
    import tensorflow as tf

    state = tf.train.Checkpoint(weight=tf.Variable([1.0, 2.0]), global_step=tf.Variable(0, dtype=tf.int64))
    manager = tf.train.CheckpointManager(state, tmp_path, max_to_keep=None)
    for step in (1, 10, 11, 100):
        state.global_step.assign(5 * step)
        manager.save(step)
    assert [each["iteration"] for each in listed(ckpt, tmp_path).values()] == [5, 50, 55, 500]
    before = tf.train.get_checkpoint_state(tmp_path)
    assert deleted(pruned(ckpt, tmp_path, "--keep-every", 10)) == {"ckpt-11"}
    after = tf.train.get_checkpoint_state(tmp_path)
    for key in ("all_model_checkpoint_paths", "all_model_checkpoint_timestamps"):
        assert list(getattr(after, key)) == [getattr(before, key)[number] for number in (0, 1, 3)]
    assert after.last_preserved_timestamp == before.last_preserved_timestamp
    for prefix in tf.train.CheckpointManager(state, tmp_path, max_to_keep=None).checkpoints:
        state.restore(prefix).assert_consumed()
    assert not list(tmp_path.glob("ckpt-11.*"))


def test_the_prefix_that_tensorflow_would_resume_from_stays(ckpt, tmp_path):
    tensorflow_run(tmp_path, "m-1", "m-3", "m-2")
    assert pruned(ckpt, tmp_path)["m-2"] == ["named as latest"]
    assert not list(tmp_path.glob("m-1*"))
    assert "m-1" not in (tmp_path / "checkpoint").read_text()


def test_a_full_disk_can_be_pruned(ckpt, tmp_path, monkeypatch):
    tensorflow_run(tmp_path, "m-1", "m-2")
    create = disk.create

    def create_if_there_is_room(path):
        if list(tmp_path.glob("m-1*")):
            raise OSError(errno.ENOSPC, "No space left on device")
        return create(path)

    monkeypatch.setattr(disk, "create", create_if_there_is_room)
    assert deleted(pruned(ckpt, tmp_path)) == {"m-1"}
    assert "m-1" not in (tmp_path / "checkpoint").read_text()


# DeepFaceLab


def with_autobackups(folder, *iterations):
    """Save a model at the last iteration, and back it up at the others. The newest backup is 01."""
    for age, iteration in enumerate(reversed(iterations)):
        save_checkpoint(version(iteration), folder / f"a_Fork_autobackups/{age:02}" if age else folder)
    return folder


def test_autobackups_go_and_the_model_and_its_history_stay(ckpt, tmp_path):
    with_autobackups(tmp_path, 10, 20, 30, 40, 50)
    snapshot(tmp_path)
    snapshot(tmp_path / "a_Fork_autobackups/03")
    before = tree(tmp_path)
    assert pruned(ckpt, tmp_path, "--keep-last", 2)["a_Fork_autobackups/03"] == ["has a history"]
    assert tree(tmp_path) == {path: data for path, data in before.items() if not {"02", "04"} & {*path.parts}}


def test_the_end_of_pretraining_stays(ckpt, tmp_path):
    rules = pruned(ckpt, with_autobackups(tmp_path, 800, 900, 1, 2))
    assert rules["a_Fork_autobackups/02"] == ["furthest trained"]
    assert names_in(tmp_path / "a_Fork_autobackups") == {"02"}


def test_a_damaged_model_keeps_its_newest_healthy_backup(ckpt, tmp_path):
    with_autobackups(tmp_path, 1, 2, 3)
    cut(tmp_path / "a_Fork_encoder.npy")
    aged(tmp_path)
    assert deleted(pruned(ckpt, tmp_path)) == {"a_Fork_autobackups/02"}


def test_two_models_in_a_folder_are_two_runs(ckpt, tmp_path):
    edit(with_autobackups(tmp_path / "m", 1, 2), rename="b", output=tmp_path / "b")
    shutil.copytree(tmp_path / "b", tmp_path / "m", dirs_exist_ok=True)
    assert '"a_Fork", "b_Fork"' in refusal(ckpt, tmp_path / "m", "--keep-last", 1)
    assert deleted(pruned(ckpt, tmp_path / "m", "--model", "a")) == {"a_Fork_autobackups/01"}


# Stripping


def test_an_autobackup_loses_only_its_optimizer_file(ckpt, model, copy_of):
    backup = copy_of("saehd-liae-ud", "model/tiny_SAEHD_autobackups/01")
    before, time = tree(model), backup.stat().st_mtime_ns
    pruned(ckpt, model, "--strip-optimizers")
    del before[backup.relative_to(model) / "tiny_SAEHD_src_dst_opt.npy"]
    assert (tree(model), backup.stat().st_mtime_ns) == (before, time)
    assert verify(backup).ok


def test_a_file_is_rewritten_with_its_weights_and_its_time(ckpt, model, tmp_path):
    run = tmp_path / "run"
    for step in (1, 2):
        edit(model, iteration=step, output=run / f"step_{step}.safetensors")
    aged(run)
    before = listed(ckpt, run)
    assert (
        "the optimizer state of 1 checkpoint" in ckpt("prune", run, "--run", "--keep-last", 1, "--strip-optimizers").out
    )
    pruned(ckpt, run, "--strip-optimizers")
    stripped, kept = listed(ckpt, run, "--verify").values()
    assert (stripped["optimizer_bytes"], kept["bytes"]) == (0, before["step_2.safetensors"]["bytes"])
    assert stripped["time"] == before["step_1.safetensors"]["time"]
    assert names_in(run) == set(before)
    for name, part in open_checkpoint(run / "step_1.safetensors").parts.items():
        for key, tensor in open_checkpoint(model).parts[name].tensors.items():
            assert part.tensors[key].read().tobytes() == tensor.read().tobytes()
    assert pruned(ckpt, run, "--strip-optimizers")["step_1.safetensors"] == ["no optimizer state"]


def test_a_format_that_ckpt_cannot_write_is_left_with_a_reason(ckpt, tmp_path):
    before = tree(tensorflow_run(tmp_path, "m-1", "m-2"))
    shown = ckpt("prune", tmp_path, "--run", "--keep-last", 1, "--strip-optimizers", "--apply").out
    assert "cannot be stripped (ckpt does not write a TensorFlow checkpoint)" in shown
    assert tree(tmp_path) == before


# Interruptions


@pytest.mark.parametrize(
    "make",
    [
        lambda run: trainer_run(run, 1, 2),
        lambda run: tensorflow_run(run, "m-1", "m-2"),
        lambda run: with_autobackups(run, 1, 2),
        lambda run: sharded(run, 1, 2),
    ],
    ids=["Trainer", "TensorFlow", "DeepFaceLab", "shards"],
)
def test_a_kill_or_power_cut_leaves_nothing_half_that_looks_whole(tmp_path, make):
    prove_deletion(make, tmp_path)


def test_a_folder_that_cannot_be_moved_stays_whole(ckpt, tmp_path, monkeypatch):
    def refuse(_source, _target):
        raise PermissionError(errno.EACCES, "in use")

    before = tree(trainer_run(tmp_path, 1, 2))
    monkeypatch.setattr(disk, "replace", refuse)
    assert "pruning stopped here" in ckpt("prune", tmp_path, "--run", "--keep-last", 1, "--apply", code=3).err
    assert tree(tmp_path) == before
