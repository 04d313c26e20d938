"""One file's header: where its tensors stand, and its metadata."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace

import safetensors
import xxhash

from ckpttool import limits
from ckpttool.errors import DamageError
from ckpttool.formats.dtypes import resolve_dtype
from ckpttool.formats.safetensors import layout
from ckpttool.formats.safetensors.packing import unpacked
from ckpttool.formats.source import Source, reading
from ckpttool.tensor import Array, DType, Shape, Tensor, raw_bytes


@dataclass(frozen=True)
class Entry:
    source: Source
    name: str
    dtype: DType
    shape: Shape
    offset: int
    length: int

    def tensor(self, digest: str | None = None) -> Tensor:
        """With a digest, it is checked as it is read: the format itself does not notice an altered byte."""
        tensor = Tensor(self.dtype, self.shape, tuple)
        return replace(tensor, chunks=lambda: unpacked(self._stored(digest), tensor))

    def _stored(self, expected: str | None) -> Iterator[Array]:
        digest = xxhash.xxh3_64()
        for chunk in self.source.chunks(self.offset, self.length):
            if expected is not None:
                digest.update(raw_bytes(chunk))
            yield chunk
        if expected not in (None, digest.hexdigest()):
            cause = f"{self.name} has changed since it was saved (its digest differs)"
            raise DamageError(self.source.path, "checksum", cause)


def read_header(source: Source) -> tuple[dict[str, Entry], dict[str, str]]:
    _validate(source)
    start = source.size - data_bytes(source)
    header = json.loads(source.read(8, start - 8))
    metadata = header.pop(layout.METADATA, None) or {}
    if len(header) > limits.TENSORS or any(len(entry["shape"]) > limits.RANK for entry in header.values()):
        cause = f"it lists more than {limits.TENSORS:,} tensors, or one with more than {limits.RANK} axes"
        raise DamageError(source.path, "malformed", cause)
    entries = {}
    for name, entry in header.items():
        if entry["dtype"] not in layout.DTYPES:
            cause = f"{name} is {entry['dtype']}, which is newer than this ckpt"
            raise DamageError(source.path, "malformed", cause, "Upgrade ckpt.")
        dtype, (first, last) = resolve_dtype(layout.DTYPES[entry["dtype"]]), entry["data_offsets"]
        entries[name] = Entry(source, name, dtype, tuple(entry["shape"]), start + first, last - first)
    return entries, metadata


def data_bytes(source: Source) -> int:
    """The size of all that follows the header."""
    return source.size - 8 - int.from_bytes(source.read(0, 8), "little")


def _validate(source: Source) -> None:
    try:
        with reading(source.path), safetensors.safe_open(source.path, framework="numpy"):
            pass
    except safetensors.SafetensorError as error:
        if "incomplete" in str(error) or "invalid header length" in str(error):
            raise DamageError(source.path, "truncated", "the file is cut short, or has bytes past its end") from error
        raise DamageError(source.path, "malformed", f"the safetensors header is damaged ({error})") from error
