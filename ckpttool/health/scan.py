"""One streaming pass over every tensor's values."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.errors import DamageError
from ckpttool.families.registry import known_family
from ckpttool.formats.source import holding_files
from ckpttool.health import zeros
from ckpttool.store.digests import Digest, Digester
from ckpttool.store.discovery import are_stock_parts
from ckpttool.tensor import Tensor, read_each

OnProgress: TypeAlias = Callable[[int, int], object]


@dataclass(frozen=True)
class Scan:
    digest: Digest
    non_finite: int
    lost_bytes: int
    failure: DamageError | None
    """Why the tensor could not be read, or was refused by its format's own digest."""

    @property
    def is_sound(self) -> bool:
        return not (self.non_finite or self.lost_bytes or self.failure)


def scan_parts(checkpoint: Checkpoint, on_progress: OnProgress | None = None) -> dict[str, dict[str, Scan]]:
    """By part and key. `on_progress` gets the bytes done and the total."""
    parts, done, total, lock = checkpoint.parts, 0, checkpoint.nbytes, threading.Lock()
    # DeepFaceLab's kernels begin at random values, and nothing prunes them.
    may_have_dead_units = known_family(checkpoint.family) is None and not are_stock_parts(parts)
    measure = partial(zeros.lost_bytes, may_have_dead_units=may_have_dead_units)

    def advance(nbytes: int) -> None:
        nonlocal done
        if on_progress:
            with lock:
                done += nbytes
                on_progress(done, total)

    def scan(entry: tuple[Part, str]) -> Scan:
        part, key = entry
        return scan_tensor(part.tensors[key], advance, measure if _is_kernel(part, key) else None)

    entries = [(part, key) for part in parts.values() for key in part.tensors]
    with holding_files():
        scans = iter(read_each(scan, entries, total / max(1, len(entries))))
    return {name: {key: next(scans) for key in part.tensors} for name, part in parts.items()}


def scan_tensor(
    tensor: Tensor, advance: Callable[[int], object], lost_bytes: Callable[[Tensor], int] | None = None
) -> Scan:
    """`lost_bytes` takes a second look at a tensor that may hold a run of zeros."""
    digester, non_finite, has_zeros = Digester(), 0, False
    is_inexact = tensor.is_float or tensor.dtype.kind == "c"
    try:
        for chunk in tensor.chunks():
            digester.update(chunk)
            if is_inexact:
                non_finite += chunk.size - int(np.count_nonzero(np.isfinite(chunk)))
            has_zeros = has_zeros or (lost_bytes is not None and zeros.may_hold_run(chunk))
            advance(chunk.nbytes)
        return Scan(digester.digest(), non_finite, lost_bytes(tensor) if lost_bytes and has_zeros else 0, None)
    except DamageError as error:
        return Scan(digester.digest(), non_finite, 0, error)


def _is_kernel(part: Part, key: str) -> bool:
    """Slots, biases and other programs' masks and tables may well hold zeros."""
    tensor = part.tensors[key]
    is_named_so = key.removesuffix(":0").endswith(("weight", "kernel"))
    return part.role == "weights" and is_named_so and tensor.is_float and len(tensor.shape) > 1
