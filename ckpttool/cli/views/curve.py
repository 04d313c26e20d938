"""A line chart in the terminal, for loss curves."""

from dataclasses import dataclass

import numpy as np
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from ckpttool.tensor import Array

CURVE_STYLES = ("cyan", "magenta", "green")
CURVE_LINES = 5
_LABEL_WIDTH = 6
# A Braille character is a grid of 4 x 2 dots. Its code is this one, plus a bit for each dot that is set.
_BRAILLE = 0x2800
_BRAILLE_DOTS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])


@dataclass(frozen=True)
class Curve:
    """A line chart of `values` that fills the available width, drawn in Braille dots or else in ASCII."""

    values: Array
    style: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        columns = max(options.max_width - _LABEL_WIDTH - 2, 1)
        dots_down, dots_across = (1, 1) if options.ascii_only else _BRAILLE_DOTS.shape
        points = _resample(self.values, columns * dots_across)
        if not np.isfinite(points).any():
            yield Text("no finite values", "red")
            return
        cells = _plot(points, CURVE_LINES * dots_down).reshape(CURVE_LINES, dots_down, columns, dots_across)
        codes = np.einsum("ldca,da->lc", cells, _BRAILLE_DOTS[:dots_down, :dots_across])
        labels = {0: _label(np.nanmax(points)), CURVE_LINES - 1: _label(np.nanmin(points))}
        for number, line in enumerate(codes):
            axis = f"{labels.get(number, ''):>{_LABEL_WIDTH}} {'|' if options.ascii_only else '│'}"
            marks = "".join(" " if not code else "*" if options.ascii_only else chr(_BRAILLE + code) for code in line)
            yield Text.assemble((axis, "dim"), (marks, self.style), no_wrap=True, overflow="crop")


def _label(value: float) -> str:
    """Format an axis label with as many digits as fit."""
    labels = [f"{value:{form}}".replace("e-0", "e-").replace("e+0", "e+") for form in (".3g", ".2g", ".1e", ".0e")]
    return next((label for label in labels if len(label) <= _LABEL_WIDTH), labels[-1])


@np.errstate(invalid="ignore", over="ignore")
def _resample(values: Array, count: int) -> Array:
    """Return `count` points: interpolated if there are fewer values, or else the means of the finite values."""
    if len(values) < count:
        points = np.interp(np.linspace(0, len(values) - 1, count), np.arange(len(values)), values)
    else:
        finite, starts = np.isfinite(values), np.arange(count) * len(values) // count
        points = np.add.reduceat(np.where(finite, values, 0), starts) / np.add.reduceat(finite, starts, dtype=np.int64)
    return np.where(np.isfinite(points), points, np.nan)


def _plot(points: Array, height: int) -> Array:
    """Return a grid of 0 and 1 with a column for each point, in which each point is joined to the one before it."""
    high, low = np.nanmax(points), np.nanmin(points)
    rows = np.round((high - points) / (high - low or 1) * (height - 1))
    previous = np.concatenate([rows[:1], rows[:-1]])
    levels = np.arange(height)[:, None]
    between = (levels > np.minimum(rows, previous)) & (levels < np.maximum(rows, previous))
    return np.asarray(between | (levels == rows), np.int64)
