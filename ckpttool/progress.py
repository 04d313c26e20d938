"""Progress reports for long jobs, counted in bytes, or in samples where a model runs."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from ckpttool.checkpoint import Checkpoint
from ckpttool.tensor import Array, Tensor

OnProgress: TypeAlias = Callable[[int, int], object]
"""A progress callback. It is called with the amount done so far and the total."""


class ProgressCounter:
    """A thread-safe count of processed bytes that calls `on_progress`, if given, at every change."""

    def __init__(self, on_progress: OnProgress | None, total: int) -> None:
        self._on_progress, self._total = on_progress, total
        self._done, self._lock = 0, threading.Lock()

    def add(self, nbytes: int) -> None:
        """Count `nbytes` more as done."""
        if self._on_progress:
            with self._lock:
                self._done += nbytes
                self._on_progress(self._done, self._total)

    def tensor(self, tensor: Tensor) -> Tensor:
        """Wrap a tensor so that its bytes are counted as they are read."""
        return replace(tensor.map(self._count), tie=tensor.tie) if self._on_progress else tensor

    def checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        """Wrap a checkpoint so that the bytes of all its tensors are counted as they are read."""
        return checkpoint.map(lambda _part, _key, tensor: self.tensor(tensor)) if self._on_progress else checkpoint

    def _count(self, chunk: Array) -> Array:
        self.add(chunk.nbytes)
        return chunk


def with_progress(checkpoint: Checkpoint, on_progress: OnProgress | None) -> Checkpoint:
    """Wrap a checkpoint so that reading it through once reports progress from 0 to its size."""
    return ProgressCounter(on_progress, checkpoint.nbytes).checkpoint(checkpoint)
