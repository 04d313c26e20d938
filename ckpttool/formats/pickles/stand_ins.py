"""What stands in for the few globals that a data pickle may name. The named objects are never imported or called."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckpttool import limits
from ckpttool.errors import DamageError
from ckpttool.formats.bounds import require_at_most, require_shape
from ckpttool.formats.dtypes import plain_dtype
from ckpttool.formats.pickles.payloads import BytesAsText, LongBytes, LongText, Span, loaded
from ckpttool.tensor import Array, DType, Shape, Tensor


@dataclass
class DTypeStandIn:
    dtype: DType

    def set_state(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


@dataclass
class ArrayStandIn:
    """NumPy pickles an array in two moves: an empty one first, its contents later."""

    tensor: Tensor | None = None

    def set_state(self, state: tuple[Any, ...]) -> None:
        _version, shape, dtype, is_fortran, data = state
        self.tensor = _from_buffer(data, dtype, shape, "F" if is_fortran else "C")


def checked_key(key: Any) -> Any:
    """Admit as a dict key or set member only what is cheap to hash: nested tuples can overflow the C stack."""
    if isinstance(key, tuple):
        require_at_most(len(key), limits.RANK, "items in a key")
        if any(isinstance(item, tuple) for item in key):
            raise ValueError("a key is a nested tuple")
    if isinstance(key, Span):
        require_at_most(key.length, limits.NAME_CHARACTERS, "bytes in a key")
    return key


def _dtype(code: str, *_flags: object) -> DTypeStandIn:
    return DTypeStandIn(plain_dtype(code))


def scalar(dtype: DTypeStandIn, data: Any) -> Any:
    if dtype.dtype.itemsize == 0:
        return dtype.dtype.type()
    if isinstance(data, Span) and data.length > 2 * dtype.dtype.itemsize:
        raise ValueError("a number has too many bytes")
    [value] = np.frombuffer(loaded(data), dtype.dtype)  # type: ignore[call-overload]
    return value


def _from_buffer(data: Any, dtype: DTypeStandIn, shape: Shape, order: str, axes: Shape | None = None) -> Tensor:
    require_shape(shape)
    if not dtype.dtype.itemsize:
        raise ValueError("an array's values have no size")
    shape = tuple(shape)
    if order == "F":
        shape, axes = shape[::-1], tuple(range(len(shape)))[::-1]
    stored = _row_major(data, dtype.dtype, shape).astype(dtype.dtype.newbyteorder("="))
    if axes is None:
        return stored
    if [type(axis) for axis in axes[: limits.RANK + 1]] != [int] * len(shape) or {*axes} != {*range(len(shape))}:
        raise ValueError("an array's axes do not match its shape")
    return Tensor.deferred(stored.dtype, tuple(shape[axis] for axis in axes), lambda: stored.read().transpose(axes))


def _row_major(data: Any, dtype: DType, shape: Shape) -> Tensor:
    nbytes = math.prod(shape) * dtype.itemsize
    if isinstance(data, LongBytes) and data.length == nbytes and dtype.kind not in "SU":
        return data.source.tensor(data.offset, dtype, shape)
    if isinstance(data, LongBytes | BytesAsText) and nbytes <= data.length <= nbytes * (
        1 + isinstance(data, BytesAsText)
    ):
        return Tensor.deferred(dtype, shape, lambda: _decoded(data, dtype, shape))
    if isinstance(data, bytes) and len(data) == nbytes:
        return Tensor.deferred(dtype, shape, lambda: np.frombuffer(data, dtype))
    raise ValueError(f"an array's bytes do not match its shape {shape}")


def _decoded(data: LongBytes | BytesAsText, dtype: DType, shape: Shape) -> Array:
    try:
        return np.frombuffer(data.read(), dtype).reshape(shape)
    except ValueError as error:
        raise DamageError(data.source.path, "malformed", f"the array at byte {data.offset:,} is damaged") from error


def _encode(text: str | LongText, encoding: str) -> bytes | BytesAsText:
    if encoding != "latin1":
        raise ValueError(f"bytes are stored as {encoding!r} text")
    return BytesAsText(text.source, text.offset, text.length) if isinstance(text, LongText) else text.encode("latin-1")


def _bytes(data: Any = b"") -> Any:
    if not isinstance(data, bytes | LongBytes | BytesAsText):
        raise ValueError("bytes are made from something else")
    return data


def _set(items: Any = ()) -> set[Any]:
    return set(map(checked_key, items))


def _ordered_dict(pairs: Any = ()) -> dict[Any, Any]:
    return {checked_key(key): value for key, value in pairs}


def _never_called(*_arguments: object) -> None:
    raise ValueError("numpy.ndarray is called")


STAND_INS: dict[str, Callable[..., Any]] = {
    "numpy.dtype": _dtype,
    "numpy.ndarray": _never_called,
    "collections.OrderedDict": _ordered_dict,
    "_codecs.encode": _encode,
}
for _core in ("numpy.core", "numpy._core"):
    STAND_INS[f"{_core}.multiarray._reconstruct"] = lambda *_arguments: ArrayStandIn()
    STAND_INS[f"{_core}.multiarray.scalar"] = scalar
    STAND_INS[f"{_core}.numeric._frombuffer"] = _from_buffer
for _builtins in ("builtins", "__builtin__"):
    STAND_INS[f"{_builtins}.bytes"] = STAND_INS[f"{_builtins}.bytearray"] = _bytes
    STAND_INS[f"{_builtins}.set"] = STAND_INS[f"{_builtins}.frozenset"] = _set
