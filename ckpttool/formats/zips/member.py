"""One file in a zip, readable at any offset.

`zipfile` seeks by inflating from the start, which would take quadratic time over a file's tensors. So a member is read
in blocks, and the inflater's state is saved at intervals to resume from.
"""

import struct
import zipfile
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from ckpttool.errors import DamageCode, DamageError, InputError
from ckpttool.formats.source import Readable, Source

_BLOCK_BYTES = 1 << 18
_INPUT_BYTES = 1 << 15
_MOST_SEEK_POINTS, _LEAST_SPACING = 64, 16
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED = 1


@dataclass(frozen=True)
class _SeekPoint:
    """The inflater's state at the start of a block, after `consumed` bytes of compressed input."""

    block: int
    inflater: Any
    consumed: int


@dataclass(frozen=True)
class Block:
    """One inflated block of a member, and the point from which to inflate the next."""

    member: "Member"
    number: int
    data: bytes
    end: _SeekPoint | None


class Member:
    """One file in a zip. All members share one small cache of `recent` blocks, which bounds the memory.

    Clear `has_checksum` if the zip's writer is known to have left the CRC out.
    """

    def __init__(self, archive: Source, entry: zipfile.ZipInfo, recent: deque[Block]) -> None:
        self.archive, self.entry, self.size = archive, entry, entry.file_size
        self.has_checksum = True
        self._recent = recent
        self._blocks = -(-self.size // _BLOCK_BYTES)
        self._spacing = max(_LEAST_SPACING, self._blocks // _MOST_SEEK_POINTS)
        self._seek_points: dict[int, _SeekPoint] = {}
        self._checked = (0, 0)  # how many blocks have been checked, and their CRC

    def source(self, path: Path) -> Source:
        return _MemberSource(path, self.size, self.archive.modified_ns, self)

    def unchecked(self) -> Source:
        """Return the fastest source of the bytes, for a reader that sees to the CRC itself. Its errors name the zip."""
        is_stored = self.entry.compress_type == zipfile.ZIP_STORED
        return self.archive.range(self._start, self.size) if is_stored else self.source(self.archive.path)

    def require_checksum(self, crc: int) -> None:
        """Raise a `DamageError` unless `crc` is the one that the zip records for the whole file."""
        if self.has_checksum and crc != self.entry.CRC:
            raise self._damage(DamageCode.CHECKSUM, "differs from its checksum")

    def read_into(self, buffer: Any, offset: int) -> int:
        data = self._bytes_from(offset)[: len(buffer)]
        buffer[: len(data)] = data
        return len(data)

    def release(self) -> None:
        """Do nothing, since a member keeps no file open."""

    def _bytes_from(self, offset: int) -> memoryview:
        """Return the bytes from `offset` to the end of their block."""
        number, skipped = divmod(offset, _BLOCK_BYTES)
        if offset >= self.size:
            return memoryview(b"")
        data = self._block(number).data
        if self._checked[0] == self._blocks - 1:  # a reader of tensors may stop just short of the last block
            self._check(self._block(self._blocks - 1))
        return memoryview(data)[skipped:]

    def verify(self) -> None:
        """Read the rest of the file, to check its CRC."""
        for number in range(self._checked[0], self._blocks if self.has_checksum else 0):
            self._block(number)

    def _block(self, number: int) -> Block:
        recent = [block for block in tuple(self._recent) if block.member is self]
        if block := next((block for block in recent if block.number == number), None):
            self._check(block)
            return block
        if self.entry.compress_type == zipfile.ZIP_STORED:
            data = self.archive.read(self._start + number * _BLOCK_BYTES, self._length(number))
            return self._remember(Block(self, number, data, None))
        points = [_SeekPoint(0, zlib.decompressobj(-zlib.MAX_WBITS), 0), *self._seek_points.values()]
        points += [block.end for block in recent if block.end]
        block = self._inflate(max((point for point in points if point.block <= number), key=lambda point: point.block))
        while block.end and block.number < number:
            block = self._inflate(block.end)
        return block

    def _inflate(self, point: _SeekPoint) -> Block:
        inflater, consumed, missing, pieces = point.inflater.copy(), point.consumed, self._length(point.block), []
        start = self._start
        with self.archive.open() as stream:
            while missing:
                stream.seek(start + consumed)
                data = stream.read(min(_INPUT_BYTES, self.entry.compress_size - consumed))
                try:
                    pieces.append(inflater.decompress(data, missing))
                except zlib.error as error:
                    raise self._damage(DamageCode.MALFORMED, "cannot be inflated") from error
                missing -= len(pieces[-1])
                consumed += len(data) - len(inflater.unconsumed_tail)
                if missing and (inflater.eof or not data):
                    raise self._damage(DamageCode.MALFORMED, "is shorter than declared")
        end = _SeekPoint(point.block + 1, inflater, consumed)
        if end.block % self._spacing == 0:
            self._seek_points[end.block] = end
        return self._remember(Block(self, point.block, b"".join(pieces), end))

    def _remember(self, block: Block) -> Block:
        self._check(block)
        self._recent.append(block)
        return block

    def _check(self, block: Block) -> None:
        """Add a block to the running CRC if it is the next in order. A zip has only one CRC for a whole file."""
        count, crc = self._checked
        if block.number == count:
            crc = zlib.crc32(block.data, crc)
            if count + 1 == self._blocks:
                self.require_checksum(crc)
            self._checked = (count + 1, crc)

    def _length(self, number: int) -> int:
        return min(_BLOCK_BYTES, self.size - number * _BLOCK_BYTES)

    @cached_property
    def _start(self) -> int:
        """The offset of the member's data in the zip."""
        entry = self.entry
        if entry.flag_bits & _ENCRYPTED or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            how = "encrypted" if entry.flag_bits & _ENCRYPTED else "packed by another method than deflate"
            raise InputError(f"{self.archive.path}: {entry.filename} is {how}. Unpack the zip, and give the folder.")
        header = self.archive.read(entry.header_offset, _LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size)
        signature, name_length, extra_length = _LOCAL_HEADER.unpack(header)
        start: int = entry.header_offset + len(header) + name_length + extra_length
        if signature != b"PK\3\4" or start + entry.compress_size > self.archive.size:
            raise self._damage(DamageCode.MALFORMED, "is not where the list of contents says")
        return start

    def _damage(self, code: DamageCode, what: str) -> DamageError:
        return DamageError(self.archive.path, code, f"the file is damaged: {self.entry.filename} {what}")


@dataclass(frozen=True)
class _MemberSource(Source):
    member: Member

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with super().open() as stream:
            try:
                yield stream
            except DamageError:
                self.member.verify()  # if the zip is what is damaged, say that
                raise

    def _file(self) -> Readable:
        return self.member
