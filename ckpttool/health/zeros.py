"""Runs of zeros in a kernel. Training never makes one; a disk that loses a block does."""

from collections.abc import Iterable

import numpy as np

from ckpttool.tensor import Array, Tensor

BLOCK_BYTES = 4096


def may_hold_run(chunk: Array) -> bool:
    """Cheap. A block may begin in the middle of a value, and one that crosses into the next chunk covers an end."""
    samples = chunk[:: BLOCK_BYTES // chunk.itemsize - 1]
    return bool(chunk.size and (np.count_nonzero(samples) < samples.size or not chunk[-1]))


def lost_bytes(kernel: Tensor, *, may_have_dead_units: bool) -> int:
    """The length of the first run of zeros that fills a block, or 0. A kernel of zeros alone was never trained.

    A dead unit is an input or an output whose weights are all zero, because they began so or were pruned.
    """
    width, (inputs, outputs) = kernel.dtype.itemsize, kernel.shape[-2:]
    live_inputs, live_outputs = np.zeros(inputs, bool), np.zeros(outputs, bool)
    runs: list[range] = []
    offset, last = 0, -1
    for chunk in kernel.chunks():
        if (filled := np.flatnonzero(chunk.view(np.uint8))).size:
            rows, columns = np.divmod(np.flatnonzero(chunk != 0) + offset // width, outputs)
            live_inputs[rows % inputs] = live_outputs[columns] = True
            runs += _gaps(np.append(last, filled + offset))
            last = int(filled[-1]) + offset
        offset += chunk.nbytes
    for run in [*runs, *_gaps(np.array([last, offset]))] if live_inputs.any() else ():
        values = range(-(-run.start // width), run.stop // width)
        rows, columns = np.divmod(np.r_[values[:BLOCK_BYTES], values[-BLOCK_BYTES:]], outputs)
        if not may_have_dead_units or (live_inputs[rows % inputs] & live_outputs[columns]).any():
            return len(run)
    return 0


def _gaps(positions: Array) -> Iterable[range]:
    return [range(positions[at] + 1, positions[at + 1]) for at in np.flatnonzero(np.diff(positions) > BLOCK_BYTES)]
