"""What a command takes from the last run, from the environment, or from the run in progress."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckpttool import InputError, Observer, Session, WorkError, history, open_checkpoint, restore, snapshot
from ckpttool.store import answering_requests, find_checkpoint, snapshot_requests, write_lock
from ckpttool.train.requests import Requests
from tests.helpers import tree
from tests.train import small

pytestmark = pytest.mark.usefixtures("on_torch")


@pytest.fixture
def own(tmp_path):
    return small.make(tmp_path / "private name", lr=1e-5)


def test_a_model_remembers_its_data_outside_its_folder(ckpt, own, tmp_path, monkeypatch):
    monkeypatch.setenv("CKPT_FAMILY", small.FAMILY)
    monkeypatch.chdir(own.parent)
    ckpt("resume-train", "model", "--data", "data.npz", "--dry-run")
    assert "--data FILE.npz" in ckpt("resume-train", "model", "--steps", 1, code=2).err
    first = ckpt("resume-train", "model", "--data", "data.npz", "--steps", 1, "--output", "m.safetensors")
    assert "last run" not in first.err

    monkeypatch.chdir(tmp_path)
    for path in (own, own.with_name("m.safetensors")):
        assert f"last run: `--data '{own.parent}/data.npz'`" in ckpt("resume-train", path, "--steps", 1).err
    assert not any(b"data.npz" in path.read_bytes() for path in own.parent.rglob("*") if path.is_file())
    ckpt("resume-train", shutil.copytree(own, "shared"), "--steps", 1, code=2)

    (own.parent / "data.npz").rename("moved.npz")
    assert "data.npz" in ckpt("resume-train", own, "--steps", 1, code=2).err.splitlines()[-1]
    ckpt("resume-train", own, "--data", "moved.npz", "--steps", 1)
    assert "moved.npz" in ckpt("resume-train", own, "--steps", 1).err


def test_data_is_remembered_for_a_model_and_not_for_its_place(own, tmp_path):
    def remembered():
        return Session(own, family=small.FAMILY)._data[2]

    data, other = own.parent / "data.npz", small.make(tmp_path / "other", scale=2, lr=1e-5)
    first = small.session(own).train(steps=1).kept
    small.session(own, options={"batch_size": 4}).train(steps=1)
    Session(own, family=small.FAMILY, data=other.parent / "data.npz").train(steps=1, output=tmp_path / "branch")
    assert remembered() == data
    restore(own, first)
    assert remembered() == data

    small.session(other).train(steps=1)
    shutil.copytree(other, own, dirs_exist_ok=True)
    with pytest.raises(InputError, match=r"not the model that last trained here.*--data .*private name"):
        remembered()


class Twin(small.Small):
    pass


def test_the_family_variable_yields_to_the_flag_and_to_a_built_in_family(ckpt, own, model, monkeypatch):
    assert "CKPT_FAMILY" in ckpt("edit", own, "--set", "lr=0.1", code=2).err
    monkeypatch.setenv("CKPT_FAMILY", small.FAMILY)
    ckpt("edit", own, "--set", "lr=0.1")
    ckpt("inspect", own)
    assert "conv" in ckpt("inspect", own, "--graph").out
    monkeypatch.setenv("CKPT_FAMILY", "no.such:Family")
    ckpt("edit", own, "--set", "lr=0.2", "--family", small.FAMILY)
    ckpt("edit", model, "--set", "batch_size=4")
    assert "no.such" in ckpt("edit", own, "--set", "lr=0.3", code=2).err
    monkeypatch.setenv("CKPT_FAMILY", f"{__name__}:Twin")
    assert "is Small, but CKPT_FAMILY names Twin" in ckpt("edit", own, "--set", "lr=0.3", code=2).err


def test_reading_commands_work_during_a_run(ckpt, own, tmp_path, monkeypatch):
    monkeypatch.setenv("CKPT_FAMILY", small.FAMILY)
    data = own.parent / "data.npz"

    class Reading(Observer):
        def saved(self, iteration):
            if iteration != 2:
                return
            before = tree(own)
            for words in (["inspect"], ["verify"], ["log"], ["ls"], ["diff", own], ["prune"], ["repair"]):
                ckpt(words[0], own, *words[1:])
            assert json.loads(ckpt("eval", own, "--data", data, "--json").out)
            ckpt("convert", own, tmp_path / "copy.safetensors")
            ckpt("average", own, f"{own}@1", "--output", tmp_path / "mean")
            ckpt("resume-train", own, "--dry-run")
            assert tree(own) == before
            with pytest.raises(InputError, match="another ckpt command"):  # it would wait for itself
                snapshot(own)

    small.session(own).train(until=3, save_every=1, background=False, observer=Reading())
    assert open_checkpoint(tmp_path / "copy.safetensors").iteration == 2


@pytest.fixture
def run(own, monkeypatch):
    """Stands in for a run that holds the lock. Gives its queue of requests, once a `snapshot` is waiting in it."""
    monkeypatch.setattr(snapshot_requests, "_POLL_SECONDS", 0.01)
    location, requests, arrived = find_checkpoint(own, None), Requests(), threading.Event()

    def take(label):
        future = requests.add(label)
        arrived.set()
        return future

    def ask(then):
        with ThreadPoolExecutor() as pool:
            with write_lock(location), answering_requests(location, take):
                asking = pool.submit(snapshot, own, label="é")
                assert arrived.wait(60)
                then(requests)
            return asking.result(60)

    return ask


def test_a_snapshot_that_the_run_refuses_says_why(run):
    with pytest.raises(WorkError, match=r"took no snapshot\. It may be collapsing"):
        run(lambda requests: requests.refuse_waiting("It may be collapsing."))


def test_a_snapshot_is_taken_of_the_files_if_the_run_ends_first(run, own):
    assert [run(lambda requests: None)] == history(own)
    assert history(own)[0].label == "é"


def test_a_run_that_is_paused_or_was_killed_does_not_hang_a_snapshot(own, monkeypatch):
    monkeypatch.setattr(snapshot_requests, "_PATIENCE_SECONDS", 0)
    with write_lock(location := find_checkpoint(own, None)):
        location.prefix.requests.mkdir()
        with pytest.raises(WorkError, match="does not answer"):
            snapshot(own)
        assert not any(location.prefix.requests.iterdir())
    snapshot(own)
    assert not location.prefix.requests.exists()
