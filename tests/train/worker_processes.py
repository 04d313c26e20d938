"""Watching a pair of worker processes, on either engine."""

import pytest

from ckpttool import open_checkpoint, verify

PATIENCE = 300


def wait_for(process, start):
    lines = []
    for line in process.stderr:
        if line.startswith(start):
            return
        lines.append(line)
    pytest.fail("".join(lines))


def assert_killing_one_ends_the_other(processes, victim, model):
    """The workers must be training `model` with `--save-every 5`."""
    wait_for(processes[0], "Saved at")
    processes[victim].kill()
    _, error = processes[1 - victim].communicate(timeout=PATIENCE)
    assert processes[1 - victim].returncode == 3, error
    assert "A worker failed" in error
    assert "Traceback" not in error
    assert verify(model).ok
    assert open_checkpoint(model).parts["opt"].step % 5 == 0
