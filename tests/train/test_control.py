"""Following and steering a run through its `RunControl`."""

import errno
import shutil
from itertools import count
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from ckpttool import InputError, Observer, Session, WorkError, history, init, open_checkpoint
from ckpttool.checkpoint import Table
from ckpttool.store import writer
from ckpttool.train import live_previews
from ckpttool.train.live_previews import Picture, SavedPreviews
from ckpttool.train.loss_history import LossHistory, Mark
from ckpttool.train.requests import Requests
from tests.collapses import scripted
from tests.helpers import FACE_PATHS, THOROUGH, exact, stored
from tests.train import small

pytestmark = pytest.mark.usefixtures("on_torch")


class Script(Observer):
    """Calls a function after each of some iterations, the first time that it is reached, and keeps the results."""

    def __init__(self, actions):
        self.actions, self.results = actions, {}

    def stepped(self, iteration, losses):
        if iteration in self.actions and iteration not in self.results:
            self.results[iteration] = self.actions[iteration]()


@pytest.fixture
def drawing_at_once(monkeypatch):
    monkeypatch.setattr(live_previews, "_REFRESH_SHARE", 1)
    monkeypatch.setattr(live_previews, "_NEW_SHARE", 1)


def decoded(png):
    return cv2.imdecode(np.frombuffer(png, "u1"), cv2.IMREAD_COLOR)


def cells(png, side=64):
    """The pictures of a labelled sheet, by row and column."""
    sheet, step = decoded(png)[25:, 12:], max(side, 128) + 4
    grid = sheet.reshape(len(sheet) // step, step, -1, step, 3).transpose(0, 2, 1, 3, 4)
    return grid[:, :, : step - 4 : (step - 4) // side, : step - 4 : (step - 4) // side].astype(int)


def test_requests_are_served_after_the_step_in_progress(tmp_path):
    session = small.session(model := small.make(tmp_path))
    control = session.control
    script = Script({3: control.save, 4: control.status, 5: lambda: control.snapshot("five"), 7: control.stop})
    assert control.status().state == "starting"
    outcome = session.train(until=101, observer=script, background=False)

    assert (script.results[3].result(0), outcome.iteration, outcome.saves) == (3, 7, 3)
    entry, during, after = script.results[5].result(0), script.results[4], control.status()
    assert (entry.label, entry.iteration, open_checkpoint(f"{model}@five").iteration) == ("five", 5, 5)
    assert (during.state, during.iteration, during.saved_iteration, during.device) == ("training", 4, 3, "cpu:0")
    assert during.seconds_left == pytest.approx(97 / during.steps_per_second)
    assert during.memory > 10**7
    assert (after.state, after.saved_iteration, after.snapshot, after.losses) == ("ended", 7, entry, outcome.losses)
    assert control.marks() == [Mark(3, "save"), Mark(5, "save"), Mark(7, "save")]
    assert control.saved_previews.iterations() == [3, 5, 7]
    with pytest.raises(WorkError, match="has ended"):
        control.save().result(0)
    assert session.train(steps=2).steps == 2  # the request to stop is spent


def test_a_snapshot_before_the_first_step_or_at_the_last_is_taken(tmp_path):
    session = small.session(model := small.make(tmp_path))
    first, script = session.control.snapshot(), Script({3: session.control.snapshot})
    session.train(until=3, observer=script, background=False)
    assert (first.result(0).iteration, script.results[3].result(0).iteration) == (1, 3)
    assert [entry.reason for entry in history(model)] == ["snapshot", "replaced", "snapshot"]


def test_a_failed_snapshot_or_preview_does_not_end_the_run(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(writer, "draft_copy", fail)
    monkeypatch.setattr(live_previews, "run_model", fail)
    session = small.session(small.make(tmp_path))
    requests = [session.control.snapshot(), session.control.previews.request()]
    assert session.train(steps=3).steps == 3
    for request in requests:
        with pytest.raises(WorkError, match="No space left"):
            request.result(0)


def test_a_preview_that_keeps_failing_gets_no_more_time_than_one_that_works(monkeypatch):
    clock = SimpleNamespace(now=0)

    def fail(*_):
        clock.now += 1
        raise MemoryError

    monkeypatch.setattr(live_previews, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(live_previews.LivePreviews, "_draw", fail)
    previews = live_previews.LivePreviews(SimpleNamespace(preview_views=lambda: ["plain"]))
    for _ in range(steps := 1000):
        previews.request()
        previews.serve(SimpleNamespace(iteration=1))
        clock.now += 1
    assert (clock.now - steps) / clock.now == pytest.approx(0.015, abs=0.002)


def test_a_rollback_drops_the_previews_of_the_weights_that_it_undid(tmp_path, monkeypatch, drawing_at_once):
    monkeypatch.setattr(scripted.Scripted, "pushes", pushes := {60: 2})
    monkeypatch.setattr(live_previews.LivePreviews, "_draw", lambda *_: b"png")
    session = scripted.session(scripted.make(tmp_path))
    (previews := session.control.previews).views = ("plain", "masked")
    script = Script(
        {30: previews.request, 40: session.control.save, 65: lambda: previews.request("masked"), 70: pushes.clear}
    )
    session.train(until=190, on_collapse="rollback", observer=script, background=False)
    assert script.results[65].result(0).iteration == 65
    assert (previews.newest(), previews.newest("masked")) == (Picture(30, b"png"), None)


def test_a_request_neither_ends_a_run_on_a_full_disk_nor_takes_the_room_of_its_next_save(tmp_path, monkeypatch):
    session, disk = small.session(model := small.make(tmp_path)), SimpleNamespace(total=1, free=0)
    size = sum(path.stat().st_size for path in model.rglob("*") if path.is_file())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    script = Script(
        {2: session.control.save, 3: lambda: setattr(disk, "free", 1.8 * size), 4: session.control.snapshot}
    )
    assert session.train(until=6, observer=script, background=False).saves == 2
    assert "no room for a save" in str(script.results[2].exception(0))
    assert "No snapshot was taken" in str(script.results[4].exception(0))
    assert [each.reason for each in history(model)] == ["training", "replaced"]


def test_a_failed_save_fails_its_request_and_the_run(tmp_path, monkeypatch):
    session = small.session(small.make(tmp_path))
    monkeypatch.setattr(writer.Writer, "save", lambda *_, **__: 1 / 0)
    with pytest.raises(WorkError):
        session.train(observer=(script := Script({2: session.control.save})))
    assert "not saved" in str(script.results[2].exception(0))
    assert (session.control.status().state, "not saved" in session.control.status().error) == ("failed", True)


def test_a_collapse_holds_a_save_back_and_the_control_outlives_the_rollback(tmp_path, monkeypatch):
    monkeypatch.setattr(scripted.Scripted, "pushes", pushes := {60: 2})
    session = scripted.session(scripted.make(tmp_path))
    control, samples = session.control, session._live.preview_batch
    script = Script({40: control.save, 65: control.snapshot, 70: pushes.clear, 180: control.save, 190: control.stop})
    with control.collecting_warnings():
        session.train(on_collapse="rollback", observer=script, background=False)
    assert "may be collapsing" in str(script.results[65].exception(0))
    assert script.results[180].result(0) == 180
    assert control.marks() == [Mark(40, "save"), Mark(61, "collapse"), Mark(180, "save"), Mark(190, "save")]
    assert "Going back to iteration 40" in control.status().warnings[-1]
    assert control.history().rows(1, 190)[:, 0].max() < 1.3
    assert control.previews.views == ()
    assert session._live.preview_batch is samples


def test_the_history_is_whole_at_every_step_and_marks_changes(tmp_path):
    small.session(model := small.make(tmp_path, lr=1e-4)).train(until=5)
    session = small.session(model, options={"batch_size": 4})
    script = Script(dict.fromkeys((6, 9, 290), session.control.history))
    session.train(until=300, save_every=280, observer=script)
    losses = open_checkpoint(model).loss_history.values
    for last, seen in script.results.items():
        assert (seen.names, seen.first, seen.last) == (("loss",), 2, last)
        np.testing.assert_array_equal(seen.rows(0, 1000), losses[: last - 1])
        np.testing.assert_array_equal(seen.rows(4, 6), losses[2:5])
    assert Mark(6, "change") in session.control.marks()


def test_older_rows_get_the_columns_of_today():
    narrow, wide = (LossHistory(("a", "b"), 2, Table(np.ones((1, n))), np.zeros((1, 2))) for n in (1, 3))
    np.testing.assert_array_equal(narrow.rows(1, 2), [[1, np.nan], [0, 0]])
    np.testing.assert_array_equal(wide.rows(1, 2), [[1, 1], [0, 0]])


@pytest.mark.usefixtures("drawing_at_once")
@pytest.mark.parametrize("family", ["small", *(["faces"] if THOROUGH else [])])
def test_a_watched_run_gives_the_same_bits(tmp_path, copy_of, engine, family):
    def trained(name, watch):
        if family == "small":
            session = small.session(model := small.make(tmp_path / name))
        else:
            session = Session(model := copy_of("amp", name), **FACE_PATHS, seed=1)
        control, numbers = session.control, count()

        def ask():
            view = control.previews.views[(number := next(numbers)) % len(control.previews.views)]
            return control.previews.request(view, number), control.snapshot() if number % 2 else control.save()

        script = Script(dict.fromkeys(range(session.iteration + 1, session.iteration + 6), ask) if watch else {})
        session.train(steps=6, observer=script)
        assert all(each.result(0) for pair in script.results.values() for each in pair)
        return exact(small.values(model)), stored(model)

    assert trained("watched", watch=True) == trained("alone", watch=False)


@pytest.mark.usefixtures("drawing_at_once")
def test_the_views_of_a_face_model(copy_of):
    session = Session(model := copy_of("amp"), **FACE_PATHS, options={"lr": 1e-30})
    previews = session.control.previews
    assert previews.views == ("plain", "masked", "warped", "morph")
    requests = [*map(previews.request, previews.views), previews.request(faces=7)]
    session.train(steps=5)
    plain, masked, warped, morph, others = (cells(each.result(0).png) for each in requests)
    saved = cells(next(model.glob("*_ckpt/preview.png")).read_bytes())

    assert plain.shape == (2, 5, 64, 64, 3)
    np.testing.assert_allclose(plain, saved, atol=1)
    assert (masked <= plain).all()
    assert (masked[:, 0, 0, 0] == 0).all()  # the corner is outside the face
    assert (warped[:, 0] != plain[:, 0]).any()
    assert (others[:, 0] != plain[:, 0]).any()
    np.testing.assert_allclose(morph[:, [0, 1, -1]], plain[:, 2:], atol=1)  # dst, its reconstruction, and the swap
    assert previews.newest("morph") == requests[3].result()


@pytest.mark.skipif(not THOROUGH, reason="XSeg has no small size")
def test_the_views_of_a_mask_model(tmp_path):
    init("XSeg", tmp_path / "model", options={"batch_size": 2})
    image, label = np.full((2, 256, 256, 3), 0.2), np.zeros((2, 256, 256, 1))
    label[:, :100] = 1
    np.savez(tmp_path / "data.npz", input=image, target=label)
    live = (session := Session(tmp_path / "model", data=tmp_path / "data.npz"))._live
    overlay = session.control.previews.request("overlay")
    session.control.previews.serve(live)
    labelled = cells(overlay.result(0).png, 256)[0, 1]
    np.testing.assert_allclose([labelled[0, 0], labelled[200, 0]], [[51, 51, 51], [26, 153, 26]], atol=1)


def test_drawing_takes_a_small_share_of_the_time_and_none_unless_asked(tmp_path, monkeypatch):
    session, clock, drawn = small.session(small.make(tmp_path)), [0.0], []

    def draw(*_):
        clock[0] += 1
        drawn.append(clock[0])
        return b"picture"

    previews = session.control.previews
    monkeypatch.setattr(live_previews, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    monkeypatch.setattr(previews, "_draw", draw)
    for is_asking in (False, True):
        assert not drawn
        for _ in range(1000):
            clock[0] += 1
            if is_asking:
                previews.request()
            previews.serve(session._live)
    assert 15 < len(drawn) < 25
    with pytest.raises(InputError, match="It has plain"):
        previews.request("masked")


def test_the_previews_of_saves_are_thinned_out_evenly():
    saved = SavedPreviews()
    for iteration in range(1000):
        saved.add(Picture(iteration, b"%d" % iteration))
    kept = saved.iterations()
    assert (len(kept), kept[0], saved.png(999), saved.png(1000)) == (64, 0, b"999", None)
    assert np.diff(kept).max() <= 2.5 * 1000 / 64
    saved.add(Picture(500, b"after a rollback"))
    assert saved.iterations()[-1] == 500


def test_equal_requests_share_a_future_and_the_queue_is_bounded():
    requests = Requests()
    futures = [requests.add(number) for number in range(17)]
    assert requests.add(0) is futures[0]
    assert not futures[0].cancel()
    assert "Too many" in str(futures[-1].exception(0))
