"""A rename in a folder writes two models, and a report writes none."""

from ckpttool.store.recovery import recover
from ckpttool.store.site import Site
from tests.crashes.commands import FOLDER, RENAME, REPORT
from tests.crashes.proof import State
from tests.crashes.simulated_disk import SimulatedDisk, without_syncs
from tests.crashes.trial import Trial


def all_images(trial):
    failed = (root for fault in ("error", "full disk") for _, root in trial.faults(fault))
    return dict.fromkeys([*trial.crashes(), *(SimulatedDisk(root).after_kill() for root in failed)])


def test_a_stopped_rename_leaves_the_whole_model_and_its_history_under_one_name_or_both(tmp_path):
    trial = Trial(RENAME, tmp_path)

    def states(root):
        return [State.at(root / FOLDER, stem) for stem in ("a_Fork", "b_Fork")]

    (old, _), (gone, new) = (states(trial.lay_out(trial.moments[at].after_kill())) for at in (0, -1))
    assert not gone.files
    assert [files for *_, files in new.history] == [old.files] * 2
    for image in trial.moments[-1].after_power_cuts():
        assert states(trial.lay_out(image)) == [gone, new], "done stays done"
    for image in all_images(trial):
        found = states(root := trial.lay_out(image))
        assert [state.files for state in found] in ([old.files, {}], [old.files, new.files], [{}, new.files])
        assert any(state.files and old.history[0] in state.history for state in found)
        with without_syncs():
            for stem in ("a_Fork", "b_Fork"):
                recover(Site(root / FOLDER, stem))
        assert states(root) == found


def test_a_stopped_report_leaves_the_old_page_or_a_whole_new_one(tmp_path):
    trial = Trial(REPORT, tmp_path)
    before = {path: data for path, data, _ in trial.moments[0].after_kill()}
    lasting = trial.moments[-1].after_power_cuts()
    for image in all_images(trial):
        files = {path: data for path, data, _ in image if not path.startswith(".ckpt-")}
        page = files[REPORT.writes]
        assert page.rstrip().endswith(b"</html>") or (page == b"old" and image not in lasting)
        assert files == before | {REPORT.writes: page}
