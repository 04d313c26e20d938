import json

import numpy as np
import pytest

from ckpttool.checkpoint import Table
from ckpttool.train.loss_history import LossHistory, Mark
from ckpttool.web import charts
from ckpttool.web.charts import Charts

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def history_of(rows, recent=0, last=None):
    names, split = tuple("abcdefghij"[: rows.shape[1]]), len(rows) - recent
    return LossHistory(names, last or len(rows), Table(rows[:split]), rows[split:])


def whole(history, drawer=None, marks=()):
    return (drawer or Charts()).between(history, marks, history.first, history.last, 6)


def test_five_million_rows_make_a_small_answer_and_a_zoom_gives_the_rows_themselves(monkeypatch):
    rows = np.random.default_rng(0).uniform(0.9, 1.1, (5_000_000, 2))
    rows[1_234_566, 0] = 100
    drawer, marks = Charts(), [Mark(5000 * number, "save") for number in range(1, 1001)]
    answer = whole(history_of(rows[:-10], recent=99), drawer, marks)
    assert len(json.dumps(answer)) < 100_000
    assert answer["curves"][0]["chart"]["high"] == 100
    near = drawer.between(history_of(rows), marks, 1_234_500, 1_235_000 - 200, 6)
    assert near["curves"][0]["medians"] == pytest.approx(rows[1_234_499:1_234_800, 0], rel=1e-3)

    read = []
    monkeypatch.setattr(charts, "summarize", lambda values: read.append(len(values)) or (1, 1, 1, 0))
    whole(history_of(rows, recent=109), drawer)
    assert read == [5_000_000 % 2**14 + 1] * 2  # ten more rows change only the last bucket


def test_the_answer_is_small_however_many_losses_there_are():
    assert len(json.dumps(whole(history_of(np.random.default_rng(0).random((3190, 10)))))) < 200_000


def test_each_bucket_has_the_median_of_its_iterations():
    rows = np.random.default_rng(0).random((1001, 1))
    answer = whole(history_of(rows, recent=301, last=1500), marks=[Mark(499, "save"), Mark(500, "change")])
    buckets = np.split(rows, np.array(answer["ends"][:-1]) - 499)
    assert answer["curves"][0]["medians"] == pytest.approx(list(map(np.median, buckets)), rel=1e-3)
    assert (answer["whole"], answer["marks"]) == ([500, 1500], [{"iteration": 500, "kind": "change"}])


def test_the_losses_after_a_rollback_replace_those_before_it():
    drawer = Charts()
    whole(history_of(np.full((2000, 1), 9.0)), drawer)
    assert set(whole(history_of(np.ones((2000, 1))), drawer)["curves"][0]["medians"]) == {1}


def test_the_cache_stays_bounded(monkeypatch):
    monkeypatch.setattr(charts, "_MAX_CACHED", 50)
    whole(history_of(np.ones((300, 1))), drawer := Charts())
    assert len(drawer._summaries) <= 50


def test_nan_raises_an_alarm_but_a_loss_that_was_not_recorded_does_not():
    table = Table.stack([np.array([[1.0], [np.nan]]), np.ones((2, 2))])
    curves = whole(LossHistory(("a", "b", "c"), 5, table, np.ones((1, 3))))["curves"]
    assert [curve["chart"]["non_finite"] for curve in curves] == [1, 0, 0]
    assert whole(history_of(np.full((3, 1), np.inf)))["curves"][0]["chart"] is None
