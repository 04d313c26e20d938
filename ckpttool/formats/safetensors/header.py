"""The layout of one safetensors file: parsing its header, ckpt's reserved names, and types narrower than a byte.

A file has the header's length in 8 bytes, the header as JSON, and the tensors' data. ckpt describes the model in a JSON
"document", which it stores as a string in the header's metadata.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import safetensors
import xxhash

from ckpttool import limits
from ckpttool.errors import DamageCode, DamageError
from ckpttool.formats.bounds import load_json, require_at_most, require_shape, require_tensor_names, resolve_dtype
from ckpttool.formats.source import Source
from ckpttool.tensor import Array, DType, Shape, Tensor

METADATA = "__metadata__"
DOCUMENT = "ckpt"
"""The metadata key of the document."""
DISPLACED = "ckpt.foreign"
"""The metadata key to which another program's value for the key "ckpt" is moved."""
FORMAT, DEFAULT_FORMAT = "format", "pt"
"""Transformers 4 and Accelerate reject a file whose metadata lacks this key."""
ADDED_FORMAT = "added_format"
"""True in the document if ckpt added the key `FORMAT`, so that reading can restore the original metadata."""
OWN = "__ckpt__/"
"""The prefix of tensors that belong to no part, such as the loss history and arrays among the options."""
LOSS_HISTORY = OWN + "loss_history"
LOSS_WIDTHS = OWN + "loss_history_widths"

DTYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "C64": "complex64",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F4": "float4_e2m1fn",
}
CODES = {dtype: code for code, dtype in DTYPES.items()}

# The library is given the header without the data. This error comes from its last check, so it means a valid header.
_MISSING_DATA_ERROR = "incomplete metadata, file not fully covered"


def tensor_name(part: str, key: str, *, has_one_namespace: bool) -> str:
    """Return the name under which a part's tensor is stored."""
    name = key.removesuffix(":0")
    return name if has_one_namespace else f"{part}/{name}"


@dataclass(frozen=True)
class Entry:
    """One tensor in the header. `offset` and `length` are the position of its bytes in the whole file."""

    source: Source
    name: str
    dtype: DType
    shape: Shape
    offset: int
    length: int

    def tensor(self, digest: str | None = None) -> Tensor:
        """Return the lazy tensor. Reading it checks `digest`, if given, as the format has no checksums of its own."""
        return unpacked(Tensor(self.dtype, self.shape, partial(self._stored, digest)))

    def _stored(self, expected: str | None) -> Iterator[Array]:
        digest = None if expected is None else xxhash.xxh3_64()
        for chunk in self.source.chunks(self.offset, self.length):
            if digest:
                digest.update(chunk.data)
            yield chunk.view(self.dtype)
        if digest and digest.hexdigest() != expected:
            cause = f"{self.name} has changed since it was saved (its digest differs)"
            raise DamageError(self.source.path, DamageCode.CHECKSUM, cause)


def read_header(source: Source) -> tuple[dict[str, Entry], dict[str, str]]:
    """Return a file's entries by name, and its metadata.

    Raises:
        DamageError: The header is malformed or exceeds a limit, or the file's size does not match it.
    """
    start = source.size - data_bytes(source)
    try:
        header = _validated_header(source, start - 8)
    except (ValueError, TypeError, safetensors.SafetensorError) as error:
        raise DamageError(source.path, DamageCode.MALFORMED, f"the safetensors header is damaged ({error})") from error
    entries, metadata = {}, header.pop(METADATA, None) or {}
    for name, entry in header.items():
        dtype, (first, last) = resolve_dtype(DTYPES[entry["dtype"]]), entry["data_offsets"]
        entries[name] = Entry(source, name, dtype, tuple(entry["shape"]), start + first, last - first)
    return entries, metadata


def data_bytes(source: Source) -> int:
    """Return the number of bytes after the header."""
    return source.size - 8 - int.from_bytes(source.read(0, 8), "little")


def _validated_header(source: Source, length: int) -> Any:
    """Parse and validate the header. Limits are checked first, as the library aborts if it runs out of memory."""
    require_at_most(length, limits.HEADER_BYTES, "bytes")
    if 8 + length > source.size:
        raise _truncated(source)
    head = source.read(0, 8 + length)
    header = load_json(head[8:])
    entries = {name: entry for name, entry in dict(**header).items() if name != METADATA}
    require_tensor_names(entries)
    _require_known_types(source, entries)
    # Not safe_open: it maps the whole file copy-on-write, which Windows counts against memory and the paging file.
    try:
        safetensors.deserialize(head)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        if not str(error).endswith(_MISSING_DATA_ERROR):
            raise
    if len(head) + max((entry["data_offsets"][1] for entry in entries.values()), default=0) != source.size:
        raise _truncated(source)
    for entry in entries.values():
        require_shape(entry["shape"])
    return header


def _require_known_types(source: Source, entries: dict[str, Any]) -> None:
    """Name any unknown dtype in an error. The library would report a type newer than itself as bad JSON."""
    for name, entry in entries.items():
        match entry:
            case {"dtype": str(code)} if code not in DTYPES:
                cause = f"{name} has the type {code!r:.40}, which this ckpt does not know"
                raise DamageError(source.path, DamageCode.MALFORMED, cause, "Upgrade ckpt, or copy the file again.")


def _truncated(source: Source) -> DamageError:
    return DamageError(source.path, DamageCode.TRUNCATED, "the file is cut short, or has bytes past its end")


def packed(tensor: Tensor) -> Iterable[Array]:
    """Return a tensor's chunks as they are stored, with values of fewer than 8 bits packed together."""
    return _repack_bits(tensor.chunks(), tensor.bits, 8) if tensor.bits < 8 else tensor.chunks()


def unpacked(stored: Tensor) -> Tensor:
    """Undo `packed`: return the tensor with one value in each byte, if its values have fewer than 8 bits."""
    if stored.bits >= 8:
        return stored
    return replace(stored, chunks=lambda: (c.view(stored.dtype) for c in _repack_bits(stored.chunks(), 8, stored.bits)))


def _repack_bits(chunks: Iterable[Array], old: int, new: int) -> Iterator[Array]:
    """Repack a stream with `old` bits in each byte into one with `new` bits in each byte, lowest bits first."""
    group = math.lcm(old, new) // old
    left_over = np.empty(0, np.uint8)
    for chunk in chunks:
        data = np.concatenate([left_over, chunk.view(np.uint8)])
        data, left_over = np.split(data, [data.size - data.size % group])
        words = np.zeros(data.size // group, np.uint32)
        for place in range(group):
            words |= data[place::group].astype(np.uint32) << place * old
        values = [(words >> shift & 2**new - 1).astype(np.uint8) for shift in range(0, group * old, new)]
        yield np.stack(values, axis=1).reshape(-1)
