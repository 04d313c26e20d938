"""Writing files durably, and taking their digests on the way. A commit's files are first written like this."""

from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from ckpttool.errors import InputError
from ckpttool.formats import bounds
from ckpttool.formats.source import Content, Sink, Source
from ckpttool.store.transaction import disk
from ckpttool.store.transaction.prefix import Prefix, require_plain_names
from ckpttool.tensor import raw_bytes

MALFORMED = (InputError, *bounds.MALFORMED)
"""The exceptions that parsing a damaged manifest or record can raise."""

_SYNC_BYTES = 16 << 20


@dataclass(frozen=True)
class FileDigest:
    """The size and hash of a file that ckpt wrote.

    Attributes:
        size: The length in bytes.
        head: The length of a header that was written last, and so was hashed last.
        digest: The XXH3 hash, or None for a file that ckpt hard-linked without reading it.
    """

    size: int
    head: int = 0
    digest: str | None = None

    def matches(self, path: Path) -> bool:
        """Return whether the file at `path` has this size and hash."""
        if not path.is_file() or (source := Source.at(path)).size != self.size:
            return False
        if self.digest is None:
            return True
        digest = xxhash.xxh3_64()
        for chunk in chain(source.chunks(self.head, self.size - self.head), source.chunks(0, self.head)):
            digest.update(raw_bytes(chunk))
        return digest.hexdigest() == self.digest


def read_file_digests(fields: Any, stem: str) -> dict[str, FileDigest]:
    """Build the digests, by suffix, from their JSON form."""
    require_plain_names(stem, fields)
    return {suffix: FileDigest(int(each["size"]), int(each["head"]), each["digest"]) for suffix, each in fields.items()}


def stage(draft: Prefix, contents: Mapping[str, Content]) -> dict[str, FileDigest]:
    """Write the files into a new folder, under their final names, so that the folder opens as a checkpoint itself."""
    with durable_folders(draft, contents):
        return {suffix: write_durably(draft.path(suffix), content) for suffix, content in contents.items()}


@contextmanager
def durable_folders(draft: Prefix, suffixes: Collection[str]) -> Iterator[None]:
    """Create the folders that these files need, and sync them after the block has written the files."""
    folders = sorted({draft.path(suffix).parent for suffix in suffixes} | {draft.folder, *draft.subfolders(suffixes)})
    for folder in folders:
        disk.make_folder(folder)
    yield
    for folder in folders:
        disk.sync_folder(folder)


def write_durably(path: Path, content: Content) -> FileDigest:
    """Write a new file, sync it, and return its digest."""
    with disk.create(path) as stream, ThreadPoolExecutor(1, "sync") as background:
        sink = _RecordingSink(stream, background)
        content(sink)
        disk.sync(stream)
        sink.join()
    return FileDigest(sink.size, sink.head, sink.digest.hexdigest())


def content_of(data: bytes) -> Content:
    """Return the content of a file that holds `data`."""
    return lambda sink: sink.write(data)


def copy_of(path: Path, on_chunk: Callable[[int], object] = lambda _size: None) -> Content:
    """Return the content of a file as it is now. Writing it fails if the file has changed by then."""
    source = Source.at(path)

    def copy(sink: Sink) -> None:
        for chunk in source.chunks(0, source.size):
            sink.write(raw_bytes(chunk))
            on_chunk(chunk.size)

    return copy


class _RecordingSink:
    """A `Sink` that hashes what it writes. It syncs in the background, so that the disk is busy all along."""

    def __init__(self, stream: BinaryIO, background: Executor) -> None:
        self.stream = stream
        self.background = background
        self.syncing: Future[None] | None = None
        self.digest = xxhash.xxh3_64()
        self.size = self.head = self.synced = 0

    def write(self, data: bytes | memoryview, /) -> None:
        self.digest.update(data)
        disk.write(self.stream, data)
        self.size += len(data)
        if self.size - self.synced >= _SYNC_BYTES and (self.syncing is None or self.syncing.done()):
            self.join()
            self.syncing, self.synced = self.background.submit(disk.sync, self.stream), self.size

    def join(self) -> None:
        """Wait for the background sync and raise its error. The system reports a lost write only once."""
        if self.syncing:
            self.syncing.result()

    def reserve_head(self, size: int, /) -> None:
        self.size = self.head = self.stream.seek(size)

    def write_head(self, data: bytes, /) -> None:
        assert len(data) == self.head
        self.digest.update(data)
        self.stream.seek(0)
        disk.write(self.stream, data)
