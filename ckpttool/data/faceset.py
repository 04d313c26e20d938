"""Opening a faceset: every face's metadata is read and checked, and no picture is decoded."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ckpttool.data.face import Face
from ckpttool.data.jpeg import Jpeg
from ckpttool.data.metadata import POINT_LISTS, parse_face
from ckpttool.data.pak import read_pak
from ckpttool.data.pose import group_by_yaw, pitch_yaw_roll
from ckpttool.errors import InputError
from ckpttool.formats.pickles import read_pickle
from ckpttool.formats.source import Source, reading
from ckpttool.tensor import Array

PAK_NAME = "faceset.pak"

_PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp")
_USE_ALIGNED = "Give the folder of faces that DeepFaceLab extracted, usually named aligned."

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Faceset:
    """At least one face."""

    path: Path
    faces: Sequence[Face]

    def __len__(self) -> int:
        return len(self.faces)

    @cached_property
    def yaw_groups(self) -> list[Array]:
        """The faces' indices, grouped by how far the head is turned."""
        return group_by_yaw([pitch_yaw_roll(face.landmarks, face.side)[1] for face in self.faces])


def open_faceset(path: Path) -> Faceset:
    """`path` is a folder of aligned JPEGs, a folder that holds a faceset.pak, or the pack itself."""
    with reading(path):
        if (path / PAK_NAME).is_file():
            path /= PAK_NAME
        is_folder = path.is_dir()
    faces = _read_folder(path) if is_folder else read_pak(Source.at(path))
    if not faces:
        raise InputError(f"{path}: the faceset is empty. {_USE_ALIGNED}")
    return Faceset(path, faces)


def _read_folder(folder: Path) -> list[Face]:
    with reading(folder):
        names = sorted(path.name for path in folder.iterdir() if _is_picture(path))
    found = {name: _read_face(folder / name) if name.endswith(".jpg") else None for name in names}
    faces = [face for face in found.values() if face is not None]
    if skipped := [name for name, face in found.items() if face is None]:
        examples = ", ".join(skipped[:3]) + (", ..." if len(skipped) > 3 else "")
        if not faces:
            raise InputError(f"{folder}: no picture is a .jpg with face metadata ({examples}). {_USE_ALIGNED}")
        message = "%s: skipped %d of %d pictures (%s): only a .jpg with face metadata can be trained on."
        _log.warning(message, folder, len(skipped), len(names), examples)
    return faces


def _is_picture(path: Path) -> bool:
    # On foreign disks macOS keeps a file's attributes in a twin whose name starts with "._".
    return path.suffix.lower() in _PICTURE_SUFFIXES and not path.name.startswith("._") and not path.is_dir()


def _read_face(path: Path) -> Face | None:
    source = Source.at(path)
    jpeg = Jpeg(source, 0, source.size)
    header = jpeg.header()
    if header is None or header.metadata is None:
        return None
    jpeg.require_whole()
    metadata, _ = read_pickle(source, *header.metadata, tables=POINT_LISTS)
    return parse_face(jpeg, (header.height, header.width), metadata)
