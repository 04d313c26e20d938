"""The crash proofs of the commands that `Proof` does not fit."""

from tests.crashes.commands import EXPORT, PREDICT, REPORT
from tests.crashes.renamed import prove_rename
from tests.crashes.trial import ERRORS, Trial
from tests.helpers import THOROUGH


def test_a_stopped_rename_leaves_the_whole_model_and_its_history_under_one_name(tmp_path):
    prove_rename(tmp_path, faults=ERRORS if THOROUGH else ())


def test_a_stopped_report_leaves_the_old_page_or_a_whole_new_one(tmp_path):
    trial = Trial(REPORT, tmp_path)
    before = {path: data for path, data, _ in trial.moments[0].after_kill()}
    lasting = trial.moments[-1].after_power_cuts()
    for image in trial.crashes(ERRORS):
        files = {path: data for path, data, _ in image if not path.startswith(".ckpt-")}
        page = files[REPORT.writes]
        assert page.rstrip().endswith(b"</html>") or (page == b"old" and image not in lasting)
        assert files == before | {REPORT.writes: page}


def test_a_stopped_prediction_leaves_no_folder_or_the_whole_one(tmp_path):
    trial = Trial(PREDICT, tmp_path)
    before, after = ({path: data for path, data, _ in trial.moments[at].after_kill()} for at in (0, -1))
    assert len([path for path in after if path.endswith(".png")]) == 4
    for image in trial.crashes([]):
        assert {path: data for path, data, _ in image if not path.startswith(".ckpt-")} in (before, after)


def test_a_stopped_export_leaves_the_old_file_or_the_whole_new_one(tmp_path):
    trial = Trial(EXPORT, tmp_path)
    before, after = ({path: data for path, data, _ in trial.moments[at].after_kill()} for at in (0, -1))
    assert after == before | {EXPORT.writes: after[EXPORT.writes]} != before
    for image in trial.crashes(ERRORS):
        assert {path: data for path, data, _ in image if not path.startswith(".ckpt-")} in (before, after)
