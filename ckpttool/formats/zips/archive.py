"""A zip's list of contents."""

import zipfile
from collections import deque
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import PureWindowsPath
from typing import Any, BinaryIO, TypeAlias

from ckpttool import limits
from ckpttool.errors import DamageError
from ckpttool.formats.bounds import require_at_most
from ckpttool.formats.source import Source
from ckpttool.formats.zips.member import Block, Member

Folder: TypeAlias = "dict[str, Folder | Member]"

_BEST_RATIOS = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
_UTF8 = 0x800


class Archive:
    def __init__(self, source: Source) -> None:
        self.source = source
        recent: deque[Block] = deque(maxlen=4)
        self.members = {_name(entry): Member(source, entry, recent) for entry in _entries(source)}

    def require_modest_expansion(self) -> None:
        size = sum(member.size for member in self.members.values())
        if size > max(limits.ZIP_FREE_BYTES, limits.ZIP_EXPANSION * self.source.size):
            cause = f"it expands to {size:,} bytes, past the limit of {limits.ZIP_EXPANSION} times its own size"
            raise DamageError(self.source.path, "malformed", cause, "If you trust it, store it without compression.")

    @cached_property
    def root(self) -> Folder:
        """The members as nested folders, less the twins that macOS adds."""
        self.require_modest_expansion()
        root: Folder = {}
        for name, member in self.members.items():
            *parents, leaf = self._steps(name)
            if "__MACOSX" in parents:
                continue
            folder = root
            for parent in parents:
                inner = folder.setdefault(parent, {})
                if isinstance(inner, Member):
                    raise DamageError(self.source.path, "malformed", f"{parent} is both a file and a folder in it")
                folder = inner
            folder.setdefault(leaf, member)
        return root

    def _steps(self, name: str) -> tuple[str, ...]:
        path = PureWindowsPath(name)  # PowerShell writes backslashes
        # On Windows, joining a step such as C:x to a path leaves that path.
        leaves = any(step == ".." or PureWindowsPath(step).anchor for step in path.parts)
        if leaves or not 0 < len(path.parts) <= limits.NESTING:
            cause = f"the name {name!r} leads outside the zip, or past the limit of {limits.NESTING} folders into it"
            raise DamageError(self.source.path, "malformed", cause, "Zip the model folder again.")
        return path.parts


@lru_cache(maxsize=4)
def open_archive(source: Source) -> Archive:
    """Cached, so that what one reading has inflated serves the next. A changed file is another `Source`."""
    return Archive(source)


class _Listing:
    """The stream from which `zipfile` takes the list of contents, in one reading and whatever its length."""

    def __init__(self, stream: BinaryIO) -> None:
        self.stream = stream

    def read(self, length: int = -1) -> bytes:
        require_at_most(length, limits.ZIP_LIST_BYTES, "bytes in its list of contents")
        return self.stream.read(length)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def _name(entry: zipfile.ZipInfo) -> str:
    """macOS and Info-ZIP write UTF-8 without setting the flag for it, which `zipfile` takes to mean code page 437."""
    with suppress(UnicodeError):
        return entry.filename if entry.flag_bits & _UTF8 else entry.filename.encode("cp437").decode()
    return entry.filename


def _entries(source: Source) -> list[zipfile.ZipInfo]:
    with source.open() as stream:
        try:
            if not zipfile.is_zipfile(stream):
                raise DamageError(source.path, "truncated", "the file is cut short")
            entries = zipfile.ZipFile(_Listing(stream)).infolist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            raise DamageError(source.path, "malformed", f"the file is damaged ({error})") from error
    if sum(entry.compress_size for entry in entries) > source.size or not all(map(_is_possible, entries)):
        raise DamageError(source.path, "malformed", "the file is damaged: it declares more bytes than it can hold")
    return [entry for entry in entries if not entry.filename.endswith(("/", "\\"))]


def _is_possible(entry: zipfile.ZipInfo) -> bool:
    ratio = _BEST_RATIOS.get(entry.compress_type)
    return 0 <= entry.header_offset < 2**62 and (ratio is None or entry.file_size <= ratio * entry.compress_size)
