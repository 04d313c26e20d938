"""Rows in `data.dat` that stand in for the losses of iterations that are lost or never ran.

DeepFaceLab looks losses up by iteration, and its trainer dies after a save if the history ends too early.
"""

import numpy as np

from ckpttool.checkpoint import Checkpoint
from ckpttool.table import Table

_FILLER = -0.0  # which none of DeepFaceLab's losses ever is, and which it can add up and draw
_LOSSES_BY_FAMILY = {"SAEHD": 2, "ME": 2, "SAEHDX": 2, "AMP": 2, "Quick96": 2, "XSeg": 1}
_MOST_ROWS = 10_000_000  # beyond any real training, and a mistyped iteration must not fill the disk


def filled_up(checkpoint: Checkpoint) -> Table:
    """The history, with filler in front. It may stay one row short, since a fresh model starts at iteration 1."""
    history = checkpoint.loss_history
    missing = (checkpoint.iteration or 0) - 1 - len(history)
    if checkpoint.family not in _LOSSES_BY_FAMILY or not 0 < missing <= _MOST_ROWS:
        return history
    blocks = list(history.blocks())
    columns = blocks[0].shape[1] or _LOSSES_BY_FAMILY[checkpoint.family]
    return Table.stack([np.broadcast_to(_FILLER, (missing, columns)), *blocks])


def without_filler(history: Table) -> Table:
    if not history.values.size or history.values[0, 0] != 0:
        return history
    is_filler = (history.values[:, 0] == 0) & np.signbit(history.values[:, 0])
    if is_filler.all():
        return Table()
    first = int(is_filler.argmin())
    return Table(history.values[first:], None if history.widths is None else history.widths[first:])
