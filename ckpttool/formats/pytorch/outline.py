"""A quick look at a PyTorch file, which tells whether it holds the same tensors as another, and at which step.

Interpreting the pickle of a thousand tensors takes a tenth of a second. The saves of one run differ only in their
values, so a listing interprets one of them, and takes just this look at the others.
"""

import re

from ckpttool import limits
from ckpttool.formats.format import Outline
from ckpttool.formats.pytorch.parts import ITERATION_KEYS
from ckpttool.formats.source import Source
from ckpttool.formats.zips import Archive

_SCALAR_BYTES = 8
_MOST_COPIES_OF_A_KEY = 16
_PROTOCOL_2 = b"\x80\x02"
_STORAGE_CLASS = re.compile(rb"ctorch\n(\w{1,32}Storage)\n")
# Opcodes of protocol 2. A string is stored once, with its place in the memo, and fetched from there afterwards.
_PUT = rb"(?:q(.)|r(.{4}))"
_INTEGER = rb"(?:K(.)|M(..)|J(.{4})|\x8a\x05(.{5}))"


def read_outline(source: Source) -> Outline | None:
    """Return the outline of a zip: the sizes and types of its storages, and the integers after each key for a step.

    Raises:
        DamageError: The file is not a whole zip, or its pickle differs from its checksum.
    """
    files = {name.partition("/")[2]: member for name, member in Archive(source).members.items()}
    # Scalars are left out, since Lightning adds a score with each save.
    sizes = tuple(each.size for name, each in files.items() if name.startswith("data/") and each.size > _SCALAR_BYTES)
    member = files.get("data.pkl")
    if not sizes or member is None or member.size > min(source.size, limits.HEADER_BYTES):
        return None
    member.verify()
    if not (pickled := member.unchecked().read(0, member.size)).startswith(_PROTOCOL_2):
        return None
    counters = {key: _integers_after(key.encode(), pickled) for key in ITERATION_KEYS}
    return Outline((sizes, tuple(_STORAGE_CLASS.findall(pickled))), counters)


def _integers_after(key: bytes, pickled: bytes) -> list[int]:
    stored = re.escape(b"X" + len(key).to_bytes(4, "little") + key) + _PUT
    places = re.findall(stored, pickled, re.DOTALL)
    if len(places) > _MOST_COPIES_OF_A_KEY:  # each would take a search of its own
        return []
    mentions = [stored, *(re.escape(b"h" + short if short else b"j" + long) for short, long in places)]
    found = (each for mention in mentions for each in re.finditer(mention + _INTEGER, pickled, re.DOTALL))
    return [int.from_bytes(match[match.lastindex or 0], "little") for match in found]
