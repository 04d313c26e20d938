"""Training goes on after a repair."""

import numpy as np
import pytest

from ckpttool import Session, open_checkpoint
from ckpttool.jobs.repair import repair
from ckpttool.jobs.verification import verify
from tests.health.damage import CASES
from tests.helpers import FACE_PATHS

# One for each code. Building a graph takes seconds.
RESUMED = [
    *("power cut, state", "full disk, optimizer", "not renamed", "state deleted", "MemoryError", "infinite slot"),
    *("collapsed", "lost block", "bit rot", "two models", "dropped tensor", "optimizer deleted"),
]


@pytest.mark.parametrize("name", RESUMED)
def test_one_more_step(backed_up, name):
    CASES[name].harm(backed_up)
    assert repair(backed_up, apply=True).ok
    Session(backed_up, **FACE_PATHS).train(steps=1)
    trained = open_checkpoint(backed_up)
    assert trained.iteration == CASES[name].iteration + 1
    assert np.isfinite(trained.loss_history.values[-1]).all()
    assert verify(backed_up).findings == []
