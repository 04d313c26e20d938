import errno
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from ckpttool.store.transaction import disk
from tests.helpers import editing, tree, unpickle
from tests.paths import REFERENCE
from tests.report.pages import HOSTILE, hostile_model


def test_the_page_has_every_section(report, ckpt, model):
    ckpt("snapshot", model, "--label", "before GAN")
    before, page = tree(model), report(model)
    sections = [section["id"] for section in page.all("section")]
    assert sections == ["findings", "losses", "parts", "optimizer", "weights", "options", "history"]
    weights = [unpickle(path) for path in model.glob("*.npy") if "_opt" not in path.name]
    src, dst = unpickle(model / "tiny_SAEHD_data.dat")["loss_history"][-1]
    for words in (
        "tiny Healthy SAEHD liae-ud 64 px",
        f"Iteration 20 Last src loss {src:.4g} Last dst loss {dst:.4g}",
        f"Parameters {sum(array.size for part in weights for array in part.values()):,}",
        "src_dst_opt adabelief 20",
        "face_type wf",
        "snapshot before GAN",
    ):
        assert words in page.text
    assert len(page.all("th", "key")) == sum(map(len, weights))
    assert tree(model) == before


def test_every_format(report, ckpt, model, tmp_path):
    ckpt("convert", model, tmp_path / "half.safetensors", "--dtype", "bfloat16")
    ckpt("convert", model, tmp_path / "shards" / "m.safetensors", "--max-shard-size", "1MB")
    np.savez(tmp_path / "arrays.npz", kernel=np.ones((2, 3)), empty=np.ones(0))
    expected = {
        tmp_path / "half.safetensors": "bfloat16",
        tmp_path / "shards": "Iteration 20",
        tmp_path / "arrays.npz": "kernel 2 × 3",
        shutil.make_archive(tmp_path / "backup", "zip", model): "Iteration 20",
        model / "tiny_SAEHD_encoder.npy": "Parameters 17,160",
        model / "tiny_SAEHD_src_dst_opt.npy": "adabelief",
        REFERENCE / "tf1-checkpoint": "tensorflow",
    }
    for path, words in expected.items():
        text = report(path).text
        assert "Healthy" in text and words in text, path


def test_an_entry_of_the_history(report, ckpt, model):
    ckpt("snapshot", model, "--label", "early")
    with editing(model / "tiny_SAEHD_data.dat") as state:
        state["iter"] = 99
    text = report(f"{model}@early").text
    assert "history entry early Iteration 20" in text
    assert "snapshot early" in text


def test_a_damaged_model_shows_its_findings_and_what_is_left(report, model):
    with editing(model / "tiny_SAEHD_encoder.npy") as weights:
        next(iter(weights.values())).flat[:3] = np.nan
    (model / "tiny_SAEHD_decoder.npy").write_bytes(b"")
    (model / "tiny_SAEHD_data.dat").unlink()
    text = report(model).text
    for words in ("3 errors", "truncated tiny_SAEHD_decoder.npy", "encoder 3 non-finite", "ckpt repair model"):
        assert words in text
    assert "Iteration 20" in text and "archi liae-ud" in text  # from summary.txt


@pytest.mark.parametrize(
    "spoil", [lambda data: data[:-9], lambda data: bytes(len(data)), lambda data: data[:-9] + b"9 changed"]
)
def test_a_damaged_file_shows_what_verify_finds(report, ckpt, model, tmp_path, spoil):
    ckpt("convert", model, file := tmp_path / "m.safetensors")
    file.write_bytes(spoil(file.read_bytes()))
    [found, *_] = json.loads(ckpt("verify", file, "--json", code=1).out)["findings"]
    assert f"error {found['code']} m.safetensors {found['message']}" in report(file).text


def test_a_missing_shard(report, ckpt, model, tmp_path):
    ckpt("convert", model, tmp_path / "shards" / "m.safetensors", "--max-shard-size", "1MB")
    min(tmp_path.glob("shards/*.safetensors")).unlink()
    assert "is missing" in report(tmp_path / "shards").text


def test_html_in_a_file_is_text(report, tmp_path):
    page = report(hostile_model(tmp_path / "m.safetensors"))
    assert not page.all("script") and not page.all("img")
    assert not any("onerror" in attributes for _, attributes in page.elements)
    assert page.pieces.count(HOSTILE) >= 7


def test_control_characters_are_spelt_out_and_long_values_cut(report, model):
    with editing(model / "tiny_SAEHD_data.dat") as state:
        state["options"] |= {"odd": "a\u202eb\0\udc80", "long": "x" * 100_000}
    text = report(model).text
    assert r"odd a\u202eb\x00\udc80" in text
    assert f"long {'x' * 400}…" in text


def test_an_existing_page_needs_force(ckpt, model, tmp_path):
    (output := tmp_path / "page.html").write_text("mine")
    assert "--force" in ckpt("report", model, "--output", output, code=2).err
    assert output.read_text() == "mine"
    ckpt("report", model, "--output", output, "--force")
    assert output.read_text("utf-8").startswith("<!doctype html>")


def test_a_refusal_changes_nothing_and_no_model_is_replaced(ckpt, model, tmp_path):
    ckpt("convert", model, tmp_path / "weights.html", "--to", "safetensors")
    (tmp_path / "link.html").symlink_to(model / "tiny_SAEHD_encoder.npy")
    (tmp_path / "damaged.html").write_bytes(bytes(99))
    (tmp_path / "folder.html").mkdir()
    before = tree(tmp_path)
    for source, output, words in (
        (model, model / "tiny_SAEHD_data.dat", "ends in .html"),
        (model, "folder.html", "ends in .html"),
        (model, "weights.html", "is a checkpoint"),
        (model, "link.html", "is a checkpoint"),
        ("damaged.html", "damaged.html", "is an input"),
        (model, "nowhere/page.html", "no folder"),
        ("nothing", "page.html", "no such file"),
    ):
        assert words in ckpt("report", tmp_path / source, "--output", tmp_path / output, "--force", code=2).err
    assert tree(tmp_path) == before


@pytest.mark.parametrize("step", ["create", "write", "sync", "replace"])
@pytest.mark.parametrize(("number", "code"), [(errno.ENOSPC, 3), (errno.EACCES, 2)])
def test_a_failed_write_leaves_the_old_page(ckpt, tmp_path, monkeypatch, step, number, code):
    def fail(*_):
        raise OSError(number, "refused")

    (output := tmp_path / "page.html").write_text("old")
    monkeypatch.setattr(disk, step, fail)
    result = ckpt("report", REFERENCE / "tf1-checkpoint", "--output", output, "--force", code=code)
    assert "page.html: cannot be written" in result.err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_tensorflow_is_never_imported_and_jinja_only_to_render(model, tmp_path):
    script = """
import sys
from ckpttool.jobs.report import write_report
assert "jinja2" not in sys.modules
write_report(*sys.argv[1:], previews=True)
assert "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, model, tmp_path / "page.html"], check=True)
