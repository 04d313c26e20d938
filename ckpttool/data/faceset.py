"""Opening a faceset. Every face's metadata is read and checked, but no picture is decoded.

A faceset has one of three forms:

- A folder of JPEGs, each with its pickled metadata in an APP15 segment.
- DeepFaceLab's faceset.pak: a version, a pickled list of metadata, a table of offsets, and the JPEGs end to end.
- DeepFaceLab-MVE's faceset.zip: that list as the member config.pak, and each JPEG as a member of its own.
"""

import logging
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import numpy as np

from ckpttool import limits
from ckpttool.data.alignment import group_by_yaw
from ckpttool.data.face import POINT_LISTS, Face, parse_face
from ckpttool.data.face_cache import FaceCache, cached_yaws
from ckpttool.data.jpeg import Jpeg
from ckpttool.errors import DamageCode, DamageError, InputError
from ckpttool.formats.pickles import Budget, read_pickle
from ckpttool.formats.signatures import is_zip
from ckpttool.formats.source import Source, holding_files, read_errors
from ckpttool.formats.zips import Archive
from ckpttool.tensor import Array, in_memory
from ckpttool.text import some_of

_PACK_NAMES = ("faceset.pak", "faceset.zip")
PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp")
_USE_ALIGNED = "Give the folder of faces that DeepFaceLab extracted, usually named aligned."

_PAK_HEADER = struct.Struct("<QQ")  # the version, and the length of the pickle
_ENUMS = ("samplelib.Sample.SampleType", "facelib.FaceType.FaceType")
# Packs are often on slow or remote disks, where a seek to every picture would take many minutes.
_SPOT_CHECKS = 500
_ZIP_METADATA = "config.pak"

T = TypeVar("T")
R = TypeVar("R")

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Faceset:
    """The faces of a folder or a pack. There is at least one."""

    path: Path
    faces: Sequence[Face]

    def __len__(self) -> int:
        return len(self.faces)

    @cached_property
    def yaw_groups(self) -> list[Array]:
        """The faces' indices, grouped by how far the head is turned to the side."""
        return group_by_yaw(cached_yaws(self.path, self.faces))


def open_faceset(path: Path, *, skip_damaged: bool = False) -> Faceset:
    """Open a folder of aligned JPEGs, a faceset.pak or faceset.zip, or a folder that holds such a pack.

    With `skip_damaged`, a folder's damaged files are named and left out. A pack's pictures are then not checked, so
    the caller must be ready for one that cannot be decoded.

    Raises:
        InputError: There is no face, or one is damaged or unusable.
    """
    path = pack_in(path)
    with read_errors(path):
        is_folder = path.is_dir()
    cache = FaceCache(path)
    if is_folder:
        faces = _read_folder(path, cache, skip_damaged)
    else:
        source = Source.at(path)
        faces = _read_zip(source, cache) if is_zip(source) else _read_pak(source, cache)
        if not skip_damaged:
            _spot_check(faces)
    cache.save()
    if not faces:
        raise InputError(f"{path}: the faceset is empty. {_USE_ALIGNED}")
    return Faceset(path, faces)


def pack_in(path: Path) -> Path:
    """Return the pack in a folder that holds one, and otherwise `path`."""
    with read_errors(path):
        return next((path / name for name in _PACK_NAMES if (path / name).is_file()), path)


def picture_names(folder: Path) -> list[str]:
    """Return the sorted names of the files in a folder that end like a picture."""
    with read_errors(folder), os.scandir(folder) as entries:
        return sorted(entry.name for entry in entries if _is_picture(entry))


def read_each(items: Iterable[T], read: Callable[[T], R]) -> Iterator[tuple[T, R]]:
    """Yield each item with the result of `read`. If that fails, log the file and the cause, and leave the item out."""
    for item in items:
        try:
            yield item, read(item)
        except InputError as error:
            log.warning("Skipped %s", f"{error.path}: {error.cause}." if isinstance(error, DamageError) else error)


def _read_folder(folder: Path, cache: FaceCache, skip_damaged: bool) -> list[Face]:
    def read(name: str) -> Face | None:
        return _read_face(folder / name, cache) if name.endswith(".jpg") else None

    names = picture_names(folder)
    found = dict(read_each(names, read)) if skip_damaged else {name: read(name) for name in names}
    faces = [face for face in found.values() if face is not None]
    if skipped := [name for name, face in found.items() if face is None]:
        examples = ", ".join(skipped[:3]) + (", ..." if len(skipped) > 3 else "")
        if not faces:
            raise InputError(f"{folder}: no picture is a .jpg with face metadata ({examples}). {_USE_ALIGNED}")
        message = "%s: skipped %d of %d pictures (%s): only a .jpg with face metadata can be %s."
        log.warning(message, folder, len(skipped), len(names), examples, "scored" if skip_damaged else "trained on")
    return faces


def _is_picture(entry: os.DirEntry[str]) -> bool:
    # On other systems' disks, macOS stores a file's attributes in a second file whose name starts with "._".
    return entry.name.lower().endswith(PICTURE_SUFFIXES) and not entry.name.startswith("._") and not entry.is_dir()


def _read_face(path: Path, cache: FaceCache) -> Face | None:
    """Return the face in a JPEG, or None if the file has no face metadata."""
    with holding_files():
        source = Source.at(path)
        for face in cache.faces(source, lambda: parse_jpeg(source)):
            face.jpeg.require_whole()  # the cache's digest covers only the start of the file
            return face
    return None


def parse_jpeg(source: Source) -> tuple[list[Face], int]:
    """Return the one face in a file, or none if it has no metadata, and the length of the part that describes it."""
    jpeg = Jpeg(source, 0, source.size)
    header = jpeg.header()
    if header is None or header.metadata is None:
        return [], 0
    jpeg.require_whole()
    metadata, _ = read_pickle(source, *header.metadata, tables=POINT_LISTS)
    return [parse_face(jpeg, (header.height, header.width), metadata)], header.scan_start


def _read_pak(source: Source, cache: FaceCache) -> list[Face]:
    """Read the faces of a faceset.pak."""
    table_start = _PAK_HEADER.size + _pickle_length(source)
    if table_start > source.size:
        raise _truncated(source)
    listed = cache.faces(
        source, lambda: _parse_metadata_list(source, _PAK_HEADER.size, table_start, source.size - table_start)
    )
    spans = pairwise(_picture_boundaries(source, table_start, len(listed)))
    return [replace(face, jpeg=Jpeg(source, *span, face.jpeg.member)) for face, span in zip(listed, spans, strict=True)]


def _read_zip(source: Source, cache: FaceCache) -> list[Face]:
    """Read the faces of a faceset.zip. As in DeepFaceLab-MVE, skip those whose picture was deleted from it."""
    archive = Archive(source)
    archive.refuse_zip_bomb()
    if _ZIP_METADATA not in archive.members:
        cause = f"this zip has no {_ZIP_METADATA}, so it is not a faceset that DeepFaceLab-MVE packed"
        raise DamageError(
            source.path, DamageCode.NOT_A_FACESET, cause, "Unpack it, and give the folder of aligned faces."
        )
    listing = archive.members[_ZIP_METADATA].source(source.path)
    listed = cache.faces(listing, lambda: _parse_metadata_list(listing, 0, listing.size, source.size))
    # Faces from different subfolders may share a name. The zip's picture of that name belongs to the last of them.
    last = {face.jpeg.member: face for face in listed}
    faces, deleted = [], []
    for face in listed:
        name = str(face.jpeg.member)
        if (member := archive.members.get(name)) and last[name] is face:
            # Load the mask here: the list is compressed, so reading from it on demand would inflate megabytes.
            jpeg = Jpeg(member.source(source.path), 0, member.size, name)
            faces.append(replace(face, jpeg=jpeg, stored_mask=in_memory(face.stored_mask)))
        else:
            deleted.append(name)
    if deleted:
        log.warning("%s: skipped %s, for which the zip has no picture of its own.", source.path, some_of(deleted))
    return faces


def _parse_metadata_list(source: Source, start: int, end: int, picture_bytes: int) -> tuple[list[Face], int]:
    """Parse a pack's metadata for `FaceCache.faces`. The caller still has to set where each picture is."""
    budget = Budget(times=1 + picture_bytes // limits.PAK_BYTES_PER_ALLOWANCE)
    entries, _ = read_pickle(source, start, end, tables=POINT_LISTS, integer_enums=_ENUMS, budget=budget)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise DamageError(source.path, DamageCode.MALFORMED, "the pack does not hold a list of faces")
    jpegs = (Jpeg(source, 0, source.size, member=str(entry.get("filename"))) for entry in entries)
    return [parse_face(jpeg, entry.get("shape"), entry) for jpeg, entry in zip(jpegs, entries, strict=True)], end


def _spot_check(faces: list[Face]) -> None:
    """Check that an evenly spread sample of the pictures is complete."""
    # Start with the last one, because an interrupted copy lacks its end.
    for face in faces[:: -(len(faces) // _SPOT_CHECKS + 1)]:
        face.jpeg.require_whole()


def _pickle_length(source: Source) -> int:
    """Check the header of a faceset.pak, and return the length of its pickled list."""
    head = source.read(0, _PAK_HEADER.size)
    if head == bytes(_PAK_HEADER.size):
        raise _zero_filled(source)
    if not struct.pack("<Q", 1).startswith(head[:8]):
        remedy = "Give a folder of aligned faces, a faceset.pak or a faceset.zip."
        raise DamageError(source.path, DamageCode.NOT_A_FACESET, "this is not a faceset pack of version 1", remedy)
    if len(head) < _PAK_HEADER.size:
        raise _truncated(source)
    return int(_PAK_HEADER.unpack(head)[1])


def _picture_boundaries(source: Source, table_start: int, count: int) -> list[int]:
    """Return the offset in the file at which each picture starts, and at which the last one ends."""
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
        raise DamageError(source.path, DamageCode.MALFORMED, "the pack's table of offsets is damaged")
    return boundaries


def _truncated(source: Source) -> DamageError:
    return DamageError(source.path, DamageCode.TRUNCATED, f"the pack is cut short after {source.size:,} bytes")


def _zero_filled(source: Source) -> DamageError:
    return DamageError(
        source.path, DamageCode.ZERO_FILLED, "zeros stand in place of the pack's data, as after a power cut"
    )
