"""Whether and where a loss history went wrong."""

from dataclasses import dataclass

import numpy as np

from ckpttool.table import Table
from ckpttool.tensor import Array

_STRETCH = 10  # rows; a level is their median, so one bad batch does not count
_BASELINE_STRETCHES = 100
# A collapse multiplies the loss and adds to it at least as one of these pairs says. Switching on GAN, a style or
# eyes priority does less. The second pair is for XSeg, whose loss is small even when it has collapsed.
_JUMPS = ((5, 2.0), (20, 0.5))
# New faces or a fresh inter make the loss jump too, but by less than this, and then it falls again.
_BEYOND_RECOVERY = 25
_RECOVERING = 0.8


@dataclass(frozen=True)
class Collapse:
    iteration: int
    """The first one with a high loss."""
    before: float
    after: float


def first_non_finite(history: Table, iteration: int) -> int | None:
    """The first iteration whose loss is NaN or infinite. The history's last row is that of `iteration`."""
    start = 0
    for block in history.blocks():
        if not (finite := np.isfinite(block)).all():
            return _iteration_of(start + int(finite.argmin()) // block.shape[1], len(history), iteration)
        start += len(block)
    return None


def find_collapse(history: Table, iteration: int) -> Collapse | None:
    """Where a loss jumped, or turned NaN, and stayed so until `iteration`, that of the history's last row."""
    *_, rows = history.blocks()
    collapses = [collapse for losses in rows.T if (collapse := _collapse(losses, iteration))]
    return min(collapses, key=lambda collapse: collapse.iteration, default=None)


@np.errstate(invalid="ignore", over="ignore")
def _collapse(losses: Array, iteration: int) -> Collapse | None:
    if len(losses) < 2 * _STRETCH:
        return None
    losses = losses[len(losses) % _STRETCH :]
    after = float(_levels(losses[-_STRETCH:])[0])
    if not np.isfinite(after):
        return _turn_to_non_finite(losses, iteration, after)
    ceiling = max(min(after / factor, after - rise) for factor, rise in _JUMPS)
    if not (ceiling > 0 and (losses <= ceiling).any()):
        return None
    levels = _levels(losses)
    if not (calm := np.flatnonzero(levels <= ceiling)).size:
        return None
    before = float(_median(levels[calm[-_BASELINE_STRETCHES:]]))
    if after < _BEYOND_RECOVERY * before and _is_falling(levels[calm[-1] + 1 :]):
        return None
    onset = np.flatnonzero(losses[: (calm[-1] + 2) * _STRETCH] <= before + abs(before))[-1] + 1
    return Collapse(_iteration_of(int(onset), len(losses), iteration), before, after)


def _turn_to_non_finite(losses: Array, iteration: int, after: float) -> Collapse | None:
    finite = np.flatnonzero(np.isfinite(losses))
    if not finite.size or finite[-1] == len(losses) - 1:
        return None
    onset = int(finite[-1]) + 1
    turn = Collapse(_iteration_of(onset, len(losses), iteration), float(_median(losses[finite[-_STRETCH:]])), after)
    return _collapse(losses[:onset], turn.iteration - 1) or turn  # a loss often jumps before it overflows


def _is_falling(levels: Array) -> bool:
    third = max(1, len(levels) // 3)
    return bool(_median(levels[-third:]) < _RECOVERING * _median(levels[:third]))


def _levels(losses: Array) -> Array:
    return _median(losses.reshape(-1, _STRETCH))


def _median(values: Array) -> Array:
    """Along the last axis. Unlike np.median, it outvotes a stray NaN, which sorts last."""
    return np.sort(values)[..., values.shape[-1] // 2].copy()


def _iteration_of(row: int, rows: int, last: int) -> int:
    return max(last, rows) - rows + row + 1
