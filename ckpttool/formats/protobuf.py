"""A minimal reader for protocol buffers, by field number. Malformed data raises ValueError or IndexError."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, TypeVar

from ckpttool import limits
from ckpttool.formats.bounds import Quota, require_at_most, require_name
from ckpttool.formats.source import Source

_BLOCK_BYTES = 1 << 14


class CutShortError(ValueError):
    """A field is longer than what is left of its message."""


@dataclass(frozen=True, slots=True)
class Span:
    """A range of a file that is indexed and sliced as `bytes` are, so that a parser need not read what it skips."""

    _block: Callable[[int], bytes]
    offset: int
    length: int

    @classmethod
    def of(cls, source: Source) -> "Span":
        """Return the span of a whole file."""
        return cls(lru_cache(16)(lambda number: source.read(number * _BLOCK_BYTES, _BLOCK_BYTES)), 0, source.size)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Span(self._block, self.offset + index.start, index.stop - index.start)
        if index >= self.length:
            raise IndexError("a number passes the end")
        number, skipped = divmod(self.offset + index, _BLOCK_BYTES)
        return self._block(number)[skipped]

    def __bytes__(self) -> bytes:
        require_at_most(self.length, limits.HEADER_BYTES, "bytes in a field")
        first, skipped = divmod(self.offset, _BLOCK_BYTES)
        count = -(-(skipped + self.length) // _BLOCK_BYTES)
        return b"".join(map(self._block, range(first, first + count)))[skipped : skipped + self.length]


Data = TypeVar("Data", bytes, Span)


def varint(data: bytes | Span, position: int) -> tuple[int, int]:
    """Return the variable-length integer at `position`, and the position after it."""
    number = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        position += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, position
    raise ValueError("a number is too long")


def take(data: Data, position: int, length: int) -> tuple[Data, int]:
    """Return `length` bytes at `position`, and the position after them."""
    if position + length > len(data):
        raise CutShortError("a length passes the end")
    return data[position : position + length], position + length


class Message(Generic[Data]):
    """A parsed message. As the format specifies, an absent field reads as zero or empty.

    Each field, including those of nested messages, is charged to the quota `fields`.
    """

    def __init__(self, data: Data, fields: Quota) -> None:
        self._fields = fields
        self._empty: Data = data[0:0]
        self._numbers: dict[int, list[int]] = {}
        self._strings: dict[int, list[Data]] = {}
        position, end = 0, len(data)
        while position < end:
            fields.spend()
            tag, position = varint(data, position)
            match divmod(tag, 8):
                case field, 0:
                    number, position = varint(data, position)
                    self._numbers.setdefault(field, []).append(number)
                case field, 1 | 5 as kind:
                    fixed, position = take(data, position, 8 if kind == 1 else 4)
                    self._numbers.setdefault(field, []).append(int.from_bytes(bytes(fixed), "little"))
                case field, 2:
                    length, position = varint(data, position)
                    string, position = take(data, position, length)
                    self._strings.setdefault(field, []).append(string)
                case _:
                    raise ValueError("a field has an unknown type")

    def number(self, field: int, default: int = 0) -> int:
        return self._numbers.get(field, [default])[-1]

    def numbers(self, field: int) -> list[int]:
        """Return a repeated field of integers, whether it is packed or not."""
        numbers = list(self._numbers.get(field, ()))
        for packed in self.strings(field):
            position = 0
            while position < len(packed):
                self._fields.spend()
                number, position = varint(packed, position)
                numbers.append(number)
        return numbers

    def strings(self, field: int) -> list[Data]:
        """Return each occurrence of a field that has a length, unparsed."""
        return self._strings.get(field, [])

    def text(self, field: int) -> str:
        return (self.texts(field) or [""])[-1]

    def texts(self, field: int) -> list[str]:
        for text in self.strings(field):
            require_name(text)
        return [bytes(text).decode() for text in self.strings(field)]

    def message(self, field: int) -> "Message[Data]":
        """Return a nested message. If it occurs several times, they are merged, as the format specifies."""
        merged = Message(self._empty, self._fields)
        for message in self.messages(field):
            for number, numbers in message._numbers.items():
                merged._numbers.setdefault(number, []).extend(numbers)
            for number, strings in message._strings.items():
                merged._strings.setdefault(number, []).extend(strings)
        return merged

    def messages(self, field: int) -> Iterator["Message[Data]"]:
        return (Message(data, self._fields) for data in self.strings(field))

    def has(self, field: int) -> bool:
        return field in self._strings or field in self._numbers
