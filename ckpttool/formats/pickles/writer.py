"""A streaming pickler for plain data and tensors.

`pickle.dumps` is unsuitable: it needs every array in memory, and under NumPy 2 it refers to `numpy._core`, which
DeepFaceLab's NumPy 1.19 lacks. The output is protocol 4, without frames or a memo, which are both optional.
"""

import pickle
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from ckpttool.checkpoint import Table
from ckpttool.formats.bounds import too_large_to_write
from ckpttool.formats.pickles.machine import Budget
from ckpttool.formats.pickles.rows import RUN_STEPS, pickled_runs
from ckpttool.formats.source import Sink
from ckpttool.tensor import DType, Tensor, raw_bytes

_Pieces: TypeAlias = Iterator[bytes | memoryview]
"""Pieces of a pickle: `bytes` for each opcode with its argument or run of rows, and memoryviews for array data."""


@dataclass(frozen=True)
class Global:
    """A class, function or constant that the reader is to import. Never make one from text that a file supplied."""

    module: str
    name: str


@dataclass(frozen=True)
class Call:
    """The result of `function(*arguments)`, which is then given the dict `items` and the attributes in `state`."""

    function: Global
    arguments: tuple[Any, ...] = ()
    items: dict[Any, Any] | None = None
    state: dict[str, Any] | None = None


@dataclass(frozen=True)
class Persistent:
    """An object outside the pickle, which the reader finds by its persistent `id`."""

    id: Any


def write_pickle(value: Any, sink: Sink, *, protocol: int = 4, budget: Budget | None = None) -> None:
    """Pickle `value` to `sink`, with each `Tensor` as a NumPy array and each `Table` as a list of lists.

    For protocol 2, `value` must hold no arrays, bytes or sets. `budget` is the one that the reader will have.

    Raises:
        InputError: The pickle would take more steps to read than the reader allows.
        TypeError: The value holds something other than plain data.
    """
    sink.write(pickle.PROTO + bytes([protocol]))
    steps = (budget or Budget()).steps
    for piece in _pickled(value):
        if isinstance(piece, bytes):
            try:
                steps.spend(1 + RUN_STEPS * piece.startswith(pickle.EMPTY_LIST + pickle.MARK))
            except ValueError as error:
                raise too_large_to_write(error) from error
        sink.write(piece)
    sink.write(pickle.STOP)


def _pickled(value: Any) -> _Pieces:
    match value:
        case Tensor():
            yield from _array(value)
        case np.ndarray():
            yield from _array(Tensor.of(value))
        case np.generic():  # before float and str, of which NumPy's scalars are subclasses
            yield _global("numpy.core.multiarray", "scalar")
            yield from _dtype(value.dtype)
            yield from _pickled(value.tobytes()[: value.dtype.itemsize])
            yield from (pickle.TUPLE2, pickle.REDUCE)
        case Table():
            yield pickle.EMPTY_LIST
            for run in pickled_runs(value):
                yield from (pickle.MARK, run, pickle.APPENDS)
        case None:
            yield pickle.NONE
        case bool():
            yield pickle.NEWTRUE if value else pickle.NEWFALSE
        case int() if -(2**31) <= value < 2**31:
            yield pickle.BININT + struct.pack("<i", value)
        case int():
            digits = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            is_short = len(digits) < 256
            yield (
                (pickle.LONG1 if is_short else pickle.LONG4)
                + len(digits).to_bytes(1 if is_short else 4, "little")
                + digits
            )
        case float():
            yield pickle.BINFLOAT + struct.pack(">d", value)
        case str():
            text = value.encode("utf-8", "surrogatepass")
            yield pickle.BINUNICODE + struct.pack("<I", len(text)) + text
        case bytes():
            yield _bytes_header(len(value)) + value
        case tuple():
            yield from _marked(b"", value, pickle.TUPLE)
        case list():
            yield from _marked(pickle.EMPTY_LIST, value, pickle.APPENDS)
        case set():
            yield from _marked(pickle.EMPTY_SET, sorted(value, key=repr), pickle.ADDITEMS)
        case dict():
            yield from _marked(pickle.EMPTY_DICT, (item for pair in value.items() for item in pair), pickle.SETITEMS)
        case Global():
            yield _global(value.module, value.name)
        case Call():
            yield from chain(_pickled(value.function), _pickled(value.arguments), [pickle.REDUCE])
            if value.items:
                yield from _marked(b"", chain(*value.items.items()), pickle.SETITEMS)
            if value.state:
                yield from chain(_pickled(value.state), [pickle.BUILD])
        case Persistent():
            yield from chain(_pickled(value.id), [pickle.BINPERSID])
        case _:
            raise TypeError(f"a checkpoint cannot hold a {type(value).__name__}")


def _marked(opening: bytes, items: Iterable[Any], closing: bytes) -> _Pieces:
    """Yield `opening`, a MARK, the pickled items and `closing`."""
    yield from filter(None, (opening, pickle.MARK))
    for item in items:
        yield from _pickled(item)
    yield closing


def _array(tensor: Tensor) -> _Pieces:
    """Yield the opcodes of an array as NumPy 1 pickles it, streaming the values."""
    yield from (_global("numpy.core.multiarray", "_reconstruct"), _global("numpy", "ndarray"))
    yield from _pickled((0,))
    yield from _pickled(b"b")
    yield from (pickle.TUPLE3, pickle.REDUCE, pickle.MARK)
    yield from _pickled(1)
    yield from _pickled(tuple(map(int, tensor.shape)))
    yield from _dtype(tensor.dtype)
    yield from (pickle.NEWFALSE, _bytes_header(tensor.nbytes))
    yield from map(raw_bytes, tensor.chunks())
    yield from (pickle.TUPLE, pickle.BUILD)


def _dtype(dtype: DType) -> _Pieces:
    _class, arguments, state = dtype.__reduce__()  # type: ignore[str-unpack]
    yield _global("numpy", "dtype")
    yield from _pickled(arguments)
    yield pickle.REDUCE
    yield from _pickled(state)
    yield pickle.BUILD


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _bytes_header(length: int) -> bytes:
    if length < 2**32:
        return pickle.BINBYTES + struct.pack("<I", length)
    return pickle.BINBYTES8 + struct.pack("<Q", length)
