"""The crash proof for each writing command, and a check that no command is left out."""

import shutil

import pytest

from ckpttool.cli import main
from ckpttool.jobs.snapshot import snapshot
from tests.crashes.commands import CASES, EXPORT, PREDICT, REPORT
from tests.crashes.proof import Proof
from tests.crashes.trial import FAULTS
from tests.helpers import THOROUGH, tree
from tests.paths import FACES

READERS = {"diff": "model model@s1", "inspect": "model --stats", "log": "model", "ls": "--verify", "verify": "model"}
READERS["eval"] = "model@s1 --src src --dst src --samples 1 --engine torch"
OTHERS = {"demo", "devices"}  # `demo` only runs other commands, and `devices` takes no path


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_kill_power_cut_or_fault_at_any_step_leaves_the_old_state_or_the_new(tmp_path, case):
    proof = Proof(case, tmp_path)
    proof.crashes()
    for fault in FAULTS if THOROUGH else case.faults:
        proof.faults(fault)


def test_every_command_is_in_the_proof_or_only_reads():
    proven = {name.split()[0] for name in (*CASES, REPORT.command, EXPORT.command, PREDICT.command)}
    assert set(main.list_commands(None)) - OTHERS - READERS.keys() == proven


@pytest.mark.parametrize("command", READERS)
def test_a_command_that_only_reads_changes_nothing(ckpt, model, monkeypatch, command):
    monkeypatch.chdir(model.parent)
    snapshot(model)
    shutil.copytree(FACES / "src", "src")
    before = tree(model.parent)
    ckpt(command, *READERS[command].split())
    assert tree(model.parent) == before
