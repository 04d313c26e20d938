"""Every fsync in `store/` is necessary: with any one of them ignored, a crash proof fails."""

import inspect
import re
from functools import partial
from pathlib import Path

import pytest

from ckpttool import CkptError, store
from tests.crashes.commands import CASES
from tests.crashes.deleted import prove_deletion
from tests.crashes.overtaken import prove_recovery_when_overtaken
from tests.crashes.proof import Proof
from tests.crashes.renamed import prove_rename
from tests.runs.folders import tensorflow_run, trainer_run

STORE = Path(store.__file__).parent
SYNCS = [
    f"{path.name}:{number}"
    for path in sorted(STORE.rglob("*.py"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if re.match(r"\s+(disk\.)?sync(_folder)?\(", line) and path.name != "plain_files.py"  # which writes no model
]


def prove(name, checked, scratch, is_ignored):
    Proof(CASES[name], scratch, is_ignored, checked).crashes()


PROOFS = [
    partial(prove_deletion, lambda run: trainer_run(run, 1, 2)),
    partial(prove_deletion, lambda run: tensorflow_run(run, "m-1", "m-2")),
    *(partial(prove, name, {}) for name in ("prune", "init", "restore")),
    prove_recovery_when_overtaken,
    prove_rename,
    partial(prove, "prune a Trainer's folder of its optimizer", {}),
]


def calling_line():
    """Return the innermost line of `store/` on the stack."""
    frame = inspect.currentframe()
    while not (path := Path(frame.f_code.co_filename)).is_relative_to(STORE):
        frame = frame.f_back
    return f"{path.name}:{frame.f_lineno}"


def test_a_crash_while_an_overtaken_save_is_set_aside_loses_nothing(tmp_path):
    prove_recovery_when_overtaken(tmp_path)


@pytest.mark.parametrize("line", SYNCS)
def test_the_proof_fails_without_this_sync(tmp_path_factory, line):
    with pytest.raises((AssertionError, CkptError)):
        for proof in PROOFS:
            proof(tmp_path_factory.mktemp("proof"), lambda: calling_line() == line)
