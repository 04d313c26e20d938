"""Long bytes and strings of a pickle, left in the file until they are needed."""

import codecs
from dataclasses import dataclass

from ckpttool.formats.source import Source


@dataclass(frozen=True)
class Span:
    source: Source
    offset: int
    length: int

    def raw(self) -> bytes:
        return self.source.read(self.offset, self.length)


class LongBytes(Span):
    def read(self) -> bytes:
        return self.raw()


class LongText(Span):
    def read(self) -> str:
        return decode_text(self.raw())


class BytesAsText(Span):
    """Protocol 2 has no bytes, so it stores them as Latin-1 text, which it then writes as UTF-8."""

    def read(self) -> bytes:
        return decode_text(self.raw()).encode("latin-1")


def decode_text(data: bytes) -> str:
    return codecs.decode(data, "utf-8", "surrogatepass")


def loaded(value: object) -> object:
    """`value`, read now if it was left in the file."""
    return value.read() if isinstance(value, LongBytes | LongText | BytesAsText) else value
