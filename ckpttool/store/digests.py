"""Digests of tensors whose files other programs may rewrite without a word."""

from collections.abc import Mapping
from typing import NamedTuple

import xxhash

from ckpttool.tensor import Array, raw_bytes

_END_BYTES = 32


class Digest(NamedTuple):
    """Of a tensor's bytes: all, the first few and the last few. An end that is zeros, or meets the other, is ""."""

    whole: str
    start: str
    end: str


class Digester:
    def __init__(self) -> None:
        self._hash = xxhash.xxh3_64()
        self._start = self._end = b""
        self._size = 0

    def update(self, chunk: Array) -> None:
        data = raw_bytes(chunk)
        self._hash.update(data)
        self._start = (self._start + data[:_END_BYTES])[:_END_BYTES]
        self._end = (self._end + data[-_END_BYTES:])[-_END_BYTES:]
        self._size += len(data)

    def digest(self) -> Digest:
        are_apart = self._size >= 2 * _END_BYTES
        start = xxhash.xxh32_hexdigest(self._start) if are_apart and any(self._start) else ""
        end = xxhash.xxh32_hexdigest(self._end) if are_apart and any(self._end) else ""
        return Digest(self._hash.hexdigest(), start, end)


def altered_keys(recorded: Mapping[str, Digest], found: Mapping[str, Digest]) -> list[str]:
    """The tensors of one weight file that were damaged since their digests were recorded.

    Training or swapping a file changes its tensors from end to end, and makes the record stale. Damage does not:
    what wiped both ends of a tensor would wipe the opcodes around it too, and the file would not have opened.
    Time stamps play no part, as copying changes them.
    """
    if not found.keys() <= recorded.keys():
        return []
    differing = [key for key, digest in found.items() if digest.whole != recorded[key].whole]
    return [] if any(_is_rewritten(recorded[key], found[key]) for key in differing) else differing


def _is_rewritten(old: Digest, new: Digest) -> bool:
    return old.start != new.start and old.end != new.end
