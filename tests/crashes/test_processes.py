"""`kill -9` of a real `resume-train` process."""

import os
import random
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from ckpttool import open_checkpoint
from ckpttool.jobs.log import history
from tests.crashes import counter
from tests.crashes.commands import FOLDER
from tests.crashes.proof import LEFTOVERS
from tests.helpers import THOROUGH

KILLS = 20 if THOROUGH else 1
TRAIN = ["resume-train", FOLDER, *counter.FLAGS, "--save-every", "1", "--keep", "1"]


@contextmanager
def training():
    """Start a process that saves after every step, and so nearly all the time. Kill it at the end of the block."""
    command = [sys.executable, "-m", "ckpttool", *TRAIN]
    # Wait for a later iteration, not for a changed file: the process may first finish an interrupted save.
    old, deadline = open_checkpoint(FOLDER).iteration, time.monotonic() + 300
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}) as process:
        try:
            while open_checkpoint(FOLDER).iteration == old:
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            yield process
            assert process.poll() is None
        finally:
            process.kill()


@pytest.mark.skipif(sys.platform == "win32", reason="polling a file there would block its saves")
def test_training_survives_kill_9_and_keeps_a_second_writer_out(ckpt, here):
    counter.start(FOLDER)
    rng, steps = random.Random(0), 0
    for _ in range(KILLS):
        with training():
            assert "another ckpt command" in ckpt("edit", FOLDER, "--seed", 1, code=2).err
            ckpt("snapshot", FOLDER)  # which the run takes
            time.sleep(rng.uniform(0, 1))
        assert steps < (steps := counter.steps_in(FOLDER))
        ckpt("verify", FOLDER)
        assert all(counter.steps_in(entry.path) == entry.iteration - 1 for entry in history(FOLDER))
    ckpt("restore", FOLDER, "s1")
    assert [counter.steps_in(path) for path in (FOLDER, history(FOLDER)[0].path)] == [0, steps]
    assert not {*LEFTOVERS, "requests"} & {path.name for path in here.rglob("*")}
