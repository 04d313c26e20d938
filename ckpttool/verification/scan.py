"""One streaming pass over every tensor's values, which finds NaN, infinity and lost disk blocks, and takes digests."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.divergence import divergence_test
from ckpttool.errors import DamageError
from ckpttool.families.registry import known_family
from ckpttool.formats.leras.file_names import are_stock_parts
from ckpttool.formats.source import holding_files
from ckpttool.progress import OnProgress, ProgressCounter
from ckpttool.store import Digest, Digester
from ckpttool.tensor import Array, Tensor, read_each

BLOCK_BYTES = 4096


@dataclass(frozen=True)
class Scan:
    """What reading one tensor showed.

    Attributes:
        digest: The hashes of its bytes.
        non_finite: How many values are NaN or infinite.
        is_diverged: Whether those are damage, unlike the infinities of an attention mask.
        lost_bytes: The length of a run of zeros that looks like a lost disk block, or 0.
        failure: Why it could not be read, such as a mismatch with its format's own checksum.
    """

    digest: Digest
    non_finite: int
    is_diverged: bool
    lost_bytes: int
    failure: DamageError | None

    @property
    def is_intact(self) -> bool:
        return not (self.is_diverged or self.lost_bytes or self.failure)


def scan_parts(checkpoint: Checkpoint, on_progress: OnProgress | None = None) -> dict[str, dict[str, Scan]]:
    """Scan all tensors, and return the results by part and key."""
    parts, total = checkpoint.parts, checkpoint.nbytes
    progress = ProgressCounter(on_progress, total)
    # Other programs may prune units or start them at zero. DeepFaceLab does neither.
    may_have_dead_units = known_family(checkpoint.family) is None and not are_stock_parts(parts)
    measure = partial(measure_zero_run, may_have_dead_units=may_have_dead_units)

    def scan(entry: tuple[Part, str]) -> Scan:
        part, key = entry
        shows_divergence = divergence_test(checkpoint, part, key)
        return scan_tensor(part.tensors[key], progress, measure if _is_kernel(part, key) else None, shows_divergence)

    entries = [(part, key) for part in parts.values() for key in part.tensors]
    with holding_files():
        scans = iter(read_each(scan, entries, total / max(1, len(entries))))
    return {name: {key: next(scans) for key in part.tensors} for name, part in parts.items()}


def scan_tensor(
    tensor: Tensor,
    progress: ProgressCounter | None = None,
    measure: Callable[[Tensor], int] | None = None,
    shows_divergence: Callable[[Array], bool] = lambda _chunk: True,
) -> Scan:
    """Scan one tensor. If it may hold a run of zeros, `measure` reads it again for the length of the run."""
    digester, non_finite, is_diverged, has_zeros = Digester(), 0, False, False
    is_inexact = tensor.is_float or tensor.dtype.kind == "c"
    try:
        for chunk in tensor.chunks():
            digester.update(chunk)
            if is_inexact and (count := chunk.size - int(np.count_nonzero(np.isfinite(chunk)))):
                non_finite += count
                is_diverged = is_diverged or shows_divergence(chunk)
            has_zeros = has_zeros or (measure is not None and may_hold_run(chunk))
            if progress:
                progress.add(chunk.nbytes)
        return Scan(digester.digest(), non_finite, is_diverged, measure(tensor) if measure and has_zeros else 0, None)
    except DamageError as error:
        return Scan(digester.digest(), non_finite, is_diverged, 0, error)


def _is_kernel(part: Part, key: str) -> bool:
    """Return whether a tensor is a layer's kernel. Slots, biases, masks and tables may legitimately hold many zeros."""
    tensor = part.tensors[key]
    is_named_so = key.removesuffix(":0").endswith(("weight", "kernel"))
    return part.role == "weights" and is_named_so and tensor.is_float and len(tensor.shape) > 1


def may_hold_run(chunk: Array) -> bool:
    """Return whether a chunk may hold a whole block of zeros, judging cheaply by one sample in each block.

    Samples are a little closer than a block, which may begin in the middle of a value. A block that crosses into the
    next chunk covers this chunk's last value.
    """
    samples = chunk[:: BLOCK_BYTES // chunk.itemsize - 1]
    return bool(chunk.size and (np.count_nonzero(samples) < samples.size or not chunk[-1]))


def measure_zero_run(kernel: Tensor, *, may_have_dead_units: bool) -> int:
    """Return the length of the first run of zeros that fills a disk block, or 0.

    A kernel that is all zeros was never trained, and gives 0. A dead unit is an input or output whose weights are all
    zero, because they started so or were pruned. With `may_have_dead_units`, a run within dead units is ignored.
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
    if not live_inputs.any():
        return 0
    for run in [*runs, *_gaps(np.array([last, offset]))]:
        values = range(-(-run.start // width), run.stop // width)
        rows, columns = np.divmod(np.r_[values[:BLOCK_BYTES], values[-BLOCK_BYTES:]], outputs)
        if not may_have_dead_units or (live_inputs[rows % inputs] & live_outputs[columns]).any():
            return len(run)
    return 0


def _gaps(positions: Array) -> Iterable[range]:
    """Return the ranges of at least a block between these sorted positions of non-zero bytes."""
    return [range(positions[at] + 1, positions[at + 1]) for at in np.flatnonzero(np.diff(positions) > BLOCK_BYTES)]
