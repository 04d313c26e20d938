"""A name from a file reads and writes nothing outside its folder. Zips and indexes are in tests/formats."""

import json
from dataclasses import replace

import pytest

from ckpttool import open_checkpoint, save_checkpoint
from ckpttool.store import fingerprint
from tests.helpers import tree
from tests.limits import files
from tests.limits.running import run

WAYS_OUT = ["../../victim", "/../../victim", "_ckpt/../../../victim", "_ckpt/{outside}/victim"]


@pytest.fixture
def inner(copy_of, tmp_path):
    """A model two folders below a file that must stay as it is."""
    (tmp_path / "victim").write_text("mine")
    return copy_of("saehd-liae-ud", "a/model")


def outside(model):
    top = model.parents[1]
    return {path: content for path, content in tree(top).items() if not (top / path).is_relative_to(model)}


@pytest.mark.parametrize("field", ["name", "family", "part"])
@pytest.mark.parametrize("way", ["../victim", "x/../../victim", "{outside}/victim"])
def test_the_names_in_a_safetensors_file(ckpt, model, tmp_path, field, way):
    checkpoint, name = open_checkpoint(model), way.format(outside=tmp_path)
    if field == "part":
        checkpoint = checkpoint.with_parts(
            [*checkpoint.parts.values(), replace(checkpoint.parts["encoder"], name=name)]
        )
    else:
        checkpoint = replace(checkpoint, **{field: name})
    save_checkpoint(checkpoint, tmp_path / "m.safetensors")
    before = tree(tmp_path)
    cause = "cannot be a file of a model folder" if field == "part" else "not a plain file name"
    assert cause in ckpt("convert", tmp_path / "m.safetensors", tmp_path / "out", code=2).err
    assert tree(tmp_path) == before


@pytest.mark.parametrize("name", ["编码器", "two words", "ENCODER"])
def test_a_part_that_a_folder_would_lose_is_refused(ckpt, model, tmp_path, name):
    checkpoint = open_checkpoint(model)
    extra = replace(checkpoint.parts["encoder"], name=name)
    save_checkpoint(checkpoint.with_parts([*checkpoint.parts.values(), extra]), tmp_path / "m.safetensors")
    assert name in ckpt("convert", tmp_path / "m.safetensors", tmp_path / "out", code=2).err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("file", "code"), [("commit.json", 1), ("state.json", 0), ("history/*/entry.json", 0)])
def test_a_huge_file_in_the_sidecar_is_not_parsed(ckpt, model, capped, file, code):
    ckpt("edit", model, "--set", "batch_size=3")
    sidecar = model / "tiny_SAEHD_ckpt"
    (next(sidecar.glob(file)) if "*" in file else sidecar / file).write_text("[" + "{}," * 25_000_000 + "{}]")
    assert capped(run, "verify", model)[0] == code
    assert capped(run, "log", model)[0] == 0


@pytest.mark.parametrize("way", WAYS_OUT)
@pytest.mark.parametrize("field", ["before", "stem", "adds", "drops"])
def test_the_names_in_a_manifest(inner, tmp_path, field, way):
    name = way.format(outside=tmp_path)
    manifest = {"version": 1, "stem": "tiny_SAEHD", "files": {}, "before": {}, "adds": {}, "drops": []}
    manifest[field] = {"before": {name: None}, "stem": name, "adds": {name: "keeping"}, "drops": [name]}[field]
    (inner / "tiny_SAEHD_ckpt" / "keeping").mkdir(parents=True)
    (inner / "tiny_SAEHD_ckpt" / "commit.json").write_text(json.dumps(manifest))
    before = outside(inner)
    code, _, error = run("edit", inner, "--iteration", 5)
    assert code == (0 if field == "drops" else 2), error  # an id that no entry has drops nothing
    assert outside(inner) == before


@pytest.mark.parametrize("name", ["/../../victim", "/a/../../../victim", "//victim", "/.git/config", "/link/victim"])
def test_a_manifest_of_a_hugging_face_folder_stays_in_it(inner, tmp_path, name):
    (inner / "link").symlink_to(tmp_path)
    before = {name: fingerprint(tmp_path / "victim")}
    manifest = {"version": 3, "stem": "tiny_SAEHD", "files": {}, "before": before, "adds": {}, "drops": []}
    (inner / "tiny_SAEHD_ckpt").mkdir()
    (inner / "tiny_SAEHD_ckpt" / "commit.json").write_text(json.dumps(manifest))
    assert run("edit", inner, "--iteration", 5)[0] == 2
    assert (tmp_path / "victim").read_text() == "mine"


@pytest.mark.parametrize("command", [("snapshot",), ("restore", "s1")])
@pytest.mark.parametrize(
    ("link", "suffix"),
    [
        ("staging", "/victim"),
        ("staging/sub", "/sub/victim"),
        ("staging/tiny_SAEHD_ckpt", "_ckpt/victim"),
        ("staging", "/../damaged"),
    ],
)
def test_a_commit_takes_nothing_through_a_link_among_its_staged_files(inner, tmp_path, link, suffix, command):
    run("snapshot", inner)
    (path := inner / "tiny_SAEHD_ckpt" / link).parent.mkdir(exist_ok=True)
    path.symlink_to(tmp_path)
    files = {suffix: {"size": 4, "head": 0, "digest": None}}
    manifest = {"version": 3, "stem": "tiny_SAEHD", "files": files, "before": {}, "adds": {}, "drops": []}
    (inner / "tiny_SAEHD_ckpt" / "commit.json").write_text(json.dumps(manifest))
    run(command[0], inner, *command[1:])
    assert {path.name for path in tmp_path.iterdir()} == {"a", "victim"}


def test_a_link_in_the_sidecar_leaves_the_permissions_of_its_target(inner, tmp_path):
    mode = (tmp_path / "victim").stat().st_mode
    (inner / "tiny_SAEHD_ckpt").mkdir()
    (inner / "tiny_SAEHD_ckpt/displaced-1").symlink_to(tmp_path / "victim")
    assert run("snapshot", inner)[0] == 0
    assert (tmp_path / "victim").stat().st_mode == mode


def test_a_sidecar_may_be_a_link_but_nothing_of_another_folder_is_deleted(inner, tmp_path):
    (tmp_path / "project").mkdir()
    (inner / "tiny_SAEHD_ckpt").symlink_to(tmp_path / "project")
    assert run("snapshot", inner)[0] == 0
    (tmp_path / "project/staging").mkdir()
    assert "would delete" in run("snapshot", inner)[2]
    assert (tmp_path / "project/staging").is_dir()


def test_a_tensorflow_pointer_looks_only_beside_itself(ckpt, tmp_path):
    files.tensorflow(tmp_path, {b"w": files.bundle_entry([1], b"x")}, data=b"x")
    (tmp_path / "run").mkdir()
    for name in ("../m", tmp_path / "m"):
        (tmp_path / "run" / "checkpoint").write_text(f'model_checkpoint_path: "{name}"\n')
        assert "names m, which is not in this folder" in ckpt("inspect", tmp_path / "run", code=2).err
