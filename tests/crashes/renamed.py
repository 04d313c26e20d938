"""A rename in a folder writes two models, so it promises less than one commit does."""

from ckpttool.store.recovery import recover
from ckpttool.store.site import Site
from tests.crashes.commands import FOLDER, RENAME
from tests.crashes.proof import State
from tests.crashes.simulated_disk import SimulatedDisk, without_syncs
from tests.crashes.trial import Trial


def prove_rename(scratch, is_ignored=lambda: False, faults=()):
    trial = Trial(RENAME, scratch, is_ignored)

    def states(root):
        return [State.at(root / FOLDER, stem) for stem in ("a_Fork", "b_Fork")]

    (old, _), (gone, new) = (states(trial.lay_out(trial.moments[at].after_kill())) for at in (0, -1))
    assert not gone.files
    assert [files for *_, files in new.history] == [old.files] * 2
    for image in trial.moments[-1].after_power_cuts():
        assert states(trial.lay_out(image)) == [gone, new], "done stays done"
    for image in trial.crashes(faults):
        found = states(root := trial.lay_out(image))
        assert [state.files for state in found] in ([old.files, {}], [old.files, new.files], [{}, new.files])
        assert any(state.files and old.history[0] in state.history for state in found)
        with without_syncs():
            for stem in ("a_Fork", "b_Fork"):
                recover(Site(root / FOLDER, stem))
        assert SimulatedDisk(root).after_kill() == image or states(root) == found
