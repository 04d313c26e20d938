"""An on-disk cache of parsed face metadata, so that a large faceset opens faster the next time.

An entry is used only if the bytes that it was parsed from still have the same digest. File sizes and times are not
trusted, because programs that edit a face's metadata may preserve both. So a stale, damaged or deleted cache only costs
time.
"""

import platform
from base64 import b64decode, b64encode
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import xxhash

import ckpttool
from ckpttool.data.alignment import pitch_yaw_roll
from ckpttool.data.face import Face, FaceType, Polygon
from ckpttool.data.jpeg import Jpeg
from ckpttool.formats.source import Source
from ckpttool.tensor import Array
from ckpttool.user_cache import UserCache, name_for

MIN_FACES = 200  # smaller facesets open quickly anyway, and are not cached
MAX_FILES = 32  # in the cache folder
_MAX_METADATA_BYTES = 500_000_000  # per pack; they are all in memory while its entry is made
# This is hashed into each file's checksum, so that files from other versions are ignored. Raise the number with any
# change to the records or to `parse_face`.
_VERSION = f"1 {ckpttool.__version__} {cv2.__version__} {platform.machine()}".encode()


class FaceCache:
    """The cached faces of one faceset, keyed by the name of the file that holds their metadata."""

    def __init__(self, faceset: Path) -> None:
        self._file_name = _file_name(faceset, "faces")
        self._old: dict[str, Any] = _cache().load(self._file_name)
        self._new: dict[str, Any] = {}

    def faces(self, source: Source, parse: Callable[[], tuple[list[Face], int]]) -> list[Face]:
        """Return the faces that a file describes, from the cache if its metadata is unchanged.

        Args:
            source: A JPEG or a pack.
            parse: Called on a cache miss. It returns the faces in `source`, and the number of bytes at the start of the
                file that they depend on. Each face's `jpeg` must span all of `source`.
        """
        name = source.path.name
        if entry := self._old.get(name):
            length, digest, records = entry
            if length <= source.size and _digest_of_start(source, length) == digest:
                self._new[name] = entry
                return [_face_from(record, source) for record in records]
        faces, length = parse()
        if faces and length <= _MAX_METADATA_BYTES:
            data = source.read(0, length)
            if records := _records_of(faces, data):
                self._new[name] = [length, xxhash.xxh3_128_hexdigest(data), records]
        return faces

    def save(self) -> None:
        """Write the entries that were used to disk. This drops those of files that are gone."""
        if self._new != self._old and sum(len(records) for *_, records in self._new.values()) >= MIN_FACES:
            _cache().store(self._file_name, self._new)


def cached_yaws(faceset: Path, faces: Sequence[Face]) -> list[float]:
    """Return the yaw of each face, from the cache if all the landmarks are unchanged."""
    digest = xxhash.xxh3_128_hexdigest(b"".join(face.side.to_bytes(4) + face.landmarks.tobytes() for face in faces))
    name = _file_name(faceset, "yaws")
    yaws: list[float] | None = _cache().load(name).get(digest)
    if yaws is None:
        yaws = [pitch_yaw_roll(face.landmarks, face.side)[1] for face in faces]
        if len(faces) >= MIN_FACES:
            _cache().store(name, {digest: yaws})
    return yaws


def _records_of(faces: Sequence[Face], data: bytes) -> list[Any] | None:
    """Convert faces to JSON values, with each mask as its offset in `data`. Return None if a mask is not found."""
    records, offset = [], 0
    for face in faces:
        mask = None
        if face.stored_mask is not None:
            # Masks are stored in order, except where the pickle refers back to an identical earlier one.
            values = face.stored_mask.read().tobytes()
            offset = found if (found := data.find(values, offset)) >= 0 else data.find(values)
            if offset < 0:  # pickle protocol 2 encodes bytes as text
                return None
            mask = [offset, face.stored_mask.dtype.str, list(face.stored_mask.shape)]
        polygons = [[polygon.include, _encode_points(polygon.points)] for polygon in face.polygons]
        landmarks = _encode_points(face.landmarks)
        records.append([face.jpeg.member, face.side, face.face_type, landmarks, face.eyebrows_expand, polygons, mask])
    return records


def _face_from(record: list[Any], source: Source) -> Face:
    member, side, face_type, landmarks, eyebrows_expand, polygons, mask = record
    return Face(
        Jpeg(source, 0, source.size, member),
        side,
        FaceType(face_type),
        _decode_points(landmarks),
        eyebrows_expand,
        tuple(Polygon(include, _decode_points(points)) for include, points in polygons),
        source.tensor(mask[0], np.dtype(mask[1]), tuple(mask[2])) if mask else None,
    )


def _encode_points(points: Array) -> str:
    return b64encode(points.tobytes()).decode()


def _decode_points(text: str) -> Array:
    return np.frombuffer(b64decode(text), np.float32).reshape(-1, 2)


def _digest_of_start(source: Source, length: int) -> str:
    digest = xxhash.xxh3_128()
    for chunk in source.chunks(0, length):
        digest.update(chunk.data)
    return digest.hexdigest()


def _file_name(faceset: Path, kind: str) -> str:
    return f"{name_for(faceset.absolute())}.{kind}"


def _cache() -> UserCache:
    return UserCache("facesets", _VERSION, MAX_FILES)
