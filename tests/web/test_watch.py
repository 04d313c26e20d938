"""`watch` with a server, beside a stand-in for DeepFaceLab."""

import os
import shutil
from types import SimpleNamespace

import cv2
import numpy as np
import psutil
import pytest

from ckpttool import history, snapshot
from ckpttool.engines import choice
from ckpttool.jobs.watched_model import WatchedModel
from tests.helpers import editing, unpickle
from tests.history.models import deepfacelab_saves, iteration_in
from tests.web.serving import eventually, watching

CALM = [[0.2, 0.2]] * 100


def squares(response):
    """The pictures of a labelled preview of 64 pixels, by row and column."""
    assert response.status == 200, response.body
    sheet = cv2.imdecode(np.frombuffer(response.body, "u1"), cv2.IMREAD_COLOR)[25:, 12:]
    return sheet.reshape(len(sheet) // 132, 132, -1, 132, 3).transpose(0, 2, 1, 3, 4)[:, :, :128:2, :128:2] / 255


def saves_again(model, **changes):
    for path in model.glob("*.npy"):
        os.utime(path)
    with editing(model / "tiny_SAEHD_data.dat") as state:
        state |= changes


def test_previews_show_the_stored_faces_at_each_save(model):
    earlier = snapshot(model).iteration
    stored = [[np.concatenate([each, each, each[::-1]]) for each in side] for side in state_of(model)]
    saves_again(model, iter=30, sample_for_preview=stored)
    with watching(model, keep=1) as client:
        warped, target, mask, _ = stored[0]
        for view, faces, wanted in (("plain", 0, target), ("warped", 1, warped[4:]), ("masked", 0, target * mask)):
            drawn = squares(client.ask("GET", "/api/preview.png", view=view, faces=faces))
            np.testing.assert_allclose(drawn[:, 0], wanted[:4].clip(0, 1), atol=1 / 255)
        assert "no such preview" in client.json("GET", "preview.png", 400, faces=2)["error"]

        saves_again(model, iter=40)
        eventually(lambda: client.ask("GET", "/api/preview.png").headers["x-iteration"] == "40")
        assert eventually(lambda: len(saves := client.json("GET", "model")["saves"]) == 3 and saves) == [20, 30, 40]
        for iteration in (earlier, 30):  # the one is drawn from its copy now, and the other's copy is gone
            drawn = squares(client.ask("GET", "/api/saved.png", iteration=iteration))
            np.testing.assert_allclose(drawn[:, 0], target[:4], atol=1 / 255)
        assert not [each.path for each in psutil.Process().open_files() if str(model) in each.path]


def state_of(model):
    return unpickle(model / "tiny_SAEHD_data.dat")["sample_for_preview"]


@pytest.mark.parametrize("folder", ["amp", "saehd-df-gan"])
def test_every_view_is_drawn_also_without_stored_faces(copy_of, folder):
    model = copy_of(folder)
    if folder != "amp":
        saves_again(model, sample_for_preview=None)
    with watching(model) as client:
        client.ask("GET", "/api/preview.png")
        for view, headings in client.json("GET", "model")["views"].items():
            drawn = squares(client.ask("GET", "/api/preview.png", view=view))
            assert (drawn.shape[1], drawn[:, 0].std() > 0.05) == (len(headings), True)


def test_without_an_engine_all_but_the_preview_works(model, monkeypatch):
    monkeypatch.delenv("CKPT_ENGINE")
    monkeypatch.setattr(choice, "is_installed", lambda _name: False)
    with watching(model) as client:
        assert "neither is installed" in eventually(lambda: client.json("GET", "model")["no_preview"])
        assert "neither is installed" in client.json("GET", "preview.png", 409)["error"]
        assert client.json("GET", "curves")["last"] == 20
        assert client.json("POST", "snapshot", wait=100)["iteration"] == 20


def test_a_bad_save_is_shown_and_a_snapshot_keeps_the_last_good_one(tmp_path):
    with watching(deepfacelab_saves(tmp_path, 100, losses=CALM), keep=1) as client:
        assert "only watches" in client.json("POST", "save", 409)["error"]
        deepfacelab_saves(tmp_path, 150, losses=CALM + [[18.0, 18.0]] * 50)
        [warning] = eventually(lambda: client.json("GET", "run")["warnings"])
        assert "iteration 150 is bad" in warning
        status, marks = client.status(), client.json("GET", "curves")["marks"]
        assert (status["state"], status["iteration"], status["steps_per_second"] > 0) == ("watching", 150, True)
        assert [tuple(mark.values()) for mark in marks] == [(100, "save"), (101, "collapse"), (150, "save")]
        assert client.json("POST", "snapshot", label="good", wait=100) == {"done": True, "iteration": 100, "id": "s2"}

        deepfacelab_saves(tmp_path, 100, losses=[[0.1, 0.1]] * 100)  # as after a restore
        eventually(lambda: not client.json("GET", "run")["warnings"])
        assert client.json("GET", "curves")["marks"] == [{"iteration": 100, "kind": "save"}]
    assert [(each.reason, iteration_in(each.path)) for each in history(tmp_path)] == [("watch", 100), ("snapshot", 100)]


def test_a_snapshot_leaves_room_for_the_trainers_next_save(tmp_path, monkeypatch):
    with watching(deepfacelab_saves(tmp_path, 100, losses=CALM)) as client:
        [entry] = eventually(lambda: history(tmp_path))
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1, free=entry.nbytes + 1))
        assert "Free some space" in client.json("POST", "snapshot", 409, wait=100)["error"]


def test_the_command_exits_with_0_when_the_page_stops_it(ckpt, tmp_path, monkeypatch):
    monkeypatch.setattr(WatchedModel, "kept", lambda page, _entry: page.stop())
    result = ckpt("watch", deepfacelab_saves(tmp_path, 5), "--serve", 0, "--interval", 0.01)
    assert "http://127.0.0.1:" in result.err
    assert "Kept as" in result.out
