"""Loss charts for the report and for the page of a run, as SVG paths and axis ticks.

A history of any length is reduced to a fixed number of buckets. Each keeps its minimum, median and maximum, so a spike
of a single iteration still shows.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ckpttool.checkpoint import Checkpoint, Table
from ckpttool.families.registry import loss_names
from ckpttool.tensor import Array
from ckpttool.verification.collapse import find_collapse, last_iteration

_MAX_VALUE = 1e150  # losses are clipped to this, so that their differences and ratios stay finite
_MARGIN = 0.04  # the share of an axis's range that is added at each end
_LOGARITHMIC_RATIO = 8  # an axis is logarithmic if the highest value is over this many times the lowest
_SHORT_LABEL = 5  # characters

GRID = 1000
"""The width and height of the square in which paths are drawn."""

_BUCKETS = 500
MAX_CURVES = 8
MAX_ITERATION = 10**15  # beyond this, floats cannot tell consecutive iterations apart
_RECENT_DIVISOR = 10  # the second chart shows the last tenth of the history
_MIN_ROWS_FOR_RECENT = 1000


@dataclass(frozen=True)
class Tick:
    """A label on an axis, and its position in percent of the axis's length."""

    percent: float
    label: str


@dataclass(frozen=True)
class Axis:
    """A linear or logarithmic scale from `low` to `high`."""

    low: float
    high: float
    is_logarithmic: bool = False

    @classmethod
    def around(cls, low: float, high: float) -> "Axis":
        """Return an axis that covers the range with a margin. It is logarithmic if the range is wide and positive."""
        if low > 1 / _MAX_VALUE and high > _LOGARITHMIC_RATIO * low:
            factor = (high / low) ** _MARGIN
            return cls(low / factor, high * factor, is_logarithmic=True)
        margin = max(_MARGIN * (high - low), 1e-2 * abs(high), 1e-12)
        return cls(low - margin, high + margin)

    def fraction(self, values: Array | float) -> Array:
        """Return the position of values along the axis, from 0 at `low` to 1 at `high`."""
        scale = np.log if self.is_logarithmic else np.asarray
        return np.asarray((scale(values) - scale(self.low)) / (scale(self.high) - scale(self.low)))

    def value_ticks(self) -> list[Tick]:
        """Return the ticks of a vertical axis. Positions count from the top, as in SVG."""
        values = self._powers(max_ticks=7) if self.is_logarithmic else self._multiples(max_ticks=6)
        return [Tick(100 - self.percent(value), f"{value:.6g}") for value in values]

    def iteration_ticks(self, max_ticks: int) -> list[Tick]:
        """Return the ticks of a horizontal axis.

        Every other one is dropped if the labels are long, as they are for a short stretch of a long run.
        """
        unit, suffix = (1e6, "M") if self.high >= 1e6 else (1e3, "k") if self.high >= 1e4 else (1, "")
        values = (value for value in self._multiples(max_ticks) if value == round(value))
        ticks = [Tick(self.percent(value), f"{value / unit:,.15g}{suffix}") for value in values]
        return ticks[::2] if any(len(tick.label) > _SHORT_LABEL for tick in ticks) else ticks

    def percent(self, value: float) -> float:
        return round(100 * float(self.fraction(value)), 2)

    def _multiples(self, max_ticks: int) -> list[float]:
        """Return round values for a linear axis: multiples of 1, 2 or 5 times a power of ten."""
        min_step = (self.high - self.low) / max_ticks
        steps = (digit * 10.0 ** math.floor(math.log10(min_step)) for digit in (1, 2, 5, 10, 20))
        step = next(step for step in steps if step >= min_step)
        return [count * step for count in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]

    def _powers(self, max_ticks: int) -> list[float]:
        """Return round values for a logarithmic axis."""
        exponents = range(math.floor(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
        for digits in ((1, 2, 5), (1, 3), (1,)):
            candidates = (digit * 10.0**exponent for exponent in exponents for digit in digits)
            if len(values := [value for value in candidates if self.low <= value <= self.high]) <= max_ticks:
                break
        return values[:: math.ceil(len(values) / max_ticks)]


@dataclass(frozen=True)
class Buckets:
    """The minimum, median and maximum of the finite values in each bucket of rows, and a count of the others.

    A bucket without finite values has NaN for all three. `middles` are the buckets' places, from 0 to 1.
    """

    lows: Array
    medians: Array
    highs: Array
    non_finite: Array
    middles: Array


@dataclass(frozen=True)
class Chart:
    """Everything that the template needs to draw one loss over a range of iterations.

    Attributes:
        first: The first iteration.
        last: The last iteration.
        low: The lowest finite loss.
        high: The highest finite loss.
        band: An SVG path around each bucket's lowest and highest value.
        line: An SVG path through the medians.
        alarms: An SVG path with a vertical stroke at each bucket that has non-finite values.
        non_finite: The number of non-finite values.
        collapse: Where the loss collapsed, in percent of the width, if it did so in this range.
        is_logarithmic: Whether the vertical axis is logarithmic.
        values: The ticks of the vertical axis.
        iterations: The ticks of the horizontal axis.
    """

    first: int
    last: int
    low: float
    high: float
    band: str
    line: str
    alarms: str
    non_finite: int
    collapse: float | None
    is_logarithmic: bool
    values: list[Tick]
    iterations: list[Tick]


@dataclass(frozen=True)
class Curve:
    """The charts of one loss: over the `whole` history, and over its `recent` end.

    A chart is None if none of its values is finite. `recent` is also None for a short history.
    """

    title: str
    latest: float
    whole: Chart | None
    recent: Chart | None


def loss_curves(checkpoint: Checkpoint) -> list[Curve]:
    """Return the charts for each column of a checkpoint's loss history."""
    history = checkpoint.loss_history
    last = min(max(checkpoint.iteration or 0, len(history)), MAX_ITERATION)
    found = find_collapse(checkpoint)
    collapse = found.iteration + last - last_iteration(checkpoint) if found else None

    def chart(column: int, rows: int, ticks: int) -> Chart | None:
        buckets = buckets_of(history, column, rows)
        return chart_of(buckets, last - rows + 1, last, collapse, ticks)

    return [
        Curve(
            curve_title(name),
            float(history.values[-1, column]),
            chart(column, len(history), ticks=6),
            chart(column, len(history) // _RECENT_DIVISOR, ticks=4) if len(history) >= _MIN_ROWS_FOR_RECENT else None,
        )
        for column, name in enumerate(loss_names(checkpoint)[:MAX_CURVES])
    ]


def curve_title(name: str) -> str:
    return "loss" if name == "loss" else f"loss {name}" if name.isdigit() else f"{name} loss"


def buckets_of(history: Table, column: int, rows: int) -> Buckets:
    """Summarize the last `rows` rows of one column of the history."""
    count = min(rows, _BUCKETS)
    summaries = np.empty((count, 4))
    for number, (start, stop) in enumerate(pairwise(len(history) - rows + np.arange(count + 1) * rows // count)):
        values = history.values[start:stop, column]
        if history.widths is not None:
            values = values[history.widths[start:stop] > column]
        summaries[number] = summarize(values)
    lows, medians, highs, non_finite = summaries.T
    return Buckets(lows, medians, highs, non_finite, (np.arange(count) + 0.5) / count)


def summarize(values: Array) -> tuple[float, float, float, int]:
    """Return what `Buckets` holds of one bucket's values."""
    finite = values[np.isfinite(values)].clip(-_MAX_VALUE, _MAX_VALUE)
    low, median, high = (finite.min(), np.median(finite), finite.max()) if finite.size else (np.nan,) * 3
    return low, float(median), high, values.size - finite.size


def chart_of(buckets: Buckets, first: int, last: int, collapse: int | None, ticks: int) -> Chart | None:
    """Lay out the buckets of iterations `first` to `last`, or return None if no value is finite."""
    if not (drawn := np.flatnonzero(np.isfinite(buckets.medians))).size:
        return None
    low, high = float(np.nanmin(buckets.lows)), float(np.nanmax(buckets.highs))
    y_axis, x_axis = Axis.around(low, high), Axis(first - 0.5, last + 0.5)
    xs = buckets.middles * GRID

    def points(levels: Array, run: Array) -> str:
        ys = GRID * (1 - y_axis.fraction(levels[run]))
        return " ".join(f"{x:.0f} {y:.0f}" for x, y in zip(xs[run].tolist(), ys.tolist(), strict=True))

    # The paths break at buckets without finite values.
    runs = np.split(drawn, np.flatnonzero(np.diff(drawn) > 1) + 1)
    return Chart(
        first,
        last,
        low,
        high,
        band="".join(f"M{points(buckets.highs, run)} {points(buckets.lows, run[::-1])}z" for run in runs),
        line="".join(f"M{points(buckets.medians, run)}h0" for run in runs),  # h0 makes a lone point a dot
        alarms="".join(f"M{x:.0f} 0v{GRID}" for x in xs[buckets.non_finite > 0]),
        non_finite=int(buckets.non_finite.sum()),
        collapse=x_axis.percent(collapse) if collapse is not None and collapse >= first else None,
        is_logarithmic=y_axis.is_logarithmic,
        values=y_axis.value_ticks(),
        iterations=x_axis.iteration_ticks(ticks),
    )
