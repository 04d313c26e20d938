"""DeepFaceLab's faceset.pak: a version, a pickled list of metadata, a table of offsets and the JPEGs end to end."""

import struct
from itertools import pairwise
from typing import Any

import numpy as np

from ckpttool import limits
from ckpttool.data.face import Face
from ckpttool.data.jpeg import Jpeg
from ckpttool.data.metadata import POINT_LISTS, parse_face
from ckpttool.errors import DamageError
from ckpttool.formats.pickles import Budget, read_pickle
from ckpttool.formats.source import Source

_HEAD = struct.Struct("<QQ")  # the version, and the length of the pickle
_ENUMS = ("samplelib.Sample.SampleType", "facelib.FaceType.FaceType")
# Packs are often on slow or remote disks, where a seek to every picture would take many minutes.
_SPOT_CHECKS = 500


def read_pak(source: Source) -> list[Face]:
    table_start = _HEAD.size + _pickle_length(source)
    if table_start > source.size:
        raise _truncated(source)
    budget = Budget(times=1 + (source.size - table_start) // limits.PAK_BYTES_PER_ALLOWANCE)
    entries, _ = read_pickle(source, _HEAD.size, table_start, tables=POINT_LISTS, integer_enums=_ENUMS, budget=budget)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise DamageError(source.path, "malformed", "the pack does not hold a list of faces")
    spans = pairwise(_boundaries(source, table_start, len(entries)))
    faces = [_face(source, entry, *span) for entry, span in zip(entries, spans, strict=True)]
    # From the last one, because an interrupted copy lacks its end.
    for face in faces[:: -(len(faces) // _SPOT_CHECKS + 1)]:
        face.jpeg.require_whole()
    return faces


def _pickle_length(source: Source) -> int:
    head = source.read(0, _HEAD.size)
    if head == bytes(_HEAD.size):
        raise _zero_filled(source)
    if not struct.pack("<Q", 1).startswith(head[:8]):
        remedy = "Give a folder of aligned faces, or a faceset.pak."
        raise DamageError(source.path, "not-a-faceset", "this is not a faceset pack of version 1", remedy)
    if len(head) < _HEAD.size:
        raise _truncated(source)
    return int(_HEAD.unpack(head)[1])


def _boundaries(source: Source, table_start: int, count: int) -> list[int]:
    """Where in the file each picture starts, and where the last one ends."""
    data_start = table_start + 8 * (count + 1)
    if data_start > source.size:
        raise _truncated(source)
    # Unlike the others, the last offset counts from the start of the file.
    *offsets, file_size = np.frombuffer(source.read(table_start, data_start - table_start), "<u8").tolist()
    if file_size == 0:
        raise _zero_filled(source)
    if file_size > source.size:
        raise _truncated(source)
    boundaries = [*(data_start + offset for offset in offsets), file_size]
    if any(start >= end for start, end in pairwise(boundaries)):
        raise DamageError(source.path, "malformed", "the pack's table of offsets is damaged")
    return boundaries


def _face(source: Source, entry: dict[str, Any], start: int, end: int) -> Face:
    jpeg = Jpeg(source, start, end, member=str(entry.get("filename")))
    return parse_face(jpeg, entry.get("shape"), entry)


def _truncated(source: Source) -> DamageError:
    return DamageError(source.path, "truncated", f"the pack is cut short after {source.size:,} bytes")


def _zero_filled(source: Source) -> DamageError:
    return DamageError(source.path, "zero-filled", "zeros stand in place of the pack's data, as after a power cut")
