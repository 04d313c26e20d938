"""Following a checkpoint as it streams to disk."""

from collections.abc import Callable
from typing import TypeAlias

from ckpttool.checkpoint import Checkpoint
from ckpttool.tensor import Array

OnProgress: TypeAlias = Callable[[int, int], object]
"""Gets the bytes done and the total."""


def counted(checkpoint: Checkpoint, on_progress: OnProgress | None) -> Checkpoint:
    if on_progress is None:
        return checkpoint
    done, total = 0, checkpoint.nbytes

    def count(chunk: Array) -> Array:
        nonlocal done
        done += chunk.nbytes
        on_progress(done, total)
        return chunk

    return checkpoint.map(lambda _part, _key, tensor: tensor.map(count))
