"""Runs of zeros in a kernel. Training never makes one; a disk that loses a block does."""

from collections.abc import Iterable

import numpy as np

from ckpttool.tensor import Array, Tensor

BLOCK_BYTES = 4096


def may_hold_run(chunk: Array) -> bool:
    """Cheap. A run that crosses into the next chunk still covers the last value of this one."""
    return not (chunk[:: BLOCK_BYTES // chunk.itemsize].all() and chunk[-1:].all())


def lost_bytes(kernel: Tensor) -> int:
    """The length of the first run of zeros that fills a block and is not just dead units, or 0."""
    shortest = BLOCK_BYTES // kernel.dtype.itemsize
    inputs, outputs = kernel.shape[-2:]
    live_inputs, live_outputs = np.zeros(inputs, bool), np.zeros(outputs, bool)
    runs: list[range] = []
    offset, last = 0, -1
    for chunk in kernel.chunks():
        if (filled := np.flatnonzero(chunk != 0) + offset).size:
            rows, columns = np.divmod(filled, outputs)
            live_inputs[rows % inputs] = live_outputs[columns] = True
            runs += _gaps(np.append(last, filled), shortest)
            last = int(filled[-1])
        offset += chunk.size
    runs += _gaps(np.array([last, offset]), shortest)
    for run in runs:
        rows, columns = np.divmod(np.r_[run[:shortest], run[-shortest:]], outputs)
        if (live_inputs[rows % inputs] & live_outputs[columns]).any():
            return len(run) * kernel.dtype.itemsize
    return 0


def _gaps(positions: Array, shortest: int) -> Iterable[range]:
    return [range(positions[at] + 1, positions[at + 1]) for at in np.flatnonzero(np.diff(positions) > shortest)]
