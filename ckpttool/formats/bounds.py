"""Checks on untrusted input that several formats share: the limits of `ckpttool.limits`, and the allowed dtypes.

The checks raise ValueError, since they do not know the file. A reader turns that into a `DamageError` with
`within_limits`, and a writer into an `InputError` with `too_large_to_write`.
"""

import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Any

import numpy as np

from ckpttool import limits
from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import DamageCode, DamageError, InputError
from ckpttool.formats.source import Source
from ckpttool.nesting import Instance
from ckpttool.tensor import DType, Tensor

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
"""The exceptions that code raises when a value from a file does not have the expected structure."""

_PLAIN_DTYPE = re.compile(r"[<>|=]?(b1|[iu][1248]|f[248]|c(8|16)|[SU]\d{1,4})")


def require_at_most(count: int, limit: int, what: str) -> None:
    """Raise ValueError if `count` exceeds `limit`. `what` names the unit, such as "tensors"."""
    if count > limit:
        raise ValueError(f"it is past the limit of {limit:,} {what}")


@dataclass(slots=True)
class Quota:
    """A limit on a running total. `spend` raises ValueError once it is exceeded."""

    limit: int
    what: str
    spent: int = 0

    def spend(self, count: int = 1) -> None:
        self.spent += count
        if self.spent > self.limit:
            require_at_most(self.spent, self.limit, self.what)


def expansion_quota(file_bytes: int) -> Quota:
    """Return the quota for the tensors of a file in which they may be compressed or overlap. It is that of a zip."""
    most = max(limits.ZIP_FREE_BYTES, limits.ZIP_EXPANSION * file_bytes)
    return Quota(most, f"bytes of tensors for a file of {file_bytes:,} bytes")


def require_depth(depth: int) -> None:
    if depth >= limits.NESTING:
        raise ValueError(f"it nests deeper than the limit of {limits.NESTING} levels")


def require_shape(shape: Collection[Any], *, is_dense: bool = True) -> None:
    """Check a list of sizes. Unless `is_dense`, as for strides, the limit applies to each and not to their product."""
    require_at_most(len(shape), limits.RANK, "axes")
    if not all(type(side) is int and side >= 0 for side in shape):
        raise ValueError("a shape is not a list of sizes")
    # The sides of an empty tensor take no bytes, so the file's size does not bound them.
    values = math.prod(side or 1 for side in shape) if is_dense else max(shape, default=0)
    require_at_most(values, limits.TENSOR_VALUES, "values in a tensor")


def require_name(name: Sized) -> None:
    require_at_most(len(name), limits.NAME_CHARACTERS, "characters in a name")


class NameCheck:
    """A function that returns a name that a reader has put together, or raises if it or all of them are too long.

    A file stores a scope once, and the names of many tensors repeat it.
    """

    def __init__(self) -> None:
        self._characters = Quota(limits.HEADER_BYTES, "characters in names")

    def __call__(self, name: str) -> str:
        require_name(name)
        self._characters.spend(len(name))
        return name


def require_tensor_names(names: Collection[str]) -> None:
    require_at_most(len(names), limits.TENSORS, "tensors")
    require_name(max(names, key=len, default=""))


def require_expansion(nbytes: int, stored_bytes: int) -> None:
    """Check the size of a file's tensors. An expanded tensor, or many names for one, can ask for any size."""
    if nbytes > max(limits.ZIP_FREE_BYTES, limits.ZIP_EXPANSION * stored_bytes):
        limit = f"the limit of {limits.ZIP_EXPANSION} times its own size"
        raise ValueError(f"its tensors expand to {nbytes:,} bytes, past {limit}")


def require_integer(nbytes: int) -> None:
    require_at_most(nbytes, limits.INTEGER_BYTES, "bytes in an integer")


class KeyCheck:
    """A function that returns a dict key or set member unchanged, or raises if it would be costly to hash."""

    def __init__(self) -> None:
        self.odd = Quota(limits.ODD_KEYS, "keys that are tuples or huge or complex numbers")

    def __call__(self, key: Any) -> Any:
        # Such keys can be crafted to share one hash, so that filling a dict takes quadratic time.
        if isinstance(key, tuple | np.complexfloating) or (isinstance(key, int) and key.bit_length() > 60):
            self.odd.spend()
        if isinstance(key, tuple):
            require_at_most(len(key), limits.RANK, "items in a key")
            if any(isinstance(item, tuple) for item in key):  # hashing those can overflow the C stack
                raise ValueError("a key is a nested tuple")
        return key


def require_table(rows: int, columns: int) -> None:
    require_at_most(rows, limits.HISTORY_ROWS, "rows of loss history")
    require_at_most(columns, limits.HISTORY_COLUMNS, "columns of loss history")
    require_at_most(rows * columns, limits.HISTORY_VALUES, "values of loss history")


def require_json(data: bytes) -> None:
    """Check the size of JSON text before parsing it. Parsed values take up to 30 times the memory of their text.

    The number of values is estimated by counting punctuation.
    """
    require_at_most(len(data), limits.HEADER_BYTES, "bytes")
    if len(data) > limits.JSON_VALUES:
        require_at_most(len(data) - len(data.translate(None, b",:[{")), limits.JSON_VALUES, "JSON values")


def load_json(data: bytes) -> Any:
    """Parse JSON within the limits."""
    require_json(data)
    try:
        return json.loads(data)
    except RecursionError:
        require_depth(limits.NESTING)


def read_json(source: Source) -> Any:
    """Read and parse a JSON file within the limits."""
    require_at_most(source.size, limits.HEADER_BYTES, "bytes")
    return load_json(source.read(0, source.size))


def require_options(options: dict[str, Any]) -> None:
    """Check the size of a model's options.

    The numbers in arrays count too, because options, unlike other values, are printed, compared and written as text.
    """
    require_at_most(len(options), limits.OPTIONS, "options")
    _measure(options, 1, Quota(limits.OPTION_VALUES, "values and characters in the options"), count_array_values=True)


def require_state(checkpoint: Checkpoint) -> None:
    """Check everything in a checkpoint except its tensors.

    All formats use the same limits, so that whatever is read from one can be written to another.
    """
    require_options(checkpoint.options)
    quota = Quota(limits.EXTRA_VALUES, "values and characters beside the options")
    for value in (checkpoint.previews, *chain(*checkpoint.extras.items())):
        _measure(value, 1, quota, count_array_values=False)
    quota = Quota(limits.EXTRA_VALUES, "values and characters around the tensors")
    for value in (checkpoint.nesting, *(part.nesting for part in checkpoint.parts.values())):
        _measure(value, 0, quota, count_array_values=False)
    require_at_most(len(checkpoint.parts), limits.PARTS, "parts")
    require_at_most(len(checkpoint.metadata), limits.OPTIONS, "metadata keys")
    for name in (checkpoint.name or "", checkpoint.family or "", *checkpoint.metadata):
        require_name(name)
    history = checkpoint.loss_history
    require_table(*history.values.shape)
    if history.widths is not None:
        changes = int(np.count_nonzero(np.diff(history.widths)))
        require_at_most(changes + 1, limits.HISTORY_BLOCKS, "runs of equally long rows of loss history")


@contextmanager
def within_limits(source: Source) -> Iterator[None]:
    """Turn a ValueError that is raised while reading `source` into a `DamageError` about that file."""
    try:
        yield
    except ValueError as error:
        raise DamageError(source.path, DamageCode.MALFORMED, str(error)) from error


def too_large_to_write(error: ValueError) -> InputError:
    """Return the error with which a writer refuses to write a file that the reader would reject."""
    return InputError(f"Not written, because ckpt could not read it back: {error}. Make it smaller.")


def _measure(value: Any, depth: int, quota: Quota, *, count_array_values: bool) -> None:
    """Charge a nested value's items and characters to `quota`, and check its depth."""
    quota.spend()
    inner: Iterable[Any] = ()
    match value:
        case str() | bytes():
            quota.spend(len(value))
        case int():
            require_integer(value.bit_length() // 8 + 1)
            quota.spend(value.bit_length() // 8)
        case Tensor() | np.ndarray() if count_array_values or value.dtype.kind in "SU" or not value.size:
            each = value.dtype.itemsize if value.dtype.kind in "SU" else 1
            quota.spend(each * math.prod(takewhile(bool, value.shape)))  # even an empty array becomes nested lists
        case Instance():
            require_depth(depth)
            inner = (value.value, value.attributes)
        case dict() | list() | tuple() | set():
            require_depth(depth)
            inner = chain(*value.items()) if isinstance(value, dict) else value
    for item in inner:
        _measure(item, depth + 1, quota, count_array_values=count_array_values)


def plain_dtype(code: str) -> DType:
    """Parse a dtype code from a file, allowing only numbers and short strings.

    Above all this excludes object arrays, whose bytes NumPy would treat as pointers.
    """
    if not _PLAIN_DTYPE.fullmatch(code):
        raise ValueError(f"an array holds the type {code!r}, not plain numbers")
    return np.dtype(code)


def is_portable(dtype: DType) -> bool:
    """Return whether safetensors can hold one of NumPy's built-in types."""
    return dtype.kind in "biufc" and dtype.itemsize <= 8


def resolve_dtype(dtype: Any) -> DType:
    """Return `np.dtype(dtype)`, also for the names of bfloat16 and of the floats of 8 bits or fewer."""
    if isinstance(dtype, str) and dtype.startswith(("bfloat", "float8_", "float6_", "float4_")):
        import ml_dtypes  # noqa: F401 - registers the names; imported late, as it takes most of a second
    resolved: DType = np.dtype(dtype)
    return resolved
