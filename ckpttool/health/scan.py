"""One streaming pass over every tensor's values."""

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ckpttool.checkpoint import Part
from ckpttool.errors import DamageError
from ckpttool.health import zeros
from ckpttool.store.digests import Digest, Digester
from ckpttool.tensor import Tensor

OnProgress: TypeAlias = Callable[[int, int], object]

_THREADS = 2  # reading, hashing and NumPy all release the interpreter lock; more would make a hard disk seek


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


def scan_parts(parts: Mapping[str, Part], on_progress: OnProgress | None = None) -> dict[str, dict[str, Scan]]:
    """By part and key. `on_progress` gets the bytes done and the total."""
    done, total, lock = 0, sum(part.nbytes for part in parts.values()), threading.Lock()

    def advance(nbytes: int) -> None:
        nonlocal done
        if on_progress:
            with lock:
                done += nbytes
                on_progress(done, total)

    def scan(entry: tuple[Part, str]) -> Scan:
        part, key = entry
        return scan_tensor(part.tensors[key], advance, is_kernel=_is_kernel(part, key))

    with ThreadPoolExecutor(_THREADS, "scan") as pool:
        scans: Iterator[Scan] = pool.map(scan, [(part, key) for part in parts.values() for key in part.tensors])
        return {name: {key: next(scans) for key in part.tensors} for name, part in parts.items()}


def scan_tensor(tensor: Tensor, advance: Callable[[int], object], *, is_kernel: bool = False) -> Scan:
    digester, non_finite, has_zeros = Digester(), 0, False
    is_inexact = tensor.is_float or tensor.dtype.kind == "c"
    try:
        for chunk in tensor.chunks():
            digester.update(chunk)
            if is_inexact and not (finite := np.isfinite(chunk)).all():
                non_finite += chunk.size - int(np.count_nonzero(finite))
            has_zeros = has_zeros or (is_kernel and zeros.may_hold_run(chunk))
            advance(chunk.nbytes)
        return Scan(digester.digest(), non_finite, zeros.lost_bytes(tensor) if has_zeros else 0, None)
    except DamageError as error:
        return Scan(digester.digest(), non_finite, 0, error)


def _is_kernel(part: Part, key: str) -> bool:
    """Slots, biases and other programs' masks and tables may well hold zeros."""
    tensor = part.tensors[key]
    is_named_so = key.removesuffix(":0").endswith(("weight", "kernel"))
    return part.role == "weights" and is_named_so and tensor.is_float and len(tensor.shape) > 1
