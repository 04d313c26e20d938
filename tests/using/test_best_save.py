import errno
import json
from pathlib import Path

import numpy as np
import pytest

import ckpttool
from ckpttool import Observer, Session, evaluate
from tests.helpers import stored, tree
from tests.train import small
from tests.using import line

FLAGS = ("--family", line.FAMILY, "--data", "train.npz", "--eval-data", "test.npz")


def session(held_out="test.npz", **choices):
    return Session("line", family=line.FAMILY, data="train.npz", eval_data=held_out, **choices)


def best_entries(path="line"):
    return [(entry.iteration, entry.label) for entry in ckpttool.history(path) if entry.reason == "best"]


def own_files(folder):
    return {path: data for path, data in tree(folder).items() if "history" not in path.parts}


@pytest.mark.parametrize("background", [True, False])
def test_each_save_is_scored_and_the_best_outlasts_rotation_pruning_and_later_runs(background):
    line.make()
    outcome = session().train(steps=20, save_every=4, keep=0, background=background)
    steps = [0, 4, 8, 12, 16, 20]
    assert [each.iteration - 1 for each in outcome.scores] == steps
    assert [each.score for each in outcome.scores] == pytest.approx(list(map(line.score_after, steps)), abs=1e-5)
    assert [each.is_best for each in outcome.scores] == [True] * 4 + [False] * 2

    ckpttool.snapshot("line")
    ckpttool.prune("line", apply=True)
    later = session().train(steps=8, save_every=4, background=background)
    assert not any(each.is_best for each in later.scores)
    assert later.best == outcome.best
    assert best_entries() == [(13, "best")]
    assert evaluate("line@best", family=line.FAMILY, data="test.npz").results[0].score == outcome.best.score
    assert ckpttool.verify("line@best").ok


def test_a_later_run_can_beat_it_and_other_data_has_a_best_of_its_own(ckpt):
    line.make()
    ckpt("resume-train", "line", *FLAGS, "--steps", 4)
    result = ckpt("resume-train", "line", *FLAGS, "--steps", 8)
    assert f"Held-out score at iteration 13: {line.score_after(12):.4f}" in result.err
    assert "The best save, of iteration 13" in result.out
    assert best_entries() == [(13, "best")]
    np.savez("steep.npz", x=line.X, y=3 * line.X)
    assert session("steep.npz").train(steps=2).best.score == pytest.approx(line.score_after(14, 3), rel=1e-5)
    assert best_entries() == [(15, "best"), (13, "best")]


def test_the_first_state_counts_only_if_the_destination_has_its_weights(ckpt):
    line.make()
    np.savez("test.npz", x=line.X, y=0 * line.X)
    done = json.loads(ckpt("resume-train", "line", *FLAGS, "--steps", 2, "--output", "m.safetensors", "--json").out)
    assert (done["scores"][0]["score"], done["best"]["iteration"], best_entries()) == (0, 3, [])
    assert session(options={"lr": 0.001}).train(steps=2).best.iteration == 1

    ckpttool.convert("m.safetensors", "line", force=True)
    scores = session("train.npz", reinit=["net"]).train(steps=1).scores
    assert [each.is_best for each in scores] == [False, True]


def test_scoring_changes_no_bit_of_a_model_with_batch_norm_and_random_draws(tmp_path, engine):
    for name, choices in {"plain": {}, "scored": {"eval_data": tmp_path / "scored/data.npz"}}.items():
        outcome = small.session(small.make(tmp_path / name), **choices).train(steps=4, save_every=1)
    assert len(outcome.scores) == 5
    assert own_files(tmp_path / "scored/model") == own_files(tmp_path / "plain/model")


def test_scoring_changes_no_bit_of_a_face_model(copy_of):
    plain, scored = copy_of("amp", "plain"), copy_of("amp", "scored")
    Session(plain, src="src", dst="dst").train(steps=2, save_every=1)
    outcome = Session(scored, src="src", dst="dst", eval_src="src", eval_dst="dst", eval_samples=2).train(
        steps=2, save_every=1
    )
    assert stored(scored) == stored(plain)
    assert outcome.scores[-1].score == evaluate(scored, src="src", dst="dst", samples=2).results[0].score


def test_the_scores_go_to_tensorboard(monkeypatch):
    events = []
    monkeypatch.setattr("tensorboardX.event_file_writer.EventsWriter.write_event", lambda _, each: events.append(each))
    line.make()
    session().train(steps=2, tensorboard="logs")
    logged = {each.step: x.simple_value for each in events for x in each.summary.value if x.tag == "eval/score"}
    assert logged == pytest.approx({1: line.score_after(0), 3: line.score_after(2)})


def test_a_score_that_is_not_finite_is_never_the_best(caplog):
    line.make()
    np.savez("test.npz", x=line.X, y=np.nan * line.X)
    assert (session().train(steps=1).best, best_entries()) == (None, [])
    assert "Look for NaN" in caplog.text


def test_a_face_that_vanishes_costs_the_score_but_not_the_save(model, caplog):
    class Deleting(Observer):
        def scored(self, result):
            Path("dst/00001_0.jpg").unlink()

    outcome = Session(model, src="src", dst="src", eval_src="src", eval_dst="dst").train(steps=1, observer=Deleting())
    assert (outcome.saves, len(outcome.scores), outcome.best.iteration) == (1, 1, 20)
    assert "This save has no score" in caplog.text


def test_a_copy_that_fails_keeps_the_earlier_best(monkeypatch, caplog):
    def full_disk(_location):
        raise OSError(errno.ENOSPC, "No space left on device")

    line.make()
    session().train(steps=2)
    monkeypatch.setattr("ckpttool.store.writer.draft_copy", full_disk)
    assert session().train(steps=2).iteration == 5
    assert best_entries() == [(3, "best")]
    assert "could not be kept as the best" in caplog.text


@pytest.mark.parametrize("flags", ["--eval-src src", "--eval-samples 2", "--eval-src src --eval-data x.npz"])
def test_incomplete_flags_are_refused_before_anything_changes(ckpt, model, flags):
    before = tree(model)
    result = ckpt("resume-train", model, "--src", "src", "--dst", "dst", "--steps", 1, *flags.split(), code=2)
    assert "--eval-src and --eval-dst" in result.err
    assert tree(model) == before


def test_a_users_own_label_best_keeps_its_meaning(ckpt):
    line.make()
    ckpttool.snapshot("line", label="best")
    said = ckpt("resume-train", "line", *FLAGS, "--steps", 4).out
    [automatic] = (entry for entry in ckpttool.history("line") if entry.reason == "best")
    assert (ckpttool.open_checkpoint("line@best").iteration, automatic.iteration) == (1, 5)
    assert automatic.id in said
