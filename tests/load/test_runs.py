"""A training run with other writers beside it, on a failing disk, and over many saves."""

import errno
import gc
import shutil
import threading
import time
import tracemalloc

import psutil
import pytest

from ckpttool import InputError, Observer, WorkError, history, open_checkpoint, snapshot, verify
from ckpttool.store.transaction import disk
from tests.helpers import THOROUGH
from tests.train import small


class At(Observer):
    """Calls `act` once the save of iteration 3 is on disk."""

    def __init__(self, act):
        self.act = act

    def saved(self, iteration):
        if iteration == 3:
            self.act()


def test_other_writers_are_refused_during_a_run(ckpt, tmp_path):
    model = small.make(tmp_path)
    snapshot(model)
    late = small.session(model)

    def interfere():
        for words in (
            ["resume-train", *small.flags(model), "--steps", 1],
            ["edit", model, "--seed", 5],
            ["edit", model, "--rename", "other"],
            ["prune", model, "--apply"],
            ["restore", model, "s1"],
            ["repair", model, "--apply"],
            ["convert", model, model, "--force"],
        ):
            assert "another ckpt command is writing this model" in ckpt(*words, code=2).err

    small.session(model).train(until=6, save_every=1, background=False, observer=At(interfere))
    with pytest.raises(InputError, match="changed while it was loaded"):
        late.train(steps=1)
    assert (open_checkpoint(model).iteration, verify(model).findings) == (6, [])
    assert [entry.iteration for entry in history(model)] == [5, 4, 1, 1]


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize(("fault", "advice"), [("full", "Free some"), ("error", "Check the disk"), ("gone", "")])
def test_a_destination_that_fails_ends_the_run_and_keeps_the_last_save(
    tmp_path, monkeypatch, fault, advice, background
):
    model, output = small.make(tmp_path), tmp_path / "mount" / "out"

    def write(stream, data, original=disk.write):
        if "data.dat" not in stream.name or not saved:
            return original(stream, data)
        if fault == "gone":
            shutil.move(tmp_path / "mount", tmp_path / "elsewhere")
            return original(stream, data)
        raise OSError(errno.ENOSPC if fault == "full" else errno.EIO, "failed")

    saved = []
    monkeypatch.setattr(disk, "write", write)
    with pytest.raises(WorkError, match=f"(?i)intact.*{advice}"):
        observer = At(lambda: saved.append(3))
        small.session(model).train(until=9, save_every=2, output=output, background=background, observer=observer)
    if fault == "gone":
        assert not (tmp_path / "mount").exists()
        output = tmp_path / "elsewhere" / "out"
    assert (open_checkpoint(output).iteration, verify(output).findings) == (3, [])


def test_memory_files_and_threads_stay_flat_over_many_saves(tmp_path):
    saves, process, samples = 2000 if THOROUGH else 40, psutil.Process(), []

    def open_files():
        """Take the least of several counts, because a thread opens the folder of snapshot requests now and then."""
        return min(time.sleep(0.02) or process.num_fds() for _ in range(5))

    class Sampler(Observer):
        def saved(self, iteration):
            if iteration in (saves // 4, saves):
                gc.collect()
                samples.append((open_files(), threading.active_count(), tracemalloc.get_traced_memory()[0]))

    session = small.session(small.make(tmp_path, lr=1e-4))
    session.train(steps=1)
    tracemalloc.start()
    try:
        outcome = session.train(until=saves + 2, save_every=1, observer=Sampler())
    finally:
        tracemalloc.stop()
    (files, threads, memory), (later_files, later_threads, later_memory) = samples
    assert (outcome.saves, later_files, later_threads) == (saves, files, threads)
    assert later_memory - memory < 100_000 + 50 * saves  # the loss history, and caches that are bounded
    assert len(history(tmp_path / "model")) == 4
