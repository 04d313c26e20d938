import pytest

from ckpttool.cli import main
from ckpttool.jobs.snapshots import snapshot
from tests.crashes.commands import CASES
from tests.crashes.proof import FAULTS, Proof
from tests.helpers import tree

READERS = {
    "diff": "model model@s1",
    "inspect": "model --stats",
    "log": "model",
    "report": "model --output page.html",
    "verify": "model",
}
MADE_OF_OTHERS = {"demo"}


@pytest.fixture(scope="module", params=CASES)
def proof(request, tmp_path_factory):
    return Proof(CASES[request.param], tmp_path_factory.mktemp("proof"))


def test_a_kill_or_power_cut_at_any_step_leaves_the_old_state_or_the_new(proof):
    proof.crashes()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_at_any_step_leaves_the_old_state_or_the_new(proof, fault):
    proof.faults(fault)


def test_every_command_is_in_the_proof_or_only_reads():
    proven = {name.split()[0] for name in CASES}
    assert set(main.list_commands(None)) - MADE_OF_OTHERS - READERS.keys() == proven


@pytest.mark.parametrize("command", [name for name in main.list_commands(None) if name in READERS])
def test_a_command_that_only_reads_changes_no_model(ckpt, model, monkeypatch, command):
    monkeypatch.chdir(model.parent)
    snapshot(model)
    before = tree(model)
    ckpt(command, *READERS[command].split())
    assert tree(model) == before
