"""The script that runs h5py for `hdf5.py`, in a process of its own. It imports nothing from ckpt.

It opens no file: it asks its parent for the bytes. Each message is a line of JSON, on stdin or stdout.

    From the parent         Answered by
    ["list"]                ["node", {...}] for each group and dataset, then ["done"]
    ["values", PATH]        ["bytes", COUNT] and that many bytes, repeatedly, then ["done"]

Each request ends with the size of the file. At any time the worker may send ["read", OFFSET, COUNT], which the parent
answers with that many bytes, or end its answer with ["error", TEXT].
"""

import io
import json
import math
import os
import re
import signal
import sys
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import h5py
import numpy as np

_BLOCK_BYTES, _CACHED_BLOCKS = 1 << 15, 1 << 10
_PIECE_BYTES = 1 << 20
# Keras numbers an attribute that it had to split, as in layer_names0, layer_names1.
_ATTRIBUTES = re.compile(r"name|backend|keras_version|(model|training)_config|(layer|weight)_names\d*")


def send(*message: Any, payload: bytes = b"") -> None:
    sys.stdout.buffer.write(json.dumps(message).encode() + b"\n" + payload)
    sys.stdout.buffer.flush()


class ParentFile(io.RawIOBase):
    """The file that the parent has open. It is fetched in blocks, since the library reads a few bytes at a time."""

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0
        self._block = lru_cache(_CACHED_BLOCKS)(self._fetch)

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        view = memoryview(buffer)
        if self._position + len(view) > self._size:
            raise OSError("truncated file")  # as the library words it
        while view:
            number, skipped = divmod(self._position, _BLOCK_BYTES)
            data = self._block(number)[skipped : skipped + len(view)]
            view[: len(data)], view = data, view[len(data) :]
            self._position += len(data)
        return len(buffer)

    def _fetch(self, number: int) -> bytes:
        offset = number * _BLOCK_BYTES
        send("read", offset, count := min(_BLOCK_BYTES, self._size - offset))
        if len(data := sys.stdin.buffer.read(count)) < count:
            sys.exit()  # the parent has gone
        return data


def describe(group: Any, path: str, seen: set[int]) -> Iterator[dict[str, Any]]:
    """Yield a group and all that is in it. A link is described, and never followed."""
    address = h5py.h5g.get_objinfo(group.id).objno[0]
    if address in seen:
        yield {"path": path, "refused": "a second link to a group, which may form a cycle"}
        return
    seen.add(address)
    attributes = {name: _texts(group.attrs[name]) for name in group.attrs if _ATTRIBUTES.fullmatch(name)}
    yield {"path": path, "attributes": attributes}
    for name in group.id:
        inner = f"{path}/{name.decode()}".removeprefix("/")
        if b"/" in name:  # the library would follow it as a path, through links that were not checked
            raise ValueError("a name holds a slash")
        if (link := group.id.links.get_info(name).type) != h5py.h5l.TYPE_HARD:
            kind = "a soft link" if link == h5py.h5l.TYPE_SOFT else "an external link, which leads to another file"
            yield {"path": inner, "refused": kind}
        elif isinstance(child := h5py.h5o.open(group.id, name), h5py.h5g.GroupID):
            yield from describe(h5py.Group(child), inner, seen)
        elif isinstance(child, h5py.h5d.DatasetID):
            yield {"path": inner} | _dataset(child)


def _dataset(dataset: Any) -> dict[str, Any]:
    """Describe a dataset, with the offset of its values if they can be read as they are stored."""
    storage = dataset.get_create_plist()
    if storage.get_layout() == h5py.h5d.VIRTUAL:  # checked first, since even its shape may come from other files
        return {"refused": "a virtual dataset, whose values are in other files"}
    if storage.get_external_count():
        return {"refused": "an external dataset, whose values are in another file"}
    dtype, shape = dataset.dtype, dataset.shape
    if shape is None:
        return {"refused": "a dataset without a shape"}
    is_raw = dtype.kind == "V" or (dtype.kind in "biufc" and dataset.get_type() == h5py.h5t.py_create(dtype, True))
    offset = dataset.get_offset() if is_raw and dataset.get_storage_size() else None
    return {
        "dtype": "O" if dtype.fields or dtype.shape else dtype.str,
        "shape": shape,
        "offset": offset,
        "stored_bytes": dataset.get_storage_size(),
    }


def _texts(value: Any) -> list[str]:
    return [each.decode() if isinstance(each, bytes) else str(each) for each in np.asarray(value, object).flat]


def values(dataset: Any) -> Iterator[bytes]:
    """Yield a dataset's bytes in row-major order. Whole rows of chunks are read, so that each is inflated once."""
    slabs: list[Any] = [()]
    if dataset.shape:
        step = dataset.chunks[0] if dataset.chunks else 1
        step *= max(1, _PIECE_BYTES // (step * math.prod(dataset.shape[1:]) * dataset.dtype.itemsize))
        slabs = [slice(start, start + step) for start in range(0, dataset.shape[0], step)]
    for slab in slabs:
        data = np.ascontiguousarray(dataset[slab], dataset.dtype).reshape(-1).view(np.uint8)
        for start in range(0, data.size, _PIECE_BYTES):
            yield data[start : start + _PIECE_BYTES].tobytes()


def serve() -> None:
    """Answer requests until the parent closes the pipe."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl+C reaches both processes, and the parent decides
    send("ready", os.getpid())
    for line in sys.stdin.buffer:
        kind, *arguments, size = json.loads(line)
        try:
            with h5py.File(ParentFile(size), "r") as file:
                if kind == "list":
                    for node in describe(file["/"], "", set()):
                        send("node", node)
                else:
                    for data in values(file[arguments[0]]):
                        send("bytes", len(data), payload=data)
        except Exception as error:  # h5py raises nearly every built-in error for one damage or another
            send("error", str(error.args[0]) if error.args else type(error).__name__)
        else:
            send("done")


if __name__ == "__main__":
    serve()
