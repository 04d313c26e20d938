"""Paths that lead into a zip, so that whatever reads a folder can read a zipped one."""

import errno
import io
import os
import stat
import time
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Self

from ckpttool.errors import InputError
from ckpttool.formats.source import Source, read_only
from ckpttool.formats.zips.archive import Folder, open_archive
from ckpttool.formats.zips.member import Member

if TYPE_CHECKING:
    _SystemPath = Path
else:
    _SystemPath = type(Path())  # before Python 3.12, Path itself cannot be subclassed


class ZipPath(_SystemPath):
    """A path such as `backup.zip/model/a_SAEHD_data.dat`, in which the zip counts as a read-only folder."""

    def __fspath__(self) -> str:
        # Every call that would change something passes through here, and no reading does.
        if self.archive_path():
            raise self._read_only()
        return str(self)

    def archive_path(self) -> Path | None:
        """The file that this path is or leads through. The folders above the zip have none."""
        plain = Path(str(self))
        return next((path for path in (plain, *plain.parents) if path.is_file()), None)

    def source(self) -> Source:
        return self._member().source(self)

    def exists(self, **_: Any) -> bool:
        return self.is_dir() or self.is_file()

    def is_file(self, **_: Any) -> bool:
        return isinstance(self._find(), Member)

    def is_dir(self, **_: Any) -> bool:
        return isinstance(self._find(), dict) if self.archive_path() else Path(str(self)).is_dir()

    def is_symlink(self) -> bool:
        return False

    def resolve(self, strict: bool = False) -> Self:
        return type(self)(Path(str(self)).resolve())

    def stat(self, **_: Any) -> os.stat_result:
        found = None if self.is_dir() else self._member()
        mode, size = (stat.S_IFREG | 0o444, found.size) if found else (stat.S_IFDIR | 0o555, 0)
        when = int(time.mktime((*found.entry.date_time, 0, 0, -1))) if found else 0
        times = {"st_mtime": float(when), "st_mtime_ns": when * 10**9}
        return os.stat_result((mode, 0, 0, 1, 0, 0, size, when, when, when), times)

    def iterdir(self) -> Iterator[Self]:  # type: ignore[override]
        if not isinstance(folder := self._find(), dict):
            raise self._absent()
        return (self / name for name in folder)

    def glob(self, pattern: str, **_: Any) -> Iterator[Self]:  # type: ignore[override]
        """Within this one folder."""
        return (path for path in (self.iterdir() if self.is_dir() else ()) if fnmatchcase(path.name, pattern))

    def open(self, mode: str = "r", buffering: int = -1, *text: Any, **named: Any) -> IO[Any]:  # type: ignore[override]
        if set(mode) - set("rbt"):
            raise self._read_only()
        stream = self.source().stream()
        return stream if "b" in mode else io.TextIOWrapper(stream, *text, **named)

    def _read_only(self) -> InputError:
        return read_only(self.archive_path() or str(self), "a zip")

    def _find(self) -> "Folder | Member | None":
        if (archive := self.archive_path()) is None:
            return None
        found: Folder | Member | None = open_archive(Source.at(archive)).root
        for name in self.parts[len(archive.parts) :]:
            found = found.get(name) if isinstance(found, dict) else None
        return found

    def _member(self) -> Member:
        if not isinstance(found := self._find(), Member):
            raise self._absent()
        return found

    def _absent(self) -> OSError:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
