"""Reading the key-value table of an .index file, which is in LevelDB's table format.

Malformed data raises ValueError or IndexError.
"""

from collections.abc import Iterator

from ckpttool import limits
from ckpttool.formats.bounds import Quota
from ckpttool.formats.protobuf import take, varint
from ckpttool.formats.source import Source

_MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_BYTES = 48
_PLAIN, _SNAPPY = 0, 1


def is_table(source: Source) -> bool:
    """Return whether a file ends with the table format's magic number."""
    return source.size >= _FOOTER_BYTES and source.read(source.size - len(_MAGIC), len(_MAGIC)) == _MAGIC


def read_table(data: bytes) -> dict[bytes, bytes]:
    """Return all the keys and values of a table."""
    footer = data[-_FOOTER_BYTES:]
    _, position = varint(footer, varint(footer, 0)[1])  # skip the metaindex, which TensorFlow leaves empty
    table = {}
    nbytes, entries = Quota(limits.HEADER_BYTES, "bytes"), Quota(limits.TENSORS, "tensors")
    for _, handle in _entries(_block(data, footer[position:], nbytes), nbytes):
        entries.spend()  # blocks count too, since an empty one can be listed any number of times
        for key, value in _entries(_block(data, handle, nbytes), nbytes):
            entries.spend()
            table[key] = value
    return table


def extend_crc(crc: int, data: object) -> int:
    """Return the CRC-32C `crc`, extended by `data`."""
    import google_crc32c  # imported here, as only TensorFlow checkpoints need it

    extended: int = google_crc32c.extend(crc, data)
    return extended


def masked(crc: int) -> int:
    """Return a CRC-32C in the masked form in which LevelDB and TensorFlow store it."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _block(data: bytes, handle: bytes, nbytes: Quota) -> bytes:
    """Return a block's content, verified and decompressed. `handle` starts with its offset and size."""
    offset, position = varint(handle, 0)
    block, end = take(data, offset, varint(handle, position)[0] + 1)
    if masked(extend_crc(0, block)) != int.from_bytes(data[end : end + 4], "little"):
        raise ValueError("a block differs from its checksum")
    if block[-1] not in (_PLAIN, _SNAPPY):
        raise ValueError("a block is compressed in an unknown way")
    nbytes.spend(max(len(block), varint(block, 0)[0] if block[-1] == _SNAPPY else 0))
    return expand_snappy(block[:-1]) if block[-1] == _SNAPPY else block[:-1]


def _entries(block: bytes, nbytes: Quota) -> Iterator[tuple[bytes, bytes]]:
    """Yield the keys and values of a block."""
    end = len(block) - 4 * (1 + int.from_bytes(block[-4:], "little"))  # a search index follows the entries
    key, position = b"", 0
    while position < end:
        shared, position = varint(block, position)
        own, position = varint(block, position)
        length, position = varint(block, position)
        ending, position = take(block, position, own)
        value, position = take(block, position, length)
        key = key[:shared] + ending
        nbytes.spend(min(shared, len(key)))  # keys share prefixes, so together they can be larger than the block
        yield key, value


def expand_snappy(data: bytes) -> bytes:
    """Decompress Snappy data. Some builds of TensorFlow compress the blocks with it."""
    size, position = varint(data, 0)
    out = bytearray()
    while len(out) < size:
        count, kind = divmod(data[position], 4)
        field, position = take(data, position + 1, (max(0, count - 59), 1, 2, 4)[kind])
        number = int.from_bytes(field, "little")
        if kind == 0:
            literal, position = take(data, position, 1 + (number if field else count))
            out += literal
            continue
        length, distance = (4 + count % 8, count // 8 * 256 + number) if kind == 1 else (1 + count, number)
        if not 0 < distance <= len(out):
            raise ValueError("a block refers to bytes before its start")
        start = len(out) - distance
        out += (out[start : start + length] * -(-length // distance))[:length]
    return bytes(out)
