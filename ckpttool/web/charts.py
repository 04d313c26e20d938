"""The page's loss charts: the report's, for any range of a history that keeps growing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ckpttool.report.curves import MAX_CURVES, MAX_ITERATION, Axis, Buckets, chart_of, curve_title, summarize
from ckpttool.tensor import Array
from ckpttool.train.loss_history import LossHistory, Mark

_MAX_BUCKETS = 400
_MAX_CACHED = 20 * _MAX_BUCKETS


class Charts:
    """Draws charts, and remembers the buckets that it has summarized.

    A bucket's length is a power of two, and it begins at a multiple of that. So new rows change only the last bucket:
    the curve stands still as it grows, and redrawing it reads few rows however long the history is.
    """

    def __init__(self) -> None:
        self._summaries: dict[tuple[int, int, bytes], Array] = {}

    def between(self, history: LossHistory, marks: Sequence[Mark], first: int, last: int, ticks: int) -> dict[str, Any]:
        """Return, as JSON values, the charts of the rows that there are from iteration `first` to `last`."""
        first, last = max(first, history.first), min(last, history.last)
        if not first <= last <= MAX_ITERATION:
            return {"curves": []}
        length = 1 << ((last - first) // _MAX_BUCKETS).bit_length()
        starts = np.maximum(np.arange(first // length * length, last + 1, length), first)
        ends = np.append(starts[1:] - 1, last)
        summaries = np.array(
            [self._summary(history, *each) for each in zip(starts.tolist(), ends.tolist(), strict=True)]
        )
        axis = Axis(first - 0.5, last + 0.5)
        middles = axis.fraction((starts + ends) / 2)

        def curve(column: int) -> dict[str, Any]:
            lows, medians, highs, non_finite = summaries[:, column].T
            chart = chart_of(Buckets(lows, medians, highs, non_finite, middles), first, last, None, ticks)
            return {
                "title": curve_title(history.names[column]),
                "medians": [float(f"{median:.4g}") for median in medians.tolist()],
                "chart": chart
                and vars(chart) | {"values": _plain(chart.values), "iterations": _plain(chart.iterations)},
            }

        return {
            "first": first,
            "last": last,
            "whole": [history.first, history.last],
            "ends": ends.tolist(),
            "curves": list(map(curve, range(summaries.shape[1]))),
            "marks": [vars(mark) for mark in marks if first <= mark.iteration <= last],
        }

    def _summary(self, history: LossHistory, first: int, last: int) -> Array:
        """Return what `summarize` gives for each column of one bucket."""
        # After a rollback or a restore, the same iterations have other losses.
        key = first, last, history.rows(last, last).tobytes()
        if (summary := self._summaries.get(key)) is None:
            rows, stored, start = history.rows(first, last), history.stored, first - history.first
            widths = np.full(len(rows), MAX_CURVES)  # a loss that was not recorded is NaN too, but no alarm
            older = widths[: max(len(stored) - start, 0)]
            older[:] = stored.values.shape[1] if stored.widths is None else stored.widths[start : start + len(older)]
            columns = enumerate(rows.T[:MAX_CURVES])
            summary = np.array([summarize(values[widths > column]) for column, values in columns]).reshape(-1, 4)
            if len(self._summaries) >= _MAX_CACHED:
                self._summaries.clear()
            self._summaries[key] = summary
        return summary


def _plain(items: Sequence[object]) -> list[dict[str, Any]]:
    return list(map(vars, items))
