"""The file commands on Windows' own Python. `make windows` runs these under Wine."""

import _winapi
import json
import os
import pickle
import shutil
import subprocess
import sys
import time

import pytest

from ckpttool import history, open_checkpoint, restore, save_checkpoint, snapshot, verify
from ckpttool.formats.source import holding_files
from ckpttool.store import find_checkpoint, open_writer
from tests.helpers import stored
from tests.history.models import deepfacelab_saves, deepfacelab_steps, iteration_in, version
from tests.paths import REFERENCE, ROOT

PYTORCH_FILE = ROOT / "tests/golden/v2/source.pt"

# Wine 8 lacks this function, without which `shutil` copies the tests' models by hand.
vars(_winapi).pop("CopyFile2", None)


def run(*words, cwd, code=0):
    """Run ckpt in a subprocess, since only there does click expand the real command line."""
    done = subprocess.run([sys.executable, "-m", "ckpttool", *map(str, words)], cwd=cwd, capture_output=True)
    assert done.returncode == code, done.stderr
    return done.stdout


def test_each_file_command(ckpt, model, tmp_path):
    original, single = stored(model), tmp_path / "顔 ü.safetensors"
    assert "DeepFaceLab" in ckpt("inspect", model, "--stats").out
    ckpt("convert", model, single, "--keep-previews")
    ckpt("convert", single, tmp_path / "back")
    assert stored(tmp_path / "back") == original
    ckpt("convert", single, single, "--force", "--dtype", "float16", "--max-shard-size", "200KB")
    ckpt("diff", model, single, code=1)
    ckpt("snapshot", model, "--label", "first")
    ckpt("edit", model, "--set", "batch_size=8", "--rename", "顔")
    ckpt("average", model, f"{model}@first", "--output", model, "--force")
    ckpt("report", model, "--output", tmp_path / "page.html")
    (model / "顔_SAEHD_encoder.npy").write_bytes(bytes(100))
    ckpt("verify", model, code=1)
    ckpt("repair", model, "--apply")
    ckpt("restore", model, "first")
    ckpt("prune", model, "--apply")
    assert "first" in ckpt("log", model).out
    assert {name.replace("顔", "tiny"): content for name, content in stored(model).items()} == original


def test_a_pytorch_run_is_converted_listed_and_pruned(ckpt, model, tmp_path):
    source, single, folder = PYTORCH_FILE, tmp_path / "顔.safetensors", tmp_path / "run"
    ckpt("convert", source, single)
    ckpt("convert", single, tmp_path / "back.pt")
    ckpt("diff", source, tmp_path / "back.pt")
    folder.mkdir()
    for step in (21, 22, 23):
        ckpt("edit", model, "--iteration", step, "--output", folder / f"顔_{step}.pt")
    ckpt("prune", folder, "--run", "--keep-last", 2, "--strip-optimizers", "--apply")
    listed = json.loads(ckpt("ls", folder, "--verify", "--json").out)["checkpoints"]
    assert [bool(each["optimizer_bytes"]) for each in listed] == [False, True, True]
    ckpt("prune", folder, "--run", "--keep-last", 1, "--apply")
    assert [path.name for path in folder.glob("*.pt")] == ["顔_23.pt"]


def test_a_hugging_face_folder_is_named_by_a_backslash_and_cast_in_place(ckpt, tmp_path):
    folder = tmp_path / "out"
    run("convert", PYTORCH_FILE, "out\\", "--part", "model", cwd=tmp_path)
    (folder / "config.json").write_text('{"dtype": "float32"}')
    ckpt("convert", folder, folder, "--dtype", "float16", "--force")
    assert json.loads((folder / "config.json").read_text()) == {"dtype": "float16"}
    ckpt("restore", folder, "s1")
    assert json.loads((folder / "config.json").read_text()) == {"dtype": "float32"}
    assert (folder / "model.safetensors").is_file()


def test_keras_files_are_read_by_the_second_process(ckpt, tmp_path):
    zipped = shutil.copy(REFERENCE / "keras/model.keras", tmp_path / "顔.keras")
    ckpt("convert", zipped, tmp_path / "a.safetensors", "--no-optimizer")
    ckpt("convert", REFERENCE / "keras/model.h5", tmp_path / "b.safetensors", "--no-optimizer")
    ckpt("diff", tmp_path / "a.safetensors", tmp_path / "b.safetensors")
    zipped.unlink()


def test_a_model_is_grown_and_exported(ckpt, model, tmp_path):
    ckpt("grow", model, "--set", "e_dims=6", "--output", tmp_path / "wider")
    ckpt("export", tmp_path / "wider", tmp_path / "顔.dfm")
    ckpt("verify", tmp_path / "顔.dfm")
    assert json.loads(ckpt("inspect", tmp_path / "顔.dfm", "--json").out)["resolution"] == 64


def test_a_pattern_for_tensors_is_not_matched_against_the_folder(model):
    parts = json.loads(run("inspect", ".", "--match", "*opt*", "--json", cwd=model))["parts"]
    assert {part["name"]: len(part["tensors"]) for part in parts if part["tensors"]} == {"src_dst_opt": 113}


def test_a_pattern_for_paths_still_is(tmp_path):
    for iteration in (1, 3):
        save_checkpoint(version(iteration), tmp_path / f"m{iteration}.safetensors")
    run("average", "m*.safetensors", "--output", "out.safetensors", cwd=tmp_path)
    assert open_checkpoint(tmp_path / "out.safetensors").parts["inter"].tensors["w:0"].read()[0] == 2


def test_a_file_that_ckpt_reads_can_be_deleted_renamed_and_rewritten(model, tmp_path):
    """Python's own `open` allows neither of the first two, and DeepFaceLab needs both to save."""
    with holding_files():
        tensors = {name: next(iter(part.tensors.values())) for name, part in open_checkpoint(model).parts.items()}
        before = {name: tensor.read().tobytes() for name, tensor in tensors.items()}
        (model / "tiny_SAEHD_encoder.npy").unlink()
        (model / "tiny_SAEHD_decoder.npy").rename(tmp_path / "moved")
        (model / "tiny_SAEHD_summary.txt").write_text("new")
        assert {name: tensor.read().tobytes() for name, tensor in tensors.items()} == before


def test_a_reader_of_the_model_and_of_its_history_makes_no_save_fail(tmp_path):
    script = "import sys, ckpttool; from ckpttool.formats.source import holding_files\n"
    script += "with holding_files(): [*map(ckpttool.verify, sys.argv[1:])]; print(flush=True); sys.stdin.read()"
    save_checkpoint(version(1), tmp_path)
    with open_writer(find_checkpoint(tmp_path), overwrite=True, keep=True, recent=1) as writer:
        for iteration in (2, 3):
            writer.save(version(iteration), b"picture")
        command = [sys.executable, "-c", script, str(tmp_path), f"{tmp_path}@2"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
            assert reader.stdout.readline()
            for iteration in (4, 5, 6):
                writer.save(version(iteration), b"picture")
        writer.save(version(7), b"picture")
    assert (iteration_in(tmp_path), [entry.iteration for entry in history(tmp_path)]) == (7, [6, 1])
    assert {path.name for path in (tmp_path / "a_Fork_ckpt").iterdir()} <= {
        "history",
        "preview.png",
        "state.json",
        "lock",
    }


def test_no_plain_path_of_the_history_reaches_260_characters(model, tmp_path):
    """Wine does not enforce the limit, so every path that Python is asked to use is looked at."""
    folder = tmp_path / ("x" * (220 - len(str(tmp_path))))
    model.rename(folder)
    used = []
    sys.addaudithook(lambda event, arguments: used.extend(arguments[:2]) if event.startswith(("os.", "open")) else None)
    entry = snapshot(folder)
    restore(folder, entry.id)
    assert verify(f"{folder}@last-good").findings == []
    assert len(str(entry.path / "tiny_SAEHD_src_dst_opt.npy")) > 260
    paths = [os.fspath(each) for each in list(used) if isinstance(each, str | os.PathLike)]
    assert [path for path in paths if len(path) >= 260 and not path.startswith("\\\\?\\")] == []


@pytest.mark.parametrize("name", ["what?", 'a"b'])
def test_a_name_that_windows_forbids_is_refused(ckpt, model, name):
    before = stored(model)
    assert "Windows allows no" in ckpt("edit", model, "--rename", name, code=2).err
    assert stored(model) == before


def test_python_s_own_open_would_fail_these_checks(tmp_path):
    """Check that this system enforces Windows' rules at all. If not, the other tests prove nothing."""
    (path := tmp_path / "held").write_bytes(pickle.dumps(1))
    with path.open("rb"), pytest.raises(PermissionError):
        path.unlink()


def test_deepfacelab_can_save_while_ckpt_holds_its_files(tmp_path):
    """Under Wine, as on exFAT, a deleted file keeps its name until it is closed. So the reader must give way."""
    deepfacelab_saves(tmp_path, 1)
    with holding_files():
        assert iteration_in(tmp_path) == 1
        for _ in deepfacelab_steps(tmp_path, 2):
            time.sleep(0.2)  # writing a real network takes longer
    assert (iteration_in(tmp_path), verify(tmp_path).findings) == (2, [])
