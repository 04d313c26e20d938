"""Saves in the background, the saves that are kept, and what a run reports."""

import errno
import json
import struct
import threading
from unittest.mock import Mock

import cv2
import pytest
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from ckpttool import InputError, Observer, WorkError, convert, open_checkpoint
from ckpttool.store import Writer
from ckpttool.store.transaction import commit, disk
from ckpttool.train import frozen_weights, saver
from ckpttool.train.trainer import Trainer
from tests.helpers import THOROUGH, exact, stored
from tests.train import small

pytestmark = pytest.mark.usefixtures("on_torch")


class At(Observer):
    def __init__(self, iteration, action):
        self.iteration, self.action = iteration, action

    def stepped(self, iteration, losses):
        if iteration == self.iteration:
            self.action()


@pytest.fixture
def gate(monkeypatch):
    """An event that background saves wait for before they write."""
    event, save = threading.Event(), Writer.save

    def held_back(*arguments, **options):
        assert threading.current_thread() is threading.main_thread() or event.wait(120)
        save(*arguments, **options)

    monkeypatch.setattr(Writer, "save", held_back)
    return event


def test_a_background_save_stores_the_state_of_its_iteration_while_training_goes_on(tmp_path, gate, engine):
    model, previews = small.make(tmp_path / "model", ema_decay=0.5), []
    observer = At(7, gate.set)
    observer.saved = lambda _: previews.append(next(model.glob("*_ckpt/preview.png")).read_bytes())
    small.session(model).train(steps=6, save_every=3, observer=observer)

    blocking = small.make(tmp_path / "blocking", ema_decay=0.5)
    small.session(blocking).train(steps=3)
    assert exact(small.values(f"{model}@4")) == exact(small.values(blocking))
    assert previews[0] == next(blocking.glob("*_ckpt/preview.png")).read_bytes() != previews[1]
    small.session(blocking).train(steps=3)
    assert stored(model) == stored(blocking)


def test_on_a_cpu_an_update_waits_until_the_save_has_read_most_weights(tmp_path, monkeypatch, gate):
    def open_gate_and_wait(frozen):
        unread.append(sum(bool(weight.shape) for weight in frozen.values.copy()))
        gate.set()
        wait(frozen)
        unread.append(sum(bool(weight.shape) for weight in frozen.values.copy()))

    unread, wait = [], frozen_weights.FrozenModel.wait_until_mostly_read
    monkeypatch.setattr(frozen_weights, "MAX_COPIED_BYTES", 0)
    monkeypatch.setattr(frozen_weights.FrozenModel, "wait_until_mostly_read", open_gate_and_wait)
    small.session(small.make(tmp_path)).train(steps=3, save_every=2)
    before, after = unread
    assert before > 0 == after


def test_an_update_does_not_wait_for_a_save_that_failed(tmp_path, monkeypatch):
    monkeypatch.setattr(frozen_weights, "MAX_COPIED_BYTES", 0)
    model = small.make(tmp_path)
    monkeypatch.setattr(Writer, "save", Mock(side_effect=MemoryError))
    with pytest.raises(WorkError, match="not saved"):
        small.session(model).train(save_every=2)


@pytest.mark.parametrize("shard_size", [None, 200])
def test_safetensors_are_saved_in_the_background_too(tmp_path, shard_size, engine):
    model = small.make(tmp_path, ema_decay=0.5, ema_debias=True)
    path = convert(model, tmp_path / "m.safetensors", max_shard_size=shard_size).path
    small.session(path).train(steps=3, save_every=2)
    small.session(model).train(steps=2)
    assert exact(small.values(f"{path}@3")) == exact(small.values(model))


def test_a_save_in_flight_finishes_when_the_run_fails(tmp_path, gate):
    def fail():
        threading.Timer(0.2, gate.set).start()
        raise KeyboardInterrupt

    model = small.make(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        small.session(model).train(save_every=3, observer=At(5, fail))
    assert open_checkpoint(model).iteration == 4


def test_any_error_between_two_steps_leaves_them_saved(tmp_path):
    model = small.make(tmp_path)
    with pytest.raises(MemoryError):
        small.session(model).train(observer=At(3, Mock(side_effect=MemoryError)))
    assert open_checkpoint(model).iteration == 3


def test_a_failed_save_stops_an_endless_run(ckpt, tmp_path, monkeypatch):
    def no_space(stream, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = stored(model := small.make(tmp_path))
    monkeypatch.setattr(disk, "write", no_space)
    assert "Free some space" in ckpt("resume-train", *small.flags(model), "--save-every", 2, code=3).err
    assert stored(model) == before


def test_a_save_that_fails_in_any_way_is_reported_as_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(saver, "has_room_for", lambda _: False)
    before = stored(model := small.make(tmp_path))
    monkeypatch.setattr(disk, "write", Mock(side_effect=MemoryError))
    with pytest.raises(WorkError, match=r"not saved.*MemoryError"):
        small.session(model).train(save_every=2)
    assert stored(model) == before


def test_a_layer_of_two_networks_is_saved_in_the_background(tmp_path, monkeypatch, engine):
    def build_with_twin(self):
        build(self)
        twin = small.Module(name="twin")
        twin.conv = self.net.conv
        self.add(twin)

    build = small.Small.build
    monkeypatch.setattr(small.Small, "build", build_with_twin)
    small.session(model := small.make(tmp_path)).train(steps=2, save_every=1)
    saved = small.values(f"{model}@2")
    assert saved["twin/conv/weight:0"].tobytes() == saved["net/conv/weight:0"].tobytes()


@pytest.mark.parametrize("source", ["model", "m.safetensors"])
@pytest.mark.parametrize("output", ["o.npy", "o.h5", "o.zip"])
def test_an_output_that_cannot_hold_the_model_is_refused_before_any_step(ckpt, tmp_path, source, output):
    convert(small.make(tmp_path), tmp_path / "m.safetensors")
    error = ckpt("resume-train", *small.flags(tmp_path / source), "--output", tmp_path / output, code=2).err
    assert "Give a folder" in error
    assert not (tmp_path / output).exists()


def test_without_room_for_a_copy_training_waits_for_the_save(tmp_path, monkeypatch, engine):
    monkeypatch.setattr(saver, "has_room_for", lambda _: False)
    model, seen = small.make(tmp_path), []
    small.session(model).train(
        steps=3, save_every=2, observer=At(4, lambda: seen.append(open_checkpoint(model).iteration))
    )
    assert seen == [3]


def test_a_broken_preview_does_not_prevent_the_save(ckpt, tmp_path, monkeypatch, engine):
    monkeypatch.setattr(small.Small, "preview", lambda self, inputs: 1 / 0)
    model = small.make(tmp_path)
    assert "no preview" in ckpt("resume-train", *small.flags(model), "--steps", 2).err
    assert open_checkpoint(model).iteration == 3


@pytest.mark.parametrize(("keep", "kept"), [([], [5, 4, 1]), (["--keep", 0], [1]), (["--keep", 3], [5, 4, 3, 1])])
def test_keep_limits_the_earlier_saves(ckpt, tmp_path, keep, kept):
    model = small.make(tmp_path)
    ckpt("resume-train", *small.flags(model), "--steps", 5, "--save-every", 1, *keep)
    assert [entry["iteration"] for entry in json.loads(ckpt("log", model, "--json").out)["entries"]] == kept


def test_an_entry_of_the_history_trains_on_only_to_an_output(ckpt, tmp_path):
    model = small.make(tmp_path)
    ckpt("resume-train", *small.flags(model), "--steps", 2)
    command = ["resume-train", f"{model}@1", *small.flags(model)[1:], "--steps", 2]
    assert "can only be read" in ckpt(*command, code=2).err
    ckpt(*command, "--output", tmp_path / "again")
    assert stored(tmp_path / "again") == stored(model)


def test_the_json_of_a_run_and_of_a_dry_run(ckpt, tmp_path, engine):
    model = small.make(tmp_path)
    dry = json.loads(ckpt("resume-train", *small.flags(model), "--dry-run", "--json").out)
    done = json.loads(ckpt("resume-train", *small.flags(model), "--steps", 1, "--json").out)
    assert (done["path"], done["steps"], done["iteration"], done["saves"]) == (str(model), 1, 2, 1)
    assert dry.keys() == done.keys()
    assert done["losses"] == {"loss": open_checkpoint(model).loss_history.values[-1, 0]} == pytest.approx(dry["losses"])


def events(folder):
    for path in sorted(folder.iterdir()):
        data = path.read_bytes()
        while data:
            [size] = struct.unpack("<Q", data[:8])
            yield Event.FromString(data[12 : 12 + size])
            data = data[16 + size :]


def test_tensorboard_carries_on_the_same_curve(ckpt, tmp_path):
    model = small.make(tmp_path, decay="exponential", decay_rate=0.5, decay_steps=1)
    for steps in (3, 2):
        ckpt("resume-train", *small.flags(model), "--steps", steps, "--tensorboard", tmp_path / "logs")
    logged = list(events(tmp_path / "logs"))

    def curve(tag):
        return {event.step: value.simple_value for event in logged for value in event.summary.value if value.tag == tag}

    assert curve("loss/loss") == pytest.approx(dict(enumerate(open_checkpoint(model).loss_history.values[-5:, 0], 2)))
    assert curve("rate/opt") == pytest.approx({2 + n: 0.01 * 0.5**n for n in range(5)})
    assert list(curve("preview")) == [4, 6]
    assert [event.step for event in logged if event.session_log.status == SessionLog.START] == [2, 5]
    image, png = logged[-1].summary.value[0].image, next(model.glob("*_ckpt/preview.png"))
    assert (image.height, image.width) == cv2.imread(str(png)).shape[:2]
    assert image.encoded_image_string == png.read_bytes()


def test_a_log_that_cannot_be_written_does_not_stop_training(ckpt, tmp_path, monkeypatch):
    def fill_up(self, event):
        if event.step > 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(EventsWriter, "write_event", fill_up)
    model = small.make(tmp_path)
    error = ckpt("resume-train", *small.flags(model), "--steps", 4, "--tensorboard", tmp_path / "logs").err
    assert error.count("No space left") == 1
    assert open_checkpoint(model).iteration == 5


@pytest.mark.skipif(not THOROUGH, reason="TensorFlow retries for ten seconds; test_gpu_notices.py simulates the error")
def test_running_out_of_memory_says_what_to_try(tmp_path, monkeypatch, engine):
    def greedy(self, inputs, random):
        loss = small.ops.sum(random.normal("all", (2**25, 2**25))) * self.net(inputs["image"])
        return small.Objective(loss, {"loss": loss})

    monkeypatch.setattr(small.Small, "objective", greedy)
    with pytest.raises(WorkError, match=r"out of memory.*--accumulate 2, --precision mixed"):
        small.session(small.make(tmp_path)).train(steps=1)


def test_the_first_run_after_a_kill_during_a_commit(ckpt, tmp_path, monkeypatch):
    model = small.make(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(WorkError):
        patch.setattr(commit, "apply", Mock(side_effect=OSError(errno.EIO, "gone")))
        small.session(model).train(steps=1)
    assert list(model.glob("*_ckpt/commit.json"))
    ckpt("resume-train", *small.flags(model), "--steps", 1)
    assert open_checkpoint(model).iteration == 3


@pytest.mark.parametrize(
    ("cause", "error"), [(KeyboardInterrupt, KeyboardInterrupt), (OSError, OSError), (InputError("Bad."), WorkError)]
)
def test_an_interrupted_step_is_never_saved(tmp_path, monkeypatch, cause, error):
    session = small.session(model := small.make(tmp_path))
    with pytest.raises(error):
        session.train(observer=At(2, lambda: monkeypatch.setattr(Trainer, "step", Mock(side_effect=cause))))
    assert open_checkpoint(model).iteration == 1
    with pytest.raises(InputError, match="broke off"):
        session.train(steps=0)


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "usage"),
    [("0::/job/task", "job", "memory.max", "anon"), ("4:memory:/a", "memory", "memory.limit_in_bytes", "total_rss")],
)
def test_a_control_groups_limit_counts(tmp_path, monkeypatch, membership, folder, limit, usage):
    (tmp_path / folder).mkdir()
    for name, text in {"own": membership, f"{folder}/{limit}": "1000", f"{folder}/memory.stat": f"{usage} 400"}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(saver, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(saver, "_CGROUP_ROOT", tmp_path)
    assert [saver.has_room_for(nbytes) for nbytes in (399, 401)] == [True, False]
