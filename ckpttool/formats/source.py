"""A file that is read lazily."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np

from ckpttool.errors import DamageError, InputError
from ckpttool.tensor import CHUNK_BYTES, Array, DType, Shape, Tensor
from ckpttool.text import some_of


@dataclass(frozen=True, slots=True)
class Source:
    """A file as it was when first seen.

    It is opened anew for each reading, because Windows cannot replace an open or mapped file. A reading
    that finds it changed fails, so the bytes of two saves are never mixed.
    """

    path: Path
    size: int
    modified_ns: int

    @classmethod
    def at(cls, path: Path) -> "Source":
        with reading(path):
            if own_source := getattr(path, "source", None):  # a path into a zip
                return cast(Source, own_source())
            status = path.stat()
        return cls(path, status.st_size, status.st_mtime_ns)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with reading(self.path), self.path.open("rb") as stream:
            self._require_unchanged(stream)
            yield stream
            self._require_unchanged(stream)

    def read(self, offset: int, length: int) -> bytes:
        """Up to `length` bytes: fewer at the end of the file."""
        with self.open() as stream:
            stream.seek(offset)
            return stream.read(length)

    def chunks(self, offset: int, length: int) -> Iterator[Array]:
        """Exactly `length` bytes, as uint8 arrays."""
        with self.open() as stream:
            stream.seek(offset)
            for start in range(0, length, CHUNK_BYTES):
                chunk = np.empty(min(CHUNK_BYTES, length - start), np.uint8)
                if stream.readinto(chunk) != chunk.size:  # type: ignore[attr-defined]
                    raise self._changed()
                yield chunk

    def tensor(self, offset: int, dtype: DType, shape: Shape) -> Tensor:
        """The row-major values that stand at `offset`."""
        tensor = Tensor(dtype, shape, lambda: (chunk.view(dtype) for chunk in self.chunks(offset, tensor.nbytes)))
        return tensor

    def _require_unchanged(self, stream: BinaryIO) -> None:
        status = os.fstat(stream.fileno())
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified_ns):
            raise self._changed()

    def _changed(self) -> InputError:
        remedy = "Let its writer finish, then try again."
        return DamageError(self.path, "changed", "the file changed while it was read", remedy)


def require_shards(paths: Sequence[Path], index: Path) -> list[Source]:
    """The files that `index` lists, if all are there."""
    with reading(index):
        missing = [path for path in paths if not path.is_file()]
    if missing:
        others = f", like {some_of([path.name for path in missing[1:]])}" if missing[1:] else ""
        cause = f"this shard of {index.name} is missing{others}"
        raise DamageError(missing[0], "not-a-checkpoint", cause, "Copy or download every shard into the same folder.")
    return list(map(Source.at, paths))


def read_only(path: Path | str, kind: str) -> InputError:
    return InputError(
        f"{path}: ckpt reads {kind} but never changes one. "
        "Make a copy to work on with `ckpt convert`, or give --output if the command has it."
    )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report the system's refusal to read `path` as bad input."""
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such file or folder. Check the path.") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path and its permissions.") from error
