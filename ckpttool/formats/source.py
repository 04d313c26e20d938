"""Access to the bytes of files: a `Source` to read one lazily, on disk or in a zip, and a `Sink` to write one.

A `Source` never mixes the bytes of two saves. Either it fails when its file has changed or, inside `holding_files`,
it keeps the old file open and goes on reading that.
"""

import errno
import io
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Protocol, TypeAlias

import numpy as np

from ckpttool.errors import DamageCode, DamageError, InputError
from ckpttool.tensor import CHUNK_BYTES, Array, DType, Shape, Tensor
from ckpttool.text import quantity, some_of
from ckpttool.windows import SaveWatcher, keeps_name_while_open, open_shared

_MOST_HELD_FILES = 128  # macOS allows a process 256, and a model may have thousands of shards

_save_watcher = SaveWatcher()


@dataclass(frozen=True, slots=True)
class Source:
    """A file as it was when first seen, by its size and modification time.

    Outside `holding_files` it is opened anew for each read, because Windows cannot replace an open or mapped file.
    Reading raises a `DamageError` if the file has changed.
    """

    path: Path
    size: int
    modified_ns: int

    @staticmethod
    def at(path: Path) -> "Source":
        """Return the file at `path` as it is now, or raise an `InputError`."""
        with read_errors(path):
            return file_system(path).source(path)

    def stream(self) -> BinaryIO:
        """Return a stream with a position of its own, which the caller must close."""
        return io.BufferedReader(_Stream(self._file(), self.size))

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Yield a stream, and turn the system's errors in the block into an `InputError`."""
        with read_errors(self.path), self.stream() as stream:
            yield stream

    def read(self, offset: int, length: int) -> bytes:
        """Return up to `length` bytes, or fewer at the end of the file."""
        with self.open() as stream:
            stream.seek(offset)
            return stream.read(length)

    def chunks(self, offset: int, length: int) -> Iterator[Array]:
        """Yield exactly `length` bytes, as uint8 arrays."""
        file = self._file()
        try:
            for start in range(0, length, CHUNK_BYTES):
                chunk = np.empty(min(CHUNK_BYTES, length - start), np.uint8)
                self._fill(file, chunk, offset + start)
                yield chunk
        finally:
            file.release()

    def pieces(self, offsets: Sequence[int], length: int) -> Array:
        """Return exactly `length` bytes from each of the offsets, joined in one uint8 array."""
        joined, file = np.empty((len(offsets), length), np.uint8), self._file()
        try:
            for piece, offset in zip(joined, offsets, strict=True):
                self._fill(file, piece, offset)
        finally:
            file.release()
        return joined.reshape(-1)

    def range(self, offset: int, length: int) -> "Source":
        """Return `length` bytes at `offset` as a source of their own. Its errors name this file."""
        return _Range(self.path, length, self.modified_ns, self, offset)

    def tensor(self, offset: int, dtype: DType, shape: Shape) -> Tensor:
        """Return a lazy tensor over the row-major values at `offset`."""
        tensor = Tensor(dtype, shape, lambda: (chunk.view(dtype) for chunk in self.chunks(offset, tensor.nbytes)))
        return tensor

    def _file(self) -> "Readable":
        held = _held_files.get()
        return _OpenFile(self) if held is None else held.open(self)

    def _fill(self, file: "Readable", buffer: Array, offset: int) -> None:
        filled = file.read_into(buffer, offset)
        while filled < buffer.size:
            if not (count := file.read_into(buffer[filled:], offset + filled)):
                raise _changed(self.path)
            filled += count


@dataclass(frozen=True, slots=True)
class _Range(Source):
    whole: Source
    start: int

    def _file(self) -> "Readable":
        return _OpenRange(self.whole._file(), self.start, self.size)


class _OpenRange:
    def __init__(self, file: "Readable", start: int, size: int) -> None:
        self._file, self._start, self._size = file, start, size

    def read_into(self, buffer: Any, offset: int) -> int:
        if offset >= self._size:
            return 0
        return self._file.read_into(memoryview(buffer)[: self._size - offset], self._start + offset)

    def release(self) -> None:
        self._file.release()


class Readable(Protocol):
    """Bytes that can be read at any offset, by several threads at once."""

    def read_into(self, buffer: Any, offset: int) -> int:
        """Fill the start of `buffer` and return the count of bytes, which is 0 at the end of the file."""

    def release(self) -> None:
        """Signal that one reader has finished."""


class FileSystem(Protocol):
    """What differs between a folder on disk and a folder in a zip. All else goes through the methods of `Path`."""

    is_archive: bool
    """Whether this is the inside of a zip, where nothing can be written and nothing changes."""

    def source(self, path: Any) -> Source:
        """Return a file as it is now."""

    def open(self, path: Any) -> io.RawIOBase:
        """Open a file for reading, without preventing another program from replacing it."""


class _Disk:
    is_archive = False

    def source(self, path: Path) -> Source:
        status = path.stat()
        return Source(path, status.st_size, status.st_mtime_ns)

    def open(self, path: Path) -> io.RawIOBase:
        return io.open(path, "rb", buffering=0, opener=open_shared)  # noqa: UP020 (the tests watch `io.open`)


_DISK = _Disk()


def file_system(path: Path) -> FileSystem:
    """Return the file system of a path: the disk, unless it is a `ZipPath`."""
    return getattr(path, "file_system", _DISK)


def list_folder(folder: Path) -> list[Path]:
    """Return a folder's entries, without the "._" files that macOS adds on exFAT disks and in zips."""
    with read_errors(folder):
        return [path for path in folder.iterdir() if not path.name.startswith("._")]


class _OpenFile:
    """The open file of a `Source`. Each read checks that the file is unchanged."""

    def __init__(self, source: Source, *, is_held: bool = False) -> None:
        self._source, self._is_held, self._lock = source, is_held, threading.Lock()
        with read_errors(source.path):
            self._stream = file_system(source.path).open(source.path)
        if source.path.suffix in (".npy", ".dat") and keeps_name_while_open(self._stream.fileno()):
            _save_watcher.watch(source.path, self.close)

    def read_into(self, buffer: Any, offset: int) -> int:
        source = self._source
        try:
            if not hasattr(os, "preadv"):  # on Windows, threads share a position, and `SaveWatcher` may close it
                with self._lock:
                    if self._stream.closed:
                        raise _changed(source.path)
                    self._stream.seek(offset)
                    count, status = self._stream.readinto(buffer) or 0, os.fstat(self._stream.fileno())
            else:
                descriptor = self._stream.fileno()
                count, status = os.preadv(descriptor, [buffer], offset), os.fstat(descriptor)
        except OSError as error:
            raise _unreadable(source.path, error) from error
        if status.st_size != source.size or status.st_mtime_ns != source.modified_ns:
            raise _changed(source.path)
        return count

    def release(self) -> None:
        if not self._is_held:
            self.close()

    def close(self) -> None:
        _save_watcher.forget(self.close)
        with self._lock:
            self._stream.close()


class _Stream(io.RawIOBase):
    """A seekable stream over a `Readable`."""

    def __init__(self, file: Readable, size: int) -> None:
        self._file, self._size, self._position = file, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:  # as a real file does: `zipfile` detects a too short file by this error
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readinto(self, buffer: Any, /) -> int:
        count = self._file.read_into(buffer, self._position)
        self._position += count
        return count

    def close(self) -> None:
        self._file.release()
        super().close()


class _HeldFiles:
    """The files that a `holding_files` block keeps open."""

    def __init__(self) -> None:
        self._files: dict[Source, _OpenFile] = {}
        self._lock = threading.Lock()
        self.capacity = _MOST_HELD_FILES

    def open(self, source: Source) -> _OpenFile:
        with self._lock:
            if (file := self._files.get(source)) is None:
                is_held = len(self._files) < self.capacity
                file = _OpenFile(source, is_held=is_held)
                if is_held:
                    self._files[source] = file
            return file

    def sources(self) -> set[Source]:
        return set(self._files)

    def close_files(self, sources: Collection[Source]) -> None:
        for source in sources:
            self._files.pop(source).close()

    def close(self) -> None:
        self.close_files(self.sources())


_held_files: ContextVar[_HeldFiles | None] = ContextVar("held_files", default=None)


@contextmanager
def holding_files() -> Iterator[None]:
    """Keep each of the first 128 files that are read in this block open until the block ends.

    A held `Source` keeps its bytes when another program replaces or deletes the file. A change in place is still
    refused. An inner block shares the outer one's files, and so does a thread that runs in a copy of this context.
    """
    if _held_files.get() is not None:
        yield
        return
    with closing(_HeldFiles()) as held:
        token = _held_files.set(held)
        try:
            yield
        finally:
            _held_files.reset(token)


@contextmanager
def holding_tentatively() -> Iterator[Callable[[], None]]:
    """Yield a function that closes the files first held in this block, for a read that has to start over."""
    held = _held_files.get() or _HeldFiles()
    earlier = held.sources()
    yield lambda: held.close_files(held.sources() - earlier)


def stop_holding(is_affected: Callable[[Path], bool]) -> None:
    """Close the held files that this process is about to replace, and hold no others from now on."""
    if held := _held_files.get():
        held.close_files([source for source in held.sources() if is_affected(source.path)])
        held.capacity = 0


def require_shards(paths: Sequence[Path], index: Path) -> list[Source]:
    """Return the files that `index` lists, or raise a `DamageError` that names the missing ones."""
    with read_errors(index):
        missing = [path for path in paths if not path.is_file()]
    if missing:
        listed, names = quantity(len(paths), "shard"), some_of([path.name for path in missing], 10)
        cause = f"the checkpoint is incomplete: {index.name} lists {listed}, and the folder is missing {names}"
        raise DamageError(
            missing[0], DamageCode.NOT_A_CHECKPOINT, cause, "Copy or download every shard into the same folder."
        )
    return list(map(Source.at, paths))


def read_only(path: Path | str, kind: str) -> InputError:
    """Return the error for an attempt to change a checkpoint of a `kind` that ckpt only reads."""
    return InputError(
        f"{path}: ckpt reads {kind} but never changes one. "
        "Make a copy to work on with `ckpt convert`, or give --output if the command has it."
    )


@contextmanager
def read_errors(path: Path) -> Iterator[None]:
    """Turn the system's errors in this block into an `InputError` about `path`."""
    try:
        yield
    except OSError as error:
        raise _unreadable(path, error) from error
    except UnicodeEncodeError as error:
        raise unencodable(path, error) from error


def real_path(path: Path) -> Path:
    """Return the absolute path with its symbolic links followed, or raise an `InputError` if they form a loop."""
    try:
        return path.resolve()
    except RuntimeError as error:
        raise InputError(f"{path}: its symbolic links form a loop. Check the path.") from error


def unencodable(path: Path, error: UnicodeEncodeError) -> InputError:
    """Return the error for a file name that the system's encoding cannot represent."""
    letters = ascii(error.object[error.start : error.end])
    return InputError(
        f"{path}: file names are in {sys.getfilesystemencoding()} here, which has no {letters}. "
        "Set PYTHONUTF8=1, or choose another name. `ckpt edit --rename` changes a model's."
    )


def _unreadable(path: Path, error: OSError) -> InputError:
    if isinstance(error, FileNotFoundError):
        return InputError(f"{path}: no such file or folder. Check the path.")
    return InputError(f"{path}: cannot be read ({error.strerror}). Check the path and its permissions.")


def _changed(path: Path) -> DamageError:
    return DamageError(
        path, DamageCode.CHANGED, "the file changed while it was read", "Let its writer finish, then try again."
    )


class Sink(Protocol):
    """A file that is being written, from start to end."""

    def write(self, data: bytes | memoryview, /) -> None: ...

    def reserve_head(self, size: int, /) -> None:
        """Leave room for a header that is known only at the end. Call this before any write."""

    def write_head(self, data: bytes, /) -> None:
        """Fill the reserved room. Call this after the last write."""


Content: TypeAlias = Callable[[Sink], None]
"""A file that is yet to be written, as the function that writes it."""
