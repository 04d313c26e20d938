"""HDF5 files as groups with attributes, and lazy tensors.

The HDF5 library trusts its input: one wrong byte can make it crash, loop for ever or allocate gigabytes. So it runs in
a worker process (`hdf5_worker.py`), whose time and memory are watched. It only has to list the file: Keras stores each
dataset in one piece, which is then read directly. The values of any other dataset come through the worker.
"""

import atexit
import json
import math
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np

from ckpttool import limits
from ckpttool.checkpoint import Omitted
from ckpttool.errors import DamageCode, DamageError, WorkError
from ckpttool.formats.bounds import (
    Quota,
    expansion_quota,
    is_portable,
    require_depth,
    require_name,
    require_shape,
    resolve_dtype,
    within_limits,
)
from ckpttool.formats.source import Source
from ckpttool.tensor import Array, DType, Shape, Tensor

_POLL_SECONDS = 0.02
_SAVE_AGAIN = "Keras writes no such thing. If you trust the file, load it with Keras and save it again."


@dataclass(frozen=True)
class Hdf5:
    """The content of an HDF5 file, by paths without a leading slash. The root group is "".

    Attributes:
        groups: Each group's attributes, of those that Keras writes. Every value is a list of strings.
        datasets: Each dataset's values, or its description if it does not hold numbers.
    """

    groups: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    datasets: dict[str, Tensor | Omitted] = field(default_factory=dict)


def read_hdf5(source: Source, stored_bytes: int) -> Hdf5:
    """Read the structure of an HDF5 file.

    Args:
        source: The file.
        stored_bytes: Its size on disk, which bounds what its datasets may expand to. It is smaller in a compressed zip.

    Raises:
        DamageError: If the file is damaged, passes a limit, or holds a link or a dataset that refers to anything else.
    """
    content = Hdf5()
    nodes = Quota(limits.TENSORS, "groups and datasets")
    declared = expansion_quota(stored_bytes)

    def add(node: dict[str, Any]) -> None:
        path = node["path"]
        nodes.spend()
        require_name(path)
        require_depth(path.count("/") + path.count("\\"))
        if "refused" in node:
            raise DamageError(source.path, DamageCode.MALFORMED, f"{path} is {node['refused']}", _SAVE_AGAIN)
        if "attributes" in node:
            content.groups[path] = node["attributes"]
            return
        require_shape(node["shape"])
        content.datasets[path] = dataset = _dataset(source, **node)
        declared.spend(dataset.nbytes if isinstance(dataset, Tensor) else 0)

    with within_limits(source), _worker() as worker:
        for node in worker.ask(source, "list"):
            add(node)
    return content


def _dataset(
    source: Source, path: str, dtype: str, shape: list[int], offset: int | None, stored_bytes: int
) -> Tensor | Omitted:
    # HDF5 has no bfloat16. Keras stores it as an opaque type of two bytes, and nothing else in that way.
    stored = resolve_dtype("bfloat16") if dtype == "|V2" else np.dtype(dtype)
    if dtype != "|V2" and not is_portable(stored):
        return Omitted(path, "string" if stored.kind in "SO" else stored.name, tuple(shape))
    nbytes = math.prod(shape) * stored.itemsize
    if offset is None and nbytes:
        tensor = _decoded(source, path, stored, tuple(shape))
    elif stored_bytes != nbytes or (offset or 0) + nbytes > source.size:
        raise ValueError(f"{path} claims the shape {tuple(shape)}, which its bytes do not match")
    else:
        tensor = source.tensor(offset or 0, stored, tuple(shape))
    return tensor if stored.isnative else tensor.astype(stored.newbyteorder("="))


def _decoded(source: Source, path: str, dtype: DType, shape: Shape) -> Tensor:
    """Return a dataset that only the library can read, such as one that h5repack has compressed."""

    def chunks() -> Iterator[Array]:
        with within_limits(source), _worker() as worker:
            for data in worker.ask(source, "values", path):
                yield np.frombuffer(data, dtype)

    return Tensor(dtype, shape, chunks)


class _Worker:
    """A running `hdf5_worker.py`."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).absolute().with_name("hdf5_worker.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=sys.prefix,  # Windows cannot delete the folder in which a process runs
            # "::" keeps the library from loading the filter plugins that a file names.
            env=os.environ | {"HDF5_PLUGIN_PRELOAD": "::", "OPENBLAS_NUM_THREADS": "1"},
        )
        self._input, self._output = cast(BinaryIO, self._process.stdin), cast(BinaryIO, self._process.stdout)
        import psutil  # while the worker starts

        if not (greeting := self._output.readline()):
            self.close()
            raise WorkError("h5py, which reads Keras's files, did not start. `pip install h5py` installs it.")
        # In a virtual environment on Windows, the process that was started is only a launcher of this one.
        self._watched = psutil.Process(json.loads(greeting)[1])
        self._results = 0

    def ask(self, source: Source, *request: str) -> Iterator[Any]:
        """Send a request about a file, serve the worker's reads, and yield each node or piece of values."""
        text = Quota(limits.HEADER_BYTES, "bytes of names and attributes")
        with source.open() as file, self._watching() as fate:
            self._send(json.dumps([*request, source.size]).encode() + b"\n")
            while line := self._output.readline(text.limit + 1):
                text.spend(len(line))
                if not line.endswith(b"\n"):
                    break
                match json.loads(line):
                    case "read", offset, count:
                        file.seek(offset)
                        self._send(file.read(count))
                    case "node", node:
                        self._results += 1
                        yield node
                    case "bytes", count if len(data := self._output.read(count)) == count:
                        self._results += 1
                        yield data
                    case "error", message if "truncated file" in message:
                        raise DamageError(source.path, DamageCode.TRUNCATED, "the file is cut short")
                    case "error", message:
                        raise DamageError(source.path, DamageCode.MALFORMED, f"the file is damaged ({message})")
                    case ["done"]:
                        return
            raise DamageError(source.path, DamageCode.MALFORMED, f"the file is damaged: the HDF5 library {fate()}")

    def close(self) -> None:
        """Stop the worker. Behind a launcher, it ends when it finds its pipes closed."""
        self._process.kill()
        with suppress(OSError), self._process:
            pass

    def _send(self, data: bytes) -> None:
        with suppress(OSError):  # if the worker has died, the end of its output says so
            self._input.write(data)
            self._input.flush()

    @contextmanager
    def _watching(self) -> Iterator[Callable[[], str]]:
        """Kill the worker if it passes a limit in this block. Yield a function that says why it ended.

        The time is the processor's, so that a slow disk or a busy machine does not count.
        """
        import psutil

        fate, is_over = "crashed on it", threading.Event()

        def watch() -> None:
            nonlocal fate
            results, since = -1, 0.0
            with suppress(psutil.Error):
                while not is_over.wait(_POLL_SECONDS):
                    now = sum(self._watched.cpu_times()[:2])
                    if results != self._results:
                        results, since = self._results, now
                    if now - since > limits.HDF5_STEP_SECONDS:
                        fate = f"made no progress within the limit of {limits.HDF5_STEP_SECONDS} seconds"
                        self._watched.kill()
                    elif self._watched.memory_info().rss > limits.HDF5_MEMORY_BYTES:
                        fate = f"passed the limit of {limits.HDF5_MEMORY_BYTES:,} bytes of memory"
                        self._watched.kill()

        (watcher := threading.Thread(target=watch, daemon=True)).start()
        try:
            yield lambda: fate
        finally:
            is_over.set()
            watcher.join()


# Starting a worker takes far longer than listing a file, so they are kept. A forked process must start its own.
_idle_workers: dict[int, list[_Worker]] = {}


@contextmanager
def _worker() -> Iterator[_Worker]:
    """Lend a worker. One whose request did not end well is stopped, since the library's state may be corrupt."""
    idle = _idle_workers.setdefault(os.getpid(), [])
    try:
        worker = idle.pop()
    except IndexError:
        worker = _Worker()
    try:
        yield worker
    except BaseException:
        worker.close()
        raise
    idle.append(worker)


@atexit.register
def _close_workers() -> None:
    for worker in _idle_workers.pop(os.getpid(), []):
        worker.close()
