"""One file's header: where its tensors stand, and its metadata."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import safetensors
import xxhash

from ckpttool import limits
from ckpttool.errors import DamageError
from ckpttool.formats.bounds import load_json, require_at_most, require_shape, require_tensor_names
from ckpttool.formats.dtypes import resolve_dtype
from ckpttool.formats.safetensors import layout
from ckpttool.formats.safetensors.packing import unpacked
from ckpttool.formats.source import Source
from ckpttool.tensor import Array, DType, Shape, Tensor

# From the last of the library's checks, so a header that gets this far without its data is sound.
_DATA_LEFT_OUT = "incomplete metadata, file not fully covered"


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
        return unpacked(Tensor(self.dtype, self.shape, partial(self._stored, digest)))

    def _stored(self, expected: str | None) -> Iterator[Array]:
        digest = None if expected is None else xxhash.xxh3_64()
        for chunk in self.source.chunks(self.offset, self.length):
            if digest:
                digest.update(chunk.data)
            yield chunk.view(self.dtype)
        if digest and digest.hexdigest() != expected:
            cause = f"{self.name} has changed since it was saved (its digest differs)"
            raise DamageError(self.source.path, "checksum", cause)


def read_header(source: Source) -> tuple[dict[str, Entry], dict[str, str]]:
    start = source.size - data_bytes(source)
    try:
        header = _validated_header(source, start - 8)
    except (ValueError, TypeError, safetensors.SafetensorError) as error:
        raise DamageError(source.path, "malformed", f"the safetensors header is damaged ({error})") from error
    entries, metadata = {}, header.pop(layout.METADATA, None) or {}
    for name, entry in header.items():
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
    head = source.read(0, 8 + length)
    header = load_json(head[8:])
    entries = {name: entry for name, entry in dict(**header).items() if name != layout.METADATA}
    require_tensor_names(entries)
    _require_known_types(source, entries)
    # Not safe_open: it maps the whole file copy-on-write, which Windows counts against memory and the paging file.
    try:
        safetensors.deserialize(head)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        if not str(error).endswith(_DATA_LEFT_OUT):
            raise
    if len(head) + max((entry["data_offsets"][1] for entry in entries.values()), default=0) != source.size:
        raise _truncated(source)
    for entry in entries.values():
        require_shape(entry["shape"])
    return header


def _require_known_types(source: Source, entries: dict[str, Any]) -> None:
    """Before the library, to which a type that is newer than itself is just bad JSON."""
    for name, entry in entries.items():
        match entry:
            case {"dtype": str(code)} if code not in layout.DTYPES:
                cause = f"{name} has the type {code!r:.40}, which this ckpt does not know"
                raise DamageError(source.path, "malformed", cause, "Upgrade ckpt, or copy the file again.")


def _truncated(source: Source) -> DamageError:
    return DamageError(source.path, "truncated", "the file is cut short, or has bytes past its end")
