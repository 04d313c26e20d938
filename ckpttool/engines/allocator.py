"""Settings for the main memory that training takes on Linux.

PyTorch has no pool of its own on a CPU, so all its tensors come from glibc. TensorFlow pools only the large ones.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
# The largest freed blocks, in bytes, that stay in glibc's heaps. Reusing one is faster than faulting in fresh memory,
# but a save fragments the heaps: with the default of up to 32 MB, they soon waste over half the model's size.
_KEPT_IN_STEPS, _KEPT_IN_SAVES = 18_000_000, 4_000_000


def ask_for_huge_pages() -> None:
    """Make PyTorch put large tensors in huge pages, which are faster to fault in. Call this before importing it."""
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@cache
def tune_for_training() -> None:
    """Set the size from which glibc gives freed blocks back to the system, in the whole process."""
    if glibc := _glibc():
        glibc.mallopt(_M_MMAP_THRESHOLD, _KEPT_IN_STEPS)
        # Setting one threshold stops the other from adapting, and at its initial 128 kB a heap would shrink constantly.
        glibc.mallopt(_M_TRIM_THRESHOLD, 64_000_000)


@contextmanager
def sparing_memory() -> Iterator[None]:
    """Make glibc keep little freed memory inside a block, and return what it has before and after."""
    if not (glibc := _glibc()):
        yield
        return
    tune_for_training()
    glibc.mallopt(_M_MMAP_THRESHOLD, _KEPT_IN_SAVES)
    glibc.malloc_trim(0)
    try:
        yield
    finally:
        glibc.malloc_trim(0)
        glibc.mallopt(_M_MMAP_THRESHOLD, _KEPT_IN_STEPS)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
