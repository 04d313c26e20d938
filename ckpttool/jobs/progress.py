"""Following a checkpoint as it streams to disk."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from ckpttool.checkpoint import Checkpoint
from ckpttool.tensor import Array

OnProgress: TypeAlias = Callable[[int, int], object]
"""Gets the bytes done and the total."""


def counted(checkpoint: Checkpoint, on_progress: OnProgress | None) -> Checkpoint:
    return counted_together([checkpoint], on_progress)[0]


def counted_together(checkpoints: Sequence[Checkpoint], on_progress: OnProgress | None) -> Sequence[Checkpoint]:
    if on_progress is None:
        return checkpoints
    done, total = 0, sum(checkpoint.nbytes for checkpoint in checkpoints)

    def count(chunk: Array) -> Array:
        nonlocal done
        done += chunk.nbytes
        on_progress(done, total)
        return chunk

    return [checkpoint.map(lambda _part, _key, tensor: tensor.map(count)) for checkpoint in checkpoints]
