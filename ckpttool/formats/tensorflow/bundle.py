"""Reading TensorFlow's tensor bundle: an .index file, which says where each tensor is in the .data shards."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ckpttool import limits
from ckpttool.checkpoint import Checkpoint, Omitted
from ckpttool.errors import DamageCode, DamageError, InputError
from ckpttool.formats.bounds import Quota, require_at_most, require_name, require_shape, resolve_dtype
from ckpttool.formats.format import Outline
from ckpttool.formats.protobuf import Message, take, varint
from ckpttool.formats.roles import by_role, partitioned_variables, roles_from_names
from ckpttool.formats.signatures import require_content
from ckpttool.formats.source import Source, require_shards
from ckpttool.formats.tensorflow.objects import GRAPH_KEY, roles_from_graph
from ckpttool.formats.tensorflow.table import extend_crc, is_table, masked, read_table
from ckpttool.tensor import Array, DType, Shape, Tensor

# The keys are the numbers of TensorFlow's DataType. 11 to 16 are quantised integers, which are stored as plain ones.
_DTYPES = {
    **{1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 8: "complex64", 9: "int64"},
    **{10: "bool", 11: "int8", 12: "uint8", 13: "int32", 14: "bfloat16", 15: "int16", 16: "uint16", 17: "uint16"},
    **{19: "float16", 22: "uint32", 23: "uint64", 24: "float8_e5m2", 25: "float8_e4m3fn"},
    **{26: "float8_e4m3fnuz", 28: "float8_e5m2fnuz"},
}
# Tensors of these types are omitted.
_OTHER_TYPES = {
    **{7: "string", 18: "complex128", 20: "resource", 21: "variant", 27: "float8_e4m3b11fnuz"},
    **{29: "int4", 30: "uint4", 31: "int2", 32: "uint2", 33: "float4_e2m1fn"},
}
# How an entry with such a type and an empty shape starts.
_INTEGER_SCALARS = {b"\x08\x03\x12\x00": "int32", b"\x08\x09\x12\x00": "int64"}
_BUNDLE_VERSION = 1
# Field numbers of BundleHeaderProto, VersionDef and BundleEntryProto.
_SHARD_COUNT, _IS_BIG_ENDIAN, _VERSIONS = 1, 2, 3
_OLDEST_READER = 2
_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _CRC, _SLICES = range(1, 8)


def read_bundle(index: Source, prefix: Path) -> Checkpoint:
    """Read a checkpoint lazily. `prefix` is the path that the shards' names start with, such as model.ckpt-1000.

    Raises:
        InputError: The checkpoint is big-endian or too new. It is a `DamageError` if the index is damaged, or a shard
            is missing or truncated.
    """
    if not is_table(index):
        require_content(index)
        raise DamageError(index.path, DamageCode.TRUNCATED, "the file is cut short, or is no TensorFlow index")
    try:
        return _Bundle(index, prefix).checkpoint()
    except (ValueError, LookupError) as error:
        raise DamageError(index.path, DamageCode.MALFORMED, f"the TensorFlow index is damaged ({error})") from error


def outline_of_bundle(index: Source, prefix: Path) -> Outline | None:
    """Return the entries without their checksums, and the values of the integer scalars. None if they are malformed."""
    with suppress(ValueError, LookupError):
        return _Bundle(index, prefix).outline()
    return None


class _Slices(NamedTuple):
    """A tensor that is stored in slices. Each of `pieces` has a slice's start along every axis, and its values."""

    dtype: DType
    shape: Shape
    pieces: list[tuple[Shape, Tensor]]

    @property
    def is_whole(self) -> bool:
        return sum(tensor.size for _, tensor in self.pieces) == math.prod(self.shape)


class _Bundle:
    """A parsed index and its data shards. Malformed entries raise ValueError or LookupError."""

    def __init__(self, index: Source, prefix: Path) -> None:
        require_at_most(index.size, limits.HEADER_BYTES, "bytes")
        self.index = index
        self.fields = Quota(limits.PROTOBUF_FIELDS, "fields")
        self.entries = read_table(index.read(0, index.size))
        header = Message(self.entries.pop(b""), self.fields)
        if header.number(_IS_BIG_ENDIAN):
            raise InputError(f"{index.path}: a big-endian machine wrote it. Save it again on a little-endian one.")
        if header.message(_VERSIONS).number(_OLDEST_READER) > _BUNDLE_VERSION:
            raise InputError(f"{index.path}: it has a later version of TensorFlow's format. Upgrade ckpt.")
        require_at_most(count := header.number(_SHARD_COUNT), limits.SHARDS, "shards")
        paths = [prefix.with_name(f"{prefix.name}.data-{number:05}-of-{count:05}") for number in range(count)]
        self.shards = require_shards(paths, index.path)

    def checkpoint(self) -> Checkpoint:
        tensors, sliced, omitted = {}, {}, []
        for key in self.entries:
            if key.startswith(b"\0"):  # a slice of another entry
                continue
            require_name(key)
            entry = self._entry(key)
            name, number = key.decode(), entry.number(_DTYPE)
            if number not in _DTYPES:
                omitted.append(Omitted(name, _OTHER_TYPES.get(number, f"type {number}"), _shape(entry)))
            elif entry.has(_SLICES):
                sliced[name] = self._slices(name, entry, resolve_dtype(_DTYPES[number]))
            else:
                tensors[name] = self._tensor(name, entry, resolve_dtype(_DTYPES[number]))
        tensors |= {name: self._joined(name, slices) for name, slices in _merge_slot_partitions(sliced).items()}
        tensors = dict(sorted(tensors.items()))  # the index's order
        if sum(tensor.nbytes for tensor in tensors.values()) > sum(shard.size for shard in self.shards):
            raise ValueError("its tensors have more bytes than the shards")
        if GRAPH_KEY in self.entries:
            roles = roles_from_graph(self._string(self._entry(GRAPH_KEY)), tensors)
        else:
            roles = roles_from_names({name: tensor.shape for name, tensor in tensors.items()})
        return by_role(tensors, roles, omitted, self.index.path)

    def outline(self) -> Outline:
        counters = {
            key.decode(): [self._tensor("", self._entry(key), np.dtype(dtype)).read().item()]
            for key, entry in self.entries.items()
            if (dtype := _INTEGER_SCALARS.get(entry[:4]))
        }
        entries = tuple((key, entry[:-4]) for key, entry in self.entries.items())  # each ends in its CRC
        return Outline((hash(entries), *(shard.size for shard in self.shards)), counters)

    def _entry(self, key: bytes) -> Message[bytes]:
        return Message(self.entries[key], self.fields)

    def _shard(self, entry: Message[bytes]) -> Source:
        """Return the shard that holds an entry's data, after checking that it is long enough."""
        shard = self.shards[entry.number(_SHARD)]
        if entry.number(_OFFSET) + entry.number(_SIZE) > shard.size:
            if any(shard.read(0, 8)):  # zeros at the start are ordinary values here
                require_content(shard)
            raise DamageError(shard.path, DamageCode.TRUNCATED, "the file is cut short")
        return shard

    def _tensor(self, name: str, entry: Message[bytes], dtype: DType) -> Tensor:
        """Return an entry's lazy tensor, which checks its CRC when it is read."""
        shard = self._shard(entry)
        tensor = shard.tensor(entry.number(_OFFSET), dtype, _shape(entry))
        if tensor.nbytes != entry.number(_SIZE):
            raise ValueError(f"the size of {name} does not fit its shape")

        def chunks() -> Iterator[Array]:
            crc = 0
            for chunk in tensor.chunks():
                crc = extend_crc(crc, chunk.view(np.uint8))
                yield chunk
            if masked(crc) != entry.number(_CRC):
                raise DamageError(
                    shard.path, DamageCode.CHECKSUM, f"{name} has changed since it was saved (its CRC differs)"
                )

        return replace(tensor, chunks=chunks)

    def _slices(self, name: str, entry: Message[bytes], dtype: DType) -> _Slices:
        shape, pieces = _shape(entry), []
        for piece in entry.messages(_SLICES):
            extents = [(extent.number(1), extent.number(2, -1)) for extent in piece.messages(1)]
            tensor = self._tensor(name, self._entry(_slice_key(name, extents)), dtype)
            starts = tuple(start for start, _ in extents)
            if any(start + length > side for start, length, side in zip(starts, tensor.shape, shape, strict=True)):
                raise ValueError(f"a slice of {name} lies outside it")
            pieces.append((starts, tensor))
        return _Slices(dtype, shape, pieces)

    def _joined(self, name: str, slices: _Slices) -> Tensor:
        """Return the lazy tensor of a variable that is partitioned, or was sliced to fit the shards."""
        dtype, shape, pieces = slices

        def join() -> Array:
            whole, is_filled = np.empty(shape, dtype), np.zeros(shape, bool)
            for starts, tensor in pieces:
                place = tuple(slice(start, start + side) for start, side in zip(starts, tensor.shape, strict=True))
                whole[place], is_filled[place] = tensor.read(), True
            if not is_filled.all():
                raise DamageError(self.index.path, DamageCode.MALFORMED, f"the slices of {name} overlap")
            return whole

        if not slices.is_whole:
            raise ValueError(f"the slices of {name} do not fill it")
        return Tensor.deferred(dtype, shape, join)

    def _string(self, entry: Message[bytes]) -> bytes:
        """Read a string scalar, which is stored as its length, the CRC of that length, and its bytes."""
        shard = self._shard(entry)
        require_at_most(entry.number(_SIZE), limits.HEADER_BYTES, "bytes in its graph of objects")
        data = shard.read(entry.number(_OFFSET), entry.number(_SIZE))
        length, start = varint(data, 0)
        rest, _ = take(data, start, 4 + length)
        if masked(extend_crc(0, length.to_bytes(4, "little") + rest)) != entry.number(_CRC):
            raise DamageError(shard.path, DamageCode.CHECKSUM, "its graph of objects has changed since it was saved")
        return rest[4:]


def _merge_slot_partitions(sliced: dict[str, _Slices]) -> dict[str, _Slices]:
    """Merge the partitions of each optimizer slot, under the name of the first.

    Inside a scope, each partition has its own entry: `V/t_0/Adam`, `V/t_1/Adam` and so on. The names of one slot's
    entries are equally long.
    """
    groups: defaultdict[object, list[str]] = defaultdict(list)
    for name, slices in sliced.items():
        stem, _, slot = name.rpartition("/")
        variable = None if slices.is_whole else next(filter(sliced.get, partitioned_variables(stem)), None)
        groups[(variable, slot, len(name), slices.dtype, slices.shape) if variable else name].append(name)
    gathered = {}
    for names in groups.values():
        first = min(names, key=lambda name: min(starts for starts, _ in sliced[name].pieces))
        gathered[first] = sliced[first]._replace(pieces=[piece for name in names for piece in sliced[name].pieces])
    return gathered


def _shape(entry: Message[bytes]) -> Shape:
    shape = tuple(axis.number(1) for axis in entry.message(_SHAPE).messages(2))
    require_shape(shape)
    return shape


def _slice_key(name: str, extents: list[tuple[int, int]]) -> bytes:
    """Return the index key of a slice, in TensorFlow's order-preserving encoding.

    It has a zero, the tensor's name, the rank, and the start and length along each axis.
    """

    def signed(number: int) -> bytes:
        length = max(number, ~number).bit_length() // 7 + 1
        leading_ones = (2**length - 1) << 7 * length
        return int(number % 256**length ^ leading_ones).to_bytes(length)

    rank = bytes([1, len(extents)]) if extents else b"\0"
    return b"\0" + name.encode() + b"\0\1" + rank + b"".join(signed(number) for pair in extents for number in pair)
