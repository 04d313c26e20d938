"""The crash proof of `prune --run`, which deletes checkpoints and so has no old state to go back to."""

from ckpttool import list_checkpoints, prune_run
from tests.crashes.simulated_disk import SimulatedDisk, lay_out
from tests.helpers import tree
from tests.runs.folders import aged


def prove_deletion(make_run, scratch, is_ignored=lambda: False):
    """Check that a kill or a power cut leaves nothing half that looks whole, and that pruning again finishes it."""
    run = make_run(scratch / "run")
    before, simulated, images = _loadable(run), SimulatedDisk(run), {}
    with simulated.following(
        run, lambda: images.update(dict.fromkeys([simulated.after_kill(), *simulated.after_power_cuts()])), is_ignored
    ):
        prune_run(run, keep_last=1, apply=True)
    after = _loadable(run)
    assert len(images) > 3 > len(before) > len(after) > 0
    for number, image in enumerate(images):
        folder = lay_out(image, scratch / f"run{number}")
        left = _loadable(folder)
        assert after.items() <= left.items() <= before.items()
        # Other programs go by a folder's name, or by an index.
        assert left.keys() == {path for path in before if (folder / path).exists() or any(folder.glob(f"{path}.index"))}
        for state in folder.glob("checkpoint"):
            assert "m-1" not in state.read_text() or left == before
        aged(folder)
        prune_run(folder, keep_last=1, apply=True)
        assert {path: data for path, data in tree(folder).items() if path.suffix != ".tmp"} == tree(run)


def _loadable(folder):
    found = list_checkpoints(folder, verify=True).checkpoints
    return {each.path.relative_to(folder): each.nbytes for each in found if each.ok}
