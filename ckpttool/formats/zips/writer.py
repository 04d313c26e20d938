"""Writing a zip as a stream, with each file uncompressed and aligned so that a reader can memory-map it."""

import struct
import zipfile
from collections.abc import Iterable, Mapping
from typing import IO, cast

from ckpttool.formats.source import Sink

_ALIGNMENT = 64
_LOCAL_HEADER_BYTES, _ZIP64_FIELD_BYTES = 30, 20
_PADDING_FIELD = struct.Struct("<2sH")  # an "extra field" with the id that PyTorch uses, and its length


def write_zip(files: Mapping[str, Iterable[bytes | memoryview]], sink: Sink) -> None:
    """Write a zip of `files`, given by name as pieces of their content. The same files always give the same bytes."""
    stream = _Stream(sink)
    with zipfile.ZipFile(cast(IO[bytes], stream), "w") as archive:
        for name, pieces in files.items():
            info = zipfile.ZipInfo(name)
            info.create_system = 0  # the default depends on the platform
            header = _LOCAL_HEADER_BYTES + len(name.encode()) + _ZIP64_FIELD_BYTES + _PADDING_FIELD.size
            padding = -(stream.position + header) % _ALIGNMENT
            info.extra = _PADDING_FIELD.pack(b"FB", padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=True) as member:  # always, so the header has one length
                for piece in pieces:
                    member.write(piece)
            info.extra = b""  # the list of files at the end needs no padding


class _Stream:
    """A `Sink` as a file that cannot seek, so that `zipfile` writes each file's CRC after its data."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self.position = sink, 0

    def write(self, data: bytes | memoryview) -> int:
        self._sink.write(data)
        self.position += len(data)
        return len(data)

    def flush(self) -> None:
        pass
