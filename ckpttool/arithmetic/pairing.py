"""Finding the same tensor in two checkpoints of any formats, and reading several side by side."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.tensor import Array, DType, Tensor

# A few float64 copies of this many values stay in the processor's cache.
BLOCK = 1 << 16


class Member(NamedTuple):
    part: Part
    key: str

    @property
    def tensor(self) -> Tensor:
        return self.part.tensors[self.key]


def members(checkpoint: Checkpoint, beside: Checkpoint) -> dict[str, Member]:
    """By a name that no format changes, and that the same tensor has in `beside`."""
    return {
        prefix + name: Member(part, key)
        for part in checkpoint.parts.values()
        for prefix in [_prefix(part, beside) if checkpoint.has_one_namespace else f"{part.name}/"]
        for name, key in plain_keys(part).items()
    }


def full_key(checkpoint: Checkpoint, part: Part, key: str) -> str:
    """What a message calls a tensor."""
    return key if checkpoint.has_one_namespace else f"{part.name}/{key}"


def plain_keys(part: Part) -> dict[str, str]:
    """Each key by its form without the `:0`, which safetensors files drop."""
    return {key if (name := key.removesuffix(":0")) in part.tensors else name: key for key in part.tensors}


def are_comparable(a: Tensor, b: Tensor) -> bool:
    """Programs store a counter as a scalar or with the shape (1,), as they please."""
    return a.shape == b.shape or a.size == b.size == 1


def wide_type(tensors: Sequence[Tensor]) -> DType:
    return np.dtype(np.complex128 if any(tensor.dtype.kind == "c" for tensor in tensors) else np.float64)


def in_step(tensors: Sequence[Tensor]) -> Iterator[list[Array]]:
    """Equally long blocks of equally large tensors. Each is read to its end, where its digest is checked."""
    streams = [(chunk for chunk in tensor.chunks() if chunk.size) for tensor in tensors]
    spent = np.empty(0)
    chunks: list[Array] = [spent] * len(streams)
    while True:
        chunks = [chunk if chunk.size else next(stream, spent) for chunk, stream in zip(chunks, streams, strict=True)]
        if not (length := min(BLOCK, *(chunk.size for chunk in chunks))):
            return
        yield [chunk[:length] for chunk in chunks]
        chunks = [chunk[length:] for chunk in chunks]


def _prefix(part: Part, beside: Checkpoint) -> str:
    """Beside a whole model, a lone file stands for the part that has most of its keys, or else its name."""
    if beside.has_one_namespace:
        return ""
    names = plain_keys(part).keys()
    likeness = {name: (len(names & plain_keys(other)), name == part.name) for name, other in beside.parts.items()}
    twin = max(likeness, key=likeness.__getitem__, default=None)
    return f"{twin}/" if twin and likeness[twin][0] else ""
