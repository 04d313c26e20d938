"""Writing safetensors as a stream. The library's own writer needs every tensor in memory at once."""

import json
import math
import re
from collections.abc import Container
from dataclasses import dataclass
from itertools import chain
from typing import Any

import xxhash

from ckpttool import limits
from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import InputError
from ckpttool.formats.bounds import (
    require_expansion,
    require_json,
    require_state,
    require_tensor_names,
    too_large_to_write,
)
from ckpttool.formats.safetensors import header
from ckpttool.formats.safetensors.document import FIRST_VERSION, VERSION, describe
from ckpttool.formats.safetensors.ties import dropped_names, tied_names
from ckpttool.formats.source import Sink
from ckpttool.tensor import Tensor, raw_bytes

_PLACEHOLDER_DIGEST = xxhash.xxh3_64_hexdigest(b"")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


@dataclass(frozen=True)
class Shard:
    """One file to write.

    Attributes:
        tensors: Its tensors, by stored name.
        metadata: Other programs' metadata.
        document: ckpt's document, without the digests.
        earlier: The shards whose digests its header repeats. They must be written first.
        digests: The digest of each tensor. `write` fills this in.
    """

    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    document: dict[str, Any]
    earlier: list["Shard"]
    digests: dict[str, str]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def write(self, sink: Sink) -> None:
        """Write the tensors, and then the header with their digests into the space reserved for it."""
        # Writing the widest types first keeps every tensor aligned, for readers that memory-map the file.
        tensors = dict(sorted(self.tensors.items(), key=lambda entry: -entry[1].dtype.itemsize))
        entries = _entries(tensors)
        # All digests are equally long, so the header's size is known before the data has been read.
        sink.reserve_head(len(self._header(entries, dict.fromkeys(tensors, _PLACEHOLDER_DIGEST))))
        self.digests.update({name: _write_tensor(tensor, sink) for name, tensor in tensors.items()})
        sink.write_head(self._header(entries, self.digests))

    def _header(self, entries: dict[str, Any], digests: dict[str, str]) -> bytes:
        earlier = {name: shard.digests[name] for shard in self.earlier for name in shard.tensors}
        added = {} if header.FORMAT in self.metadata else {header.ADDED_FORMAT: True}
        document = _json(self.document | added | {"digests": earlier | digests})
        foreign = {header.DISPLACED if key == header.DOCUMENT else key: text for key, text in self.metadata.items()}
        foreign.setdefault(header.FORMAT, header.DEFAULT_FORMAT)
        metadata = dict(sorted(foreign.items())) | {header.DOCUMENT: document}
        text = _json({header.METADATA: metadata} | entries).encode()
        text += b" " * (-len(text) % 8)
        try:
            require_json(text)
        except ValueError as error:
            raise InputError(f"The safetensors header would be too large: {error}. Use --max-shard-size.") from error
        return len(text).to_bytes(8, "little") + text


def write_safetensors(checkpoint: Checkpoint, sink: Sink) -> None:
    """Write a checkpoint as a single file."""
    [whole] = split(checkpoint, None)
    whole.write(sink)


def require_metadata_keys(keys: Container[str]) -> None:
    """Raise an `InputError` if a user's metadata has the key of ckpt's own document."""
    if header.DOCUMENT in keys:
        raise InputError(f"The metadata key {header.DOCUMENT} holds ckpt's description of the file. Choose another.")


def split(checkpoint: Checkpoint, shard_bytes: int | None) -> list[Shard]:
    """Divide a checkpoint into shards, which must be written in order.

    Each has at most `shard_bytes` of tensor data, except that a larger tensor gets a shard of its own. None gives a
    single shard. The last one describes the model and has every digest, so a shard from another save is detected.
    """
    tensors, dropped = _named_tensors(checkpoint), dropped_names(checkpoint)
    try:
        require_state(checkpoint)
        document, arrays = describe(checkpoint)
        require_tensor_names(tensors := tensors | arrays)
        stored = {name: tensor for name, tensor in tensors.items() if name not in dropped}
        require_expansion(checkpoint.nbytes, sum(tensor.nbytes for tensor in stored.values()))
    except ValueError as error:
        raise too_large_to_write(error) from error
    if ties := tied_names(checkpoint):
        document["ties"] = ties
    if dropped:
        document["version"] = VERSION
    *groups, last = _groups(stored, shard_bytes or math.inf)
    count = len(groups) + 1
    if count > limits.SHARDS:
        raise InputError(f"That would make more than {limits.SHARDS:,} shards. Choose a larger --max-shard-size.")
    shards = [
        Shard(group, checkpoint.metadata, {"version": FIRST_VERSION, "shard": [number, count]}, [], {})
        for number, group in enumerate(groups, 1)
    ]
    place = {"shard": [count, count]} if shards else {}
    return [*shards, Shard(last, checkpoint.metadata, document | place, shards, {})]


def _groups(tensors: dict[str, Tensor], max_bytes: float) -> list[dict[str, Tensor]]:
    groups: list[dict[str, Tensor]] = [{}]
    filled = 0
    for name, tensor in tensors.items():
        if groups[-1] and filled + tensor.nbytes > max_bytes:
            groups.append({})
            filled = 0
        groups[-1][name] = tensor
        filled += tensor.nbytes
    return groups


def _named_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return the parts' tensors by the names under which they are stored."""
    tensors: dict[str, Tensor] = {}
    is_flat = checkpoint.has_one_namespace
    for part in checkpoint.parts.values():
        for key, tensor in part.tensors.items():
            name = header.tensor_name(part.name, key, has_one_namespace=is_flat)
            if name in tensors or name == header.METADATA or name.startswith(header.OWN):
                raise _cannot_write(f"the name {name!r} is reserved or appears twice")
            tensors[name] = tensor
    for text in filter(_SURROGATE.search, chain(tensors, *checkpoint.metadata.items())):
        raise _cannot_write(f"{text!r} is not valid Unicode")
    return tensors


def _entries(tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Return the header's entry for each tensor, with the data laid out in this order."""
    entries, offset = {}, 0
    for name, tensor in tensors.items():
        if tensor.dtype.name not in header.CODES:
            raise _cannot_write(f"{name} is {tensor.dtype}, which the format lacks")
        if tensor.size * tensor.bits % 8:
            raise _cannot_write(f"the {tensor.bits}-bit values of {name} do not end at a whole byte")
        span = [offset, offset := offset + tensor.nbytes]
        entries[name] = {"dtype": header.CODES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": span}
    return entries


def _write_tensor(tensor: Tensor, sink: Sink) -> str:
    """Write a tensor's data and return its digest."""
    digest = xxhash.xxh3_64()
    for data in map(raw_bytes, header.packed(tensor)):
        digest.update(data)
        sink.write(data)
    return digest.hexdigest()


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def _cannot_write(reason: str) -> InputError:
    return InputError(f"This checkpoint cannot be written as safetensors: {reason}. Choose another format.")
