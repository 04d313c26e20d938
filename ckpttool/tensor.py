"""The lazy `Tensor`, whose values are streamed in chunks so that a model need not fit in memory."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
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

_THREADS = 2  # reading, hashing and NumPy all release the GIL; more threads would make a hard disk seek
_MIN_BYTES_FOR_THREADS = 1 << 17  # below this, two threads spend their time waiting for the GIL

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_NARROW_BITS = {"float4_e2m1fn": 4, "float6_e2m3fn": 6, "float6_e3m2fn": 6}


@dataclass(frozen=True, eq=False)
class Tensor:
    """An array whose dtype and shape are known at once, and whose values are read or computed only on demand.

    Nothing is cached: each reading goes back to the file. Use `Tensor.of` to make a tensor from an array.

    Attributes:
        dtype: The NumPy type of the values. bfloat16 and the smaller floats are those of `ml_dtypes`.
        shape: The length of each axis.
        chunks: A function without arguments that yields the values as flat, contiguous arrays of `dtype`, in row-major
            order. Reading them can raise the same errors as `read`.
        tie: Equal for the tensors of a checkpoint that are one tensor under several names, as tied weights are. None
            for any other. A tensor that is computed from a tied one is not tied, unless `tied_like` says so.
    """

    dtype: DType
    shape: Shape
    chunks: Callable[[], Iterable[Array]] = field(repr=False)
    tie: Hashable = field(default=None, repr=False, kw_only=True)

    @classmethod
    def of(cls, values: Any) -> "Tensor":
        """Return a tensor with the given values.

        Args:
            values: An array, which is not copied, or anything that `numpy.asarray` accepts.
        """
        array = np.asarray(values)
        return cls.deferred(array.dtype.newbyteorder("="), array.shape, lambda: array)

    @classmethod
    def deferred(cls, dtype: DType, shape: Shape, compute: Callable[[], Any]) -> "Tensor":
        """Return a tensor that calls `compute` for its values each time it is read."""

        def chunks() -> Iterator[Array]:
            flat = np.ascontiguousarray(compute(), dtype).reshape(-1)
            step = max(1, CHUNK_BYTES // max(1, dtype.itemsize))
            for start in range(0, flat.size, step):
                yield flat[start : start + step]

        return cls(dtype, shape, chunks)

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def bits(self) -> int:
        """The bits per stored value. In memory, a value of fewer than 8 bits takes a whole byte."""
        return _NARROW_BITS.get(self.dtype.type.__name__, 8 * self.dtype.itemsize)

    @property
    def nbytes(self) -> int:
        """The stored size of the values, in bytes."""
        return self.size * self.bits // 8

    @property
    def is_float(self) -> bool:
        """Whether the values are real floating-point numbers of any width."""
        # NumPy does not count ml_dtypes' bfloat16 and float8 among its floating types.
        return "float" in self.dtype.type.__name__

    def read(self) -> Array:
        """Read all the values.

        Returns:
            A new array of the tensor's dtype and shape.

        Raises:
            InputError: The file cannot be read. It is a `DamageError` if the stored values are damaged.
        """
        flat = np.empty(self.size, self.dtype)
        filled = 0
        for chunk in self.chunks():
            flat[filled : filled + chunk.size] = chunk
            filled += chunk.size
        return flat.reshape(self.shape)

    def map(self, function: Callable[[Array], Array], dtype: DType | None = None) -> "Tensor":
        """Return a lazy tensor of the same shape whose values are transformed chunk by chunk as they are read.

        Args:
            function: Takes a flat array and returns one of the same length, without modifying its argument.
            dtype: The type that `function` returns, if it differs from this tensor's.
        """
        return Tensor(self.dtype if dtype is None else dtype, self.shape, lambda: map(function, self.chunks()))

    def astype(self, dtype: DType) -> "Tensor":
        """Return a lazy tensor with the values cast to `dtype`."""
        if dtype == self.dtype:
            return self
        return self.map(lambda chunk: chunk.astype(dtype), dtype).tied_like(dtype, self)

    def reshape(self, shape: Shape) -> "Tensor":
        """Return the same values in another shape of the same size."""
        return replace(self, shape=shape, tie=None)

    def tied_like(self, operation: Hashable, *sources: "Tensor") -> "Tensor":
        """Return this tensor, tied to all others that the same `operation` has computed from the same tied `sources`.

        Args:
            operation: Identifies the computation, with all that its result depends on besides `sources`.
            sources: The tensors from which this one is computed.
        """
        ties = [source.tie for source in sources]
        return self if None in ties else replace(self, tie=(operation, *ties))


def raw_bytes(chunk: Array) -> memoryview:
    """Return a chunk's bytes without copying. The view as uint8 is needed because bfloat16 has no buffer format."""
    return chunk.view(np.uint8).data


def read_each(function: Callable[[_Item], _Result], items: Sequence[_Item], mean_bytes: float) -> list[_Result]:
    """Map a function that reads tensors over `items`, in threads if `mean_bytes` per item makes that faster."""
    if mean_bytes < _MIN_BYTES_FOR_THREADS:
        return list(map(function, items))
    context = copy_context()  # lets the threads use the files that the caller holds open
    with ThreadPoolExecutor(_THREADS, "read") as pool:
        return list(pool.map(lambda item: context.copy().run(function, item), items))


def in_memory(value: Any) -> Any:
    """Return a copy of a nested value with all its tensors read into memory, so that it no longer needs the file."""
    match value:
        case Tensor():
            return Tensor.of(value.read())
        case dict():
            return {key: in_memory(item) for key, item in value.items()}
        case list() | tuple():
            return type(value)(map(in_memory, value))
    return value
