"""A quick look at a PyTorch file, which tells whether it holds the same tensors as another, and at which step.

Interpreting the pickle of a thousand tensors takes a tenth of a second. The saves of one run differ only in their
values, so a listing interprets one of them, and takes just this look at the others.
"""

import re
from collections.abc import Hashable
from dataclasses import dataclass

from ckpttool import limits
from ckpttool.errors import InputError
from ckpttool.formats.pytorch.parts import ITERATION_KEYS
from ckpttool.formats.source import Source
from ckpttool.formats.zips import Archive

_SCALAR_BYTES = 8
_STORAGE_CLASS = re.compile(rb"ctorch\n(\w{1,32}Storage)\n")
# Opcodes of protocol 2. A string is stored once, with its place in the memo, and fetched from there afterwards.
_PUT = rb"(?:q(.)|r(.{4}))"
_INTEGER = rb"(?:K(.)|M(..)|J(.{4})|\x8a\x05(.{5}))"


@dataclass(frozen=True)
class Outline:
    """What a file shows without its pickle being interpreted.

    Attributes:
        layout: The sizes of its storages in their order, and their types. Scalars are left out, since Lightning adds a
            score for each save.
        counters: By each key that may give the iteration, the integers that follow that key anywhere in the pickle.
    """

    layout: Hashable
    counters: dict[str, list[int]]


def read_outline(source: Source) -> Outline | None:
    """Return a file's outline, or None unless it is a whole zip with storages, whose pickle matches its checksum."""
    try:
        files = {name.partition("/")[2]: member for name, member in Archive(source).members.items()}
        sizes = tuple(member.size for name, member in files.items() if name.startswith("data/"))
        if (member := files.get("data.pkl")) is None or member.size > min(source.size, limits.HEADER_BYTES):
            return None
        member.verify()
        pickled = member.unchecked().read(0, member.size)
    except InputError:
        return None
    if not (sizes := tuple(size for size in sizes if size > _SCALAR_BYTES)) or not pickled.startswith(b"\x80\x02"):
        return None
    counters = {key: found for key in ITERATION_KEYS if (found := _integers_after(key.encode(), pickled))}
    return Outline((sizes, tuple(_STORAGE_CLASS.findall(pickled))), counters)


def _integers_after(key: bytes, pickled: bytes) -> list[int]:
    stored = re.escape(b"X" + len(key).to_bytes(4, "little") + key) + _PUT
    places = re.findall(stored, pickled, re.DOTALL)
    if len(places) > limits.NESTING:  # a key that is not shared, once for each weight
        return []
    mentions = [stored, *(re.escape(b"h" + short if short else b"j" + long) for short, long in places)]
    found = (each for mention in mentions for each in re.finditer(mention + _INTEGER, pickled, re.DOTALL))
    return [int.from_bytes(match[match.lastindex or 0], "little") for match in found]
