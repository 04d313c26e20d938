import json
import os
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from ckpttool import DamageError, WorkError, convert, diff, history, limits, open_checkpoint, save_checkpoint
from ckpttool.store.transaction import commit
from tests.helpers import tree

WEIGHTS = {f"h.{number}.w": torch.linspace(number, 9, 250) for number in range(4)} | {"ids": torch.arange(3)}
CONFIG = {"model_type": "toy", "torch_dtype": "float32", "text_config": {"dtype": "float32"}, "head": {"dtype": "x"}}
SMALL = {"tokenizer.json": "{}", "README.md": "Mine", "1_Pooling/config.json": "{}"}
FORMS = ["model.safetensors", "pytorch_model.bin", "pytorch_model.bin.index.json"]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def pretrained(folder, *forms, weights=WEIGHTS):
    write(folder, SMALL | {"config.json": json.dumps(CONFIG)})
    for name in forms:
        if name.endswith(".safetensors"):
            save_file(weights, folder / name, {"format": "pt"})
        elif name.endswith(".bin"):
            torch.save(weights, folder / name)
        else:
            shard_of = {key: f"pytorch_model-0000{1 + at % 2}-of-00002.bin" for at, key in enumerate(weights)}
            for shard in set(shard_of.values()):
                torch.save({key: weights[key] for key in weights if shard_of[key] == shard}, folder / shard)
            write(folder, {name: json.dumps({"metadata": {"total_size": 1}, "weight_map": shard_of})})
    return folder


def assert_holds(folder, expected=WEIGHTS, dtype=torch.float32, pattern="model*.safetensors"):
    found = {key: tensor for path in folder.glob(pattern) for key, tensor in load_file(path).items()}
    cast = {key: tensor.to(dtype) if tensor.is_floating_point() else tensor for key, tensor in expected.items()}
    torch.testing.assert_close(found, cast, rtol=0, atol=0)


def files(folder):
    """Return the folder's files and their bytes, without the history."""
    return {path.as_posix(): data for path, data in tree(folder).items() if data and "_ckpt" not in path.parts[0]}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture
def hub(tmp_path):
    return pretrained(tmp_path / "hub", "model.safetensors")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out-1.5"


@pytest.mark.parametrize("form", FORMS)
def test_a_folder_converts_to_a_folder(ckpt, tmp_path, out, form):
    source = pretrained(tmp_path / "hub", form)
    ckpt("verify", source)
    ckpt("verify", source / form)
    done = json.loads(ckpt("convert", source, out, "--to", "safetensors", "--json").out)
    assert_holds(out)
    assert sorted(files(out)) == sorted([*SMALL, "config.json", "model.safetensors"])
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in (*SMALL, "config.json"))
    assert (done["path"], len(done["files"])) == (str(out), 5)
    with safe_open(out / "model.safetensors", "pt") as file:
        assert file.metadata()["format"] == "pt"
    ckpt("diff", source, out)


def test_a_cast_into_shards_changes_the_config(ckpt, hub, out):
    assert "in 2 shards" in ckpt("convert", hub, out, "--dtype", "bfloat16", "--max-shard-size", "1.1KB").out
    assert_holds(out, dtype=torch.bfloat16)
    assert config_of(out) == CONFIG | {"torch_dtype": "bfloat16", "text_config": {"dtype": "bfloat16"}}


def test_a_config_that_states_no_type_stays_as_it_is(ckpt, hub, out):
    write(hub, {"config.json": '{"a":1}'})
    ckpt("convert", hub, out, "--dtype", "float16")
    assert (out / "config.json").read_text() == '{"a":1}'


def test_a_folder_of_bin(ckpt, hub, out):
    ckpt("convert", hub, out, "--to", "pytorch")
    torch.testing.assert_close(dict(torch.load(out / "pytorch_model.bin", weights_only=True)), WEIGHTS, rtol=0, atol=0)
    assert config_of(out) == CONFIG


@pytest.mark.parametrize(
    ("stem", "config"), [("adapter_model", "adapter_config"), ("diffusion_pytorch_model", "config")]
)
def test_the_names_of_peft_and_diffusers(ckpt, tmp_path, out, stem, config):
    source = write(tmp_path / "hub", {f"{config}.json": "{}"})
    torch.save(WEIGHTS, source / f"{stem}.bin")
    ckpt("convert", source, out)
    assert sorted(files(out)) == sorted([f"{config}.json", f"{stem}.safetensors"])
    assert_holds(out, pattern=f"{stem}.safetensors")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("flags", [[], ["--max-shard-size", "1.1KB"]])
def test_a_cast_in_place_is_undone_with_its_config(ckpt, tmp_path, form, flags):
    before = files(hub := pretrained(tmp_path / "hub", form))
    assert "kept as s1" in ckpt("convert", hub, hub, "--dtype", "float16", "--force", *flags).out
    assert config_of(hub)["torch_dtype"] == "float16"
    assert open_checkpoint(hub).parts["model"].tensors["h.0.w"].dtype == "float16"
    assert any(hub.glob("*.bin")) == (".bin" in form and not flags)
    after = files(hub)
    for entry, expected in (("s1", before), ("s2", after)):
        ckpt("restore", hub, entry)
        assert files(hub) == expected


def test_a_cast_in_place_of_the_file_changes_the_config_too(ckpt, hub):
    before, file = files(hub), hub / "model.safetensors"
    ckpt("convert", file, file, "--dtype", "float16", "--force")
    assert config_of(hub)["torch_dtype"] == "float16"
    ckpt("restore", file, "s1")
    assert files(hub) == before


def test_a_file_beside_the_source_changes_nothing_else(ckpt, tmp_path):
    before = files(hub := pretrained(tmp_path / "hub", "pytorch_model.bin"))
    assert "states another type" in ckpt("convert", hub, hub / "model.safetensors", "--dtype", "float16").err
    assert files(hub).items() > before.items()


def test_a_folder_without_a_config_keeps_its_other_files_to_itself(ckpt, tmp_path, out):
    (pretrained(tmp_path / "hub", "pytorch_model.bin") / "config.json").unlink()
    assert "Beside the weights: tokenizer.json." in ckpt("convert", tmp_path / "hub", out).out


def test_a_folder_that_is_no_model_says_why(ckpt, hub, tmp_path):
    assert "`ckpt ls`" in ckpt("inspect", tmp_path, code=2).err
    assert "no weights" in ckpt("inspect", hub / "1_Pooling", code=2).err


def test_repair_brings_back_the_weights(ckpt, hub):
    before = files(hub)
    ckpt("snapshot", hub)
    os.truncate(hub / "model.safetensors", 1000)
    ckpt("repair", hub, "--apply")
    assert_holds(hub)
    assert files(hub).keys() == before.keys()


def test_force_replaces_the_model_and_leaves_other_files(ckpt, hub, out):
    write(pretrained(out, "pytorch_model.bin"), {"vocab.txt": "old", "README.md": "Old", "notes.txt": "mine"})
    before = files(out)
    assert "--force" in ckpt("convert", hub, out, code=2).err
    ckpt("convert", hub, out, "--force")
    assert files(out).keys() == files(hub).keys() | {"notes.txt"}
    ckpt("restore", out, "s1")
    assert files(out) == before


def test_a_file_that_is_converted_over_a_folders_model_can_be_undone(ckpt, hub, out, tmp_path):
    ckpt("convert", hub, out)
    before = (out / "model.safetensors").read_bytes()
    torch.save({"other": torch.ones(2)}, tmp_path / "other.pt")
    ckpt("convert", tmp_path / "other.pt", f"{out}/", "--force")
    ckpt("restore", out, "s1")
    assert (out / "model.safetensors").read_bytes() == before


def test_restoring_a_copy_of_just_the_weights_keeps_the_config(ckpt, hub):
    ckpt("convert", hub, hub / "model.safetensors", "--max-shard-size", "2KB", "--force")
    ckpt("restore", hub, "s1")
    assert sorted(files(hub)) == sorted([*SMALL, "config.json", "model.safetensors"])


def test_the_folder_and_its_weights_share_a_history(ckpt, hub):
    ckpt("snapshot", hub)
    assert convert(hub / FORMS[0], hub / FORMS[0], force=True).kept == "s2"
    assert len(history(hub)) == 2


def test_a_label_on_the_weights_alone_outlasts_a_change_of_the_folder(ckpt, tmp_path):
    (hub := tmp_path / "hub").mkdir()
    save_file(WEIGHTS, hub / FORMS[0])
    ckpt("snapshot", hub, "--label", "mine")  # without a config, or by 0.1.0, this keeps just the file
    ckpt("convert", pretrained(hub), hub, "--dtype", "float16", "--force")
    ckpt("convert", f"{hub}@mine", tmp_path / "model.safetensors")
    assert_holds(tmp_path)
    ckpt("restore", hub, "mine")
    assert_holds(hub)


def test_a_snapshot_brings_back_a_deleted_model(ckpt, hub):
    before = files(hub)
    ckpt("snapshot", hub)
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (hub / name).unlink()
    ckpt("restore", hub, "s1")
    assert files(hub) == before


def test_a_committed_folder_is_read_before_it_is_in_place(ckpt, hub, out, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(5, "Input/output error")

    with monkeypatch.context() as patch, pytest.raises(WorkError, match="The save itself is complete"):
        patch.setattr(commit, "apply", fail)
        convert(hub, out, dtype="float16")
    ckpt("convert", out, again := tmp_path / "again")
    assert (files(again).keys(), config_of(again)["torch_dtype"]) == (files(hub).keys(), "float16")


def test_a_failure_leaves_no_folder(ckpt, tmp_path, out):
    source = pretrained(tmp_path / "hub", "model.safetensors", weights={"w": torch.tensor([1e9])})
    assert "overflows" in ckpt("convert", source, out, "--dtype", "float16", code=2).err
    assert "config.json" in ckpt("convert", write(source, {"config.json": "{"}), out, "--dtype", "bfloat16", code=2).err
    assert not out.exists()


@pytest.mark.parametrize("name", ["out", "out.safetensors", "out.npy"])
def test_a_separator_at_the_end_means_a_folder(ckpt, tmp_path, name):
    save_file(WEIGHTS, source := tmp_path / "w.safetensors")
    ckpt("convert", source, f"{tmp_path / 'a' / name}/", "--to", "safetensors")
    convert(source, f"{tmp_path / 'b' / name}{os.sep}", max_shard_size=2000)
    save_checkpoint(open_checkpoint(source), f"{tmp_path / 'c' / name}/")
    for each in "abc":
        assert_holds(tmp_path / each / name)
    assert "needs a folder" in ckpt("convert", source, f"{source}/", "--force", code=2).err


def test_a_deepfacelab_model_stays_one_in_a_folder(ckpt, model, out):
    ckpt("convert", model, f"{out}/")
    assert (out / "tiny_SAEHD_data.dat").is_file()


def test_both_formats_are_one_model(ckpt, hub, out):
    torch.save({"other": torch.ones(1)}, hub / "pytorch_model.bin")
    torch.save({"lr": 1}, hub / "training_args.bin")
    ckpt("convert", hub, out)
    assert_holds(out)
    assert [path.name for path in out.glob("*.bin")] == ["training_args.bin"]


def test_what_is_not_copied(ckpt, hub, out, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "COMPANION_BYTES", 200)
    unwanted = {"tf_model.h5": "x", "onnx/model.onnx": "x", "data.csv": "x" * 201, ".git/config": "x"}
    write(hub, unwanted | {"2_Dense/model.safetensors": "x", "modules.json": '[{"path": ""}, {"path": "2_Dense"}]'})
    (hub / "notes.txt").symlink_to(write(tmp_path, {"private": "x"}) / "private")
    assert "data.csv, notes.txt, tf_model.h5, onnx/" in ckpt("convert", hub, out).err
    assert files(out).keys() == files(hub).keys() - {*unwanted, "notes.txt"}
    monkeypatch.setattr(limits, "COMPANIONS", 3)
    assert "more than 3 small files" in ckpt("convert", hub, tmp_path / "other", code=2).err


@pytest.mark.parametrize("place", ["clone", "models--a--b/snapshots/abc"])
def test_a_link_into_other_blobs_is_not_copied(ckpt, tmp_path, out, place):
    write(tmp_path, {"models--a--b/blobs/0": "x", "models--c--d/blobs/0": "private", "models--c--d/snapshots/0": "x"})
    hub = pretrained(tmp_path / place, FORMS[0])
    (hub / "notes.txt").symlink_to(tmp_path / "models--c--d/blobs/0")
    assert "notes.txt" in ckpt("convert", hub, out).err
    assert "notes.txt" not in files(out)


def test_nothing_is_written_through_a_linked_subfolder(ckpt, hub, out, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    out.mkdir()
    (out / "1_Pooling").symlink_to(elsewhere)
    assert "a link" in ckpt("convert", hub, out, "--force", code=2).err
    assert not files(elsewhere)


@pytest.mark.parametrize("form", FORMS)
def test_the_hubs_cache_is_read_and_never_written(ckpt, tmp_path, out, form):
    cache = tmp_path / "models--a--b"
    snapshot = pretrained(cache / "snapshots" / "abc", form)
    (cache / "blobs").mkdir()
    for number, name in enumerate(files(snapshot)):
        (snapshot / name).symlink_to((snapshot / name).rename(cache / "blobs" / str(number)))
    before = tree(cache)
    ckpt("convert", snapshot, out)
    assert_holds(out)
    assert files(out).keys() >= SMALL.keys()
    assert not any(path.is_symlink() for path in out.rglob("*"))
    for path in (snapshot, snapshot / FORMS[0], snapshot / FORMS[1]):
        assert "cache" in ckpt("convert", snapshot, path, "--dtype", "float16", "--force", code=2).err
    assert tree(cache) == before


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"h.0.w": "../w.bin"}, "own folder"),
        ({"h.0.w": "gone.bin"}, "is missing gone.bin"),
        ({"h.0.w": "config.json"}, "not a checkpoint"),
        ({"gone": "pytorch_model-00001-of-00002.bin"}, "lacks gone"),
    ],
)
def test_a_wrong_index_of_bin(tmp_path, weight_map, message):
    hub = write(pretrained(tmp_path / "hub", FORMS[2]), {FORMS[2]: json.dumps({"weight_map": weight_map})})
    for path in (hub, hub / FORMS[2]):
        with pytest.raises(DamageError, match=message):
            open_checkpoint(path)


STATE = {
    "global_step": 5,
    "best_model_checkpoint": "C:\\run\\checkpoint-4",
    "log_history": [{"loss": 3.0, "step": 2}, {"eval_loss": 9.0, "step": 2}, {"loss": 2.0, "step": 4}],
}


@pytest.fixture
def trainer(tmp_path):
    """A checkpoint-5 folder, as a Trainer saves it."""
    net = torch.nn.Linear(2, 3)
    optimizer = torch.optim.AdamW(net.parameters())
    net(torch.ones(2)).sum().backward()
    optimizer.step()
    folder = pretrained(tmp_path / "checkpoint-5", "model.safetensors", weights=net.state_dict())
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    for name in ("scheduler.pt", "rng_state.pth", "training_args.bin"):
        torch.save({"state": 1}, folder / name)
    return write(folder, {"trainer_state.json": json.dumps(STATE)})


def assert_same_optimizer(*folders):
    first, second = (torch.load(folder / "optimizer.pt", weights_only=True) for folder in folders)
    torch.testing.assert_close(first["state"], second["state"], rtol=0, atol=0)
    assert first["param_groups"] == second["param_groups"]


def test_a_trainers_folder_is_one_checkpoint(ckpt, trainer):
    stored = open_checkpoint(trainer)
    assert {name: part.role for name, part in stored.parts.items()} == {"model": "weights", "optimizer": "optimizer"}
    assert (stored.iteration, stored.parameters, stored.options) == (5, 9, {"best_model_checkpoint": "checkpoint-4"})
    assert stored.loss_history.values[:, 0].tolist() == [3, 3, 2, 2, 2]
    assert ckpt("inspect", trainer).out.startswith("checkpoint-5")
    ckpt("verify", trainer)


def test_a_trainers_folder_converts_to_one_that_resumes(ckpt, trainer, out):
    assert "optimizer.pt" in ckpt("convert", trainer, out, "--dtype", "float16").out
    assert_holds(out, load_file(trainer / "model.safetensors"), torch.float16)
    assert_same_optimizer(trainer, out)
    assert files(out).keys() == files(trainer).keys()


def test_without_its_optimizer(ckpt, trainer, out, tmp_path):
    ckpt("convert", trainer, out, "--no-optimizer")
    assert files(trainer).keys() - files(out).keys() == {"optimizer.pt", "scheduler.pt", "rng_state.pth"}
    ckpt("convert", trainer, tmp_path / "model.safetensors", "--no-optimizer")
    assert_holds(tmp_path, load_file(trainer / "model.safetensors"))
    assert "one part of weights" in ckpt("convert", trainer, tmp_path / "o", "--part", "optimizer", code=2).err


def test_casting_its_weights_by_their_file_keeps_the_optimizer(ckpt, trainer):
    before, file = files(trainer), trainer / "model.safetensors"
    assert convert(file, file, dtype="float16", force=True).path == file
    assert {name for name in before if files(trainer)[name] != before[name]} == {"config.json", file.name}


def test_an_average_of_checkpoints_is_a_folder(ckpt, trainer, out, tmp_path):
    other = shutil.copytree(trainer, tmp_path / "checkpoint-6")
    weights = load_file(trainer / "model.safetensors")
    save_file({key: -tensor for key, tensor in weights.items()}, other / "model.safetensors")
    ckpt("average", trainer, other, "--output", out)
    assert_holds(out, {key: torch.zeros_like(tensor) for key, tensor in weights.items()})
    assert config_of(out) == CONFIG


@pytest.mark.parametrize(("name", "code"), [("optimizer.pt", "truncated"), ("trainer_state.json", "malformed")])
def test_a_cut_file_of_a_trainer_is_found(ckpt, trainer, name, code):
    os.truncate(trainer / name, (trainer / name).stat().st_size // 2)
    [finding] = json.loads(ckpt("verify", trainer, "--json", code=1).out)["findings"]
    assert (finding["code"], finding["file"]) == (code, name)


@pytest.mark.parametrize("name", ["optimizer.pt", "trainer_state.json"])
def test_its_weights_do_not_need_a_cut_file(ckpt, trainer, tmp_path, name):
    os.truncate(trainer / name, (trainer / name).stat().st_size // 2)
    assert f"{name}: left out" in ckpt("convert", trainer, tmp_path / "model.safetensors").err
    assert_holds(tmp_path, load_file(trainer / "model.safetensors"))
    before = files(trainer)
    ckpt("convert", trainer, trainer, "--dtype", "float16", "--force")
    assert (files(trainer).keys(), files(trainer)[name]) == (before.keys(), before[name])


def test_a_single_file_has_the_bare_keys_of_its_weights(ckpt, trainer, tmp_path):
    weights = load_file(trainer / "model.safetensors")
    assert "optimizer is left out" in ckpt("convert", trainer, tmp_path / "a.safetensors").err
    ckpt("average", trainer, trainer, "--output", tmp_path / "b.safetensors")
    for name in ("a.safetensors", "b.safetensors"):
        assert_holds(tmp_path, weights, pattern=name)
    ckpt("convert", trainer, tmp_path / "c.pt")
    torch.nn.Linear(2, 3).load_state_dict(torch.load(tmp_path / "c.pt", weights_only=True))
    ckpt("convert", trainer, both := tmp_path / "d.safetensors", "--part", "model", "--part", "optimizer")
    assert {key.partition("/")[0] for key in load_file(both)} >= {"model", "optimizer"}


def test_diff_takes_a_copy_of_its_weights_for_equal(ckpt, trainer, tmp_path):
    ckpt("diff", trainer, trainer / "model.safetensors")
    other = shutil.copytree(trainer, tmp_path / "checkpoint-6")
    save_file({key: -each for key, each in load_file(trainer / "model.safetensors").items()}, other / FORMS[0])
    assert {each.name for each in diff(trainer, other).differing} == {"weight", "bias"}


def test_model_picks_among_a_trainers_safetensors(trainer):
    save_file(WEIGHTS, trainer / "ema.safetensors")
    assert open_checkpoint(trainer, model="ema").parameters == 1003
    assert open_checkpoint(trainer, model="model.safetensors").parameters == 9


def test_a_bin_does_not_hide_other_safetensors(ckpt, tmp_path):
    folder = pretrained(tmp_path / "hub", "pytorch_model.bin")
    save_file({"w": torch.ones(2)}, folder / "model.fp16.safetensors")
    assert "--model pytorch_model.bin" in ckpt("inspect", folder).err
    assert [open_checkpoint(folder, model=name).parameters for name in (None, "pytorch_model.bin")] == [2, 1003]


def test_what_is_left_of_tensorflow_does_not_hide_a_bin(tmp_path):
    folder = write(pretrained(tmp_path / "hub", FORMS[1]), {"checkpoint": 'model_checkpoint_path: "gone.ckpt"'})
    assert open_checkpoint(folder).parameters == 1003


def test_ls_lists_a_clone_without_its_large_files(ckpt, tmp_path):
    write(tmp_path, {FORMS[1]: f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 9999\n"})
    [listed] = json.loads(ckpt("ls", tmp_path, "--json").out)["checkpoints"]
    assert "Git LFS pointer" in listed["error"]


def test_a_cast_in_place_leaves_the_bin_beside_the_safetensors(ckpt, tmp_path):
    before = files(hub := pretrained(tmp_path / "hub", *FORMS[:2]))
    ckpt("convert", hub, hub, "--dtype", "float16", "--force")
    assert {name for name in before if files(hub)[name] != before[name]} == {"config.json", FORMS[0]}
    ckpt("restore", hub, "s1")
    assert files(hub) == before


def test_a_file_is_cast_in_place_beside_a_config_that_is_not_json(ckpt, hub):
    file = write(hub, {"config.json": "// mine"}) / FORMS[0]
    assert "left as it is" in ckpt("convert", file, file, "--dtype", "float16", "--force").err
    assert_holds(hub, dtype=torch.float16)


def test_ls_shows_the_hubs_cache_by_its_names(ckpt, tmp_path):
    snapshot = pretrained(tmp_path / "models--a--b" / "snapshots" / "abc", FORMS[0])
    (blobs := tmp_path / "models--a--b" / "blobs").mkdir()
    (snapshot / FORMS[0]).symlink_to((snapshot / FORMS[0]).rename(blobs / ("f" * 64)))
    [listed] = json.loads(ckpt("ls", tmp_path, "--json").out)["checkpoints"]
    assert (listed["path"], listed["bytes"]) == (str(snapshot / FORMS[0]), (blobs / ("f" * 64)).stat().st_size)


def test_a_huge_step_takes_little_memory(trainer, monkeypatch):
    monkeypatch.setattr(limits, "TRAINER_STEPS", 10)
    write(trainer, {"trainer_state.json": json.dumps(STATE | {"global_step": 2**62})})
    assert open_checkpoint(trainer).loss_history.values[:, 0].tolist() == [2] * 10
