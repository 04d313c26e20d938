"""One file's header: where its tensors stand, and its metadata."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import safetensors
import xxhash

from ckpttool import limits
from ckpttool.errors import DamageError
from ckpttool.formats.bounds import load_json, require_at_most, require_shape, require_tensor_names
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
    start = source.size - data_bytes(source)
    try:
        header = _validated_header(source, start - 8)
        metadata = header.pop(layout.METADATA, None) or {}
        for entry in header.values():
            require_shape(entry["shape"])
    except (ValueError, TypeError, safetensors.SafetensorError) as error:
        raise DamageError(source.path, "malformed", f"the safetensors header is damaged ({error})") from error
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


def _validated_header(source: Source, length: int) -> Any:
    """The limits come first: the library would abort the process if it ran out of memory."""
    require_at_most(length, limits.HEADER_BYTES, "bytes")
    if 8 + length > source.size:
        raise _truncated(source)
    header = load_json(source.read(8, length))
    require_tensor_names([name for name in dict(**header) if name != layout.METADATA])
    try:
        with reading(source.path), safetensors.safe_open(source.path, framework="numpy"):
            return header
    except safetensors.SafetensorError as error:
        if "incomplete" in str(error):
            raise _truncated(source) from error
        raise


def _truncated(source: Source) -> DamageError:
    return DamageError(source.path, "truncated", "the file is cut short, or has bytes past its end")
