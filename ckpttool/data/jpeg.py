"""Reading a JPEG, alone or inside a pack. Its structure is checked cheaply, and its pixels are decoded on demand."""

import io
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np

from ckpttool import limits
from ckpttool.errors import DamageCode, DamageError
from ckpttool.formats.source import Source
from ckpttool.tensor import Array

_START, _END = b"\xff\xd8", b"\xff\xd9"
_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"  # the width and the height follow
_APP15, _SCAN, _FILL = 0xEF, 0xDA, 0xFF
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}  # the start-of-frame markers, which give the size


@dataclass(frozen=True)
class Header:
    """What the segments before a JPEG's compressed pixels say.

    Attributes:
        height: The picture's height in pixels.
        width: Its width.
        metadata: The start and end in the file of the last APP15 segment's content, where DeepFaceLab stores metadata.
        scan_start: The offset at which the scan, with the compressed pixels, starts.
    """

    height: int
    width: int
    metadata: tuple[int, int] | None
    scan_start: int


@dataclass(frozen=True, slots=True)
class Jpeg:
    """A JPEG in the bytes `start` to `end` of `source`. `member` is its name if the source is a pack."""

    source: Source
    start: int
    end: int
    member: str | None = None

    @property
    def path(self) -> Path:
        """The picture's file or, in a pack, the pack's path followed by the picture's name."""
        return self.source.path if self.member is None else Path(f"{self.source.path}/{self.member}")

    def header(self) -> Header | None:
        """Parse the header, or return None if this is not a JPEG."""
        with self.source.open() as stream:
            stream.seek(self.start)
            if self._read_exactly(stream, 2) == _START:
                return self._read_segments(stream)
            if self._read_exactly(stream, 2) == b"\0\0":
                raise self._zero_filled()
            return None

    def require_whole(self) -> None:
        """Raise `DamageError` if the end marker is missing. A decoder might silently fill in a truncated picture."""
        self._require_size_limit()
        self._require_end(self.source.read(self.end - 2, 2))

    def pixels(self) -> Array:
        """Decode the picture to 8-bit BGR. Any Exif orientation is ignored, as the landmarks ignore it too."""
        self._require_size_limit()
        data = self.source.read(self.start, self.end - self.start)
        self._require_end(data[-2:])
        return self.decode(data, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION, "picture")

    def plain_pixels(self) -> Array:
        """Decode a JPEG or PNG that has no landmarks to 8-bit BGR, turned upright by its Exif orientation."""
        self._require_size_limit()
        data = self.source.read(self.start, self.end - self.start)
        if data.startswith(_START):
            self._require_end(data[-2:])
        elif not data.startswith(_PNG_START):
            raise self.damage(DamageCode.MALFORMED, "this is neither a JPEG nor a PNG")
        return self.decode(data, cv2.IMREAD_COLOR, "picture")

    def decode(self, data: bytes, flags: int, what: str) -> Array:
        """Decode this picture, or a PNG or JPEG from its metadata, with OpenCV's `flags`. `what` is for messages."""
        side = self._declared_side(data)
        if side > limits.PICTURE_SIDE:
            raise self.damage(
                DamageCode.MALFORMED, f"the {what} is past the limit of {limits.PICTURE_SIDE:,} pixels a side"
            )
        try:
            pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags) if side else None
        except cv2.error:
            pixels = None
        if pixels is None:
            raise self.damage(DamageCode.MALFORMED, f"the {what} cannot be decoded")
        return pixels

    def damage(self, code: DamageCode, cause: str) -> DamageError:
        """Return an error about this picture, with the remedy for a loose file or for a pack."""
        if self.member is None:
            return DamageError(self.source.path, code, cause, "Extract this face again, or move it out of the folder.")
        remedy = "Copy the pack again from where it came, or pack the faces again without this one."
        return DamageError(self.source.path, code, f"in {self.member}, {cause}", remedy)

    def _require_size_limit(self) -> None:
        if self.end - self.start > limits.PICTURE_BYTES:
            raise self.damage(DamageCode.MALFORMED, f"the picture is past the limit of {limits.PICTURE_BYTES:,} bytes")

    def _require_end(self, tail: bytes) -> None:
        """Check for the end marker, given the picture's last two bytes."""
        if tail == _END:
            return
        # An editor may have appended data after the marker, so search for it. Compressed pixels never contain it.
        header = self.header()
        if header is None or _END not in self.source.read(header.scan_start, self.end - header.scan_start):
            raise self._zero_filled() if tail == b"\0\0" else self._truncated()

    def _declared_side(self, data: bytes) -> int:
        """Return the longer side that a JPEG or PNG declares, which a decoder would allocate for. Otherwise 0."""
        if data.startswith(_PNG_START):
            return max(int.from_bytes(data[16:20], "big"), int.from_bytes(data[20:24], "big"))
        stream = io.BytesIO(data)
        if stream.read(2) != _START:
            return 0
        header = replace(self, start=0, end=len(data))._read_segments(stream)
        return max(header.height, header.width)

    def _read_segments(self, stream: BinaryIO) -> Header:
        height, width, metadata = 0, 0, None
        for _ in range(limits.JPEG_SEGMENTS):
            prefix, marker = self._read_exactly(stream, 2)
            if prefix == marker == _FILL:
                stream.seek(-1, io.SEEK_CUR)
                continue
            length = int.from_bytes(self._read_exactly(stream, 2), "big")  # includes these two bytes
            if length == 0:
                raise self._zero_filled()
            if prefix != 0xFF or length < 2:
                raise self.damage(DamageCode.MALFORMED, f"the JPEG is damaged at byte {stream.tell():,}")
            start, end = stream.tell(), stream.tell() + length - 2
            if marker == _SCAN:
                return Header(height, width, metadata, start)
            if marker == _APP15:
                metadata = start, end
            elif marker in _FRAMES and not (height or width):  # decoders use the first frame header
                height, width = struct.unpack(">xHH", self._read_exactly(stream, 5))
            stream.seek(end)
        raise self.damage(DamageCode.MALFORMED, f"the JPEG is past the limit of {limits.JPEG_SEGMENTS:,} segments")

    def _read_exactly(self, stream: BinaryIO, count: int) -> bytes:
        if stream.tell() + count > self.end or len(data := stream.read(count)) < count:
            raise self._truncated()
        return data

    def _truncated(self) -> DamageError:
        return self.damage(DamageCode.TRUNCATED, "the picture is cut short")

    def _zero_filled(self) -> DamageError:
        return self.damage(DamageCode.ZERO_FILLED, "zeros stand in place of the picture, as after a power cut")


def with_metadata(jpeg: bytes, metadata: bytes) -> bytes:
    """Insert `metadata` as an APP15 segment into a JPEG that OpenCV encoded, after its single APP0 segment."""
    split = 4 + int.from_bytes(jpeg[4:6], "big")
    return jpeg[:split] + struct.pack(">BBH", 0xFF, _APP15, len(metadata) + 2) + metadata + jpeg[split:]
