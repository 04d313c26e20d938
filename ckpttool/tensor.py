"""A tensor that knows its dtype and shape at once, and yields its values only when asked."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

# Small enough to stay in the processor's cache from reading through hashing to writing.
CHUNK_BYTES = 1 << 20

_THREADS = 2  # reading, hashing and NumPy all release the interpreter lock; more would make a hard disk seek
_LEAST_BYTES_FOR_THREADS = 1 << 17  # below this, two threads spend their time waiting for that lock

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_NARROW_BITS = {"float4_e2m1fn": 4, "float6_e2m3fn": 6, "float6_e3m2fn": 6}


@dataclass(frozen=True, eq=False)
class Tensor:
    """`chunks()` yields the values as flat, contiguous arrays of `dtype`, in row-major order."""

    dtype: DType
    shape: Shape
    chunks: Callable[[], Iterable[Array]] = field(repr=False)

    @classmethod
    def of(cls, values: Any) -> "Tensor":
        """Wrap an array, or anything that NumPy turns into one."""
        array = np.asarray(values)
        return cls.deferred(array.dtype.newbyteorder("="), array.shape, lambda: array)

    @classmethod
    def deferred(cls, dtype: DType, shape: Shape, compute: Callable[[], Any]) -> "Tensor":
        """A tensor whose values `compute` gives, anew for each reading."""

        def chunks() -> Iterator[Array]:
            flat = np.ascontiguousarray(compute(), dtype).reshape(-1)
            step = max(1, CHUNK_BYTES // max(1, dtype.itemsize))
            for start in range(0, flat.size, step):
                yield flat[start : start + step]

        return cls(dtype, shape, chunks)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bits(self) -> int:
        """Of one stored value. In memory, one of fewer than 8 takes a whole byte."""
        return _NARROW_BITS.get(self.dtype.type.__name__, 8 * self.dtype.itemsize)

    @property
    def nbytes(self) -> int:
        return self.size * self.bits // 8

    @property
    def is_float(self) -> bool:
        # NumPy does not count ml_dtypes' bfloat16 and float8 among its floating types.
        return "float" in self.dtype.type.__name__

    def read(self) -> Array:
        """All the values, as a new array."""
        flat = np.empty(self.size, self.dtype)
        filled = 0
        for chunk in self.chunks():
            flat[filled : filled + chunk.size] = chunk
            filled += chunk.size
        return flat.reshape(self.shape)

    def map(self, function: Callable[[Array], Array], dtype: DType | None = None) -> "Tensor":
        """The tensor with `function` applied to each chunk as it is read."""
        return Tensor(self.dtype if dtype is None else dtype, self.shape, lambda: map(function, self.chunks()))

    def astype(self, dtype: DType) -> "Tensor":
        return self if dtype == self.dtype else self.map(lambda chunk: chunk.astype(dtype), dtype)

    def reshape(self, shape: Shape) -> "Tensor":
        return replace(self, shape=shape)


def raw_bytes(chunk: Array) -> memoryview:
    """A chunk's bytes without a copy. Goes through uint8 because bfloat16 has no buffer format."""
    return chunk.view(np.uint8).data


def read_each(function: Callable[[_Item], _Result], items: Sequence[_Item], mean_bytes: float) -> list[_Result]:
    """Apply a function that reads tensors to each item, in threads if the tensors' mean size makes that faster."""
    if mean_bytes < _LEAST_BYTES_FOR_THREADS:
        return list(map(function, items))
    context = copy_context()  # it has the files that the caller holds open
    with ThreadPoolExecutor(_THREADS, "read") as pool:
        return list(pool.map(lambda item: context.copy().run(function, item), items))


def in_memory(value: Any) -> Any:
    """`value`, with every tensor in it read now."""
    match value:
        case Tensor():
            return Tensor.of(value.read())
        case dict():
            return {key: in_memory(item) for key, item in value.items()}
        case list() | tuple():
            return type(value)(map(in_memory, value))
    return value
