"""Named arrays in NumPy's .npz."""

from pathlib import Path

from ckpttool.formats.detect import is_zip
from ckpttool.formats.npz import is_npz, read_npz
from ckpttool.formats.source import Source
from ckpttool.store.location import Location, Reading
from ckpttool.store.read_only import ReadOnly
from ckpttool.store.single_files import SingleFile


class NpzFile(ReadOnly, SingleFile):
    format = "npz"
    kind = "an .npz"

    def read(self) -> Reading:
        return Reading(read_npz(self.source()))


def npz_file(path: Path) -> list[Location]:
    return [NpzFile.at(path)] if path.is_file() and is_zip(source := Source.at(path)) and is_npz(source) else []
