"""The dtypes that a file may ask for."""

import re
from typing import Any

import numpy as np

from ckpttool.tensor import DType

_PLAIN = re.compile(r"[<>|=]?(b1|[iu][1248]|f[248]|c(8|16)|[SU]\d{1,4})")


def plain_dtype(code: str) -> DType:
    """Numbers and short text only: the bytes of an object array would be taken for pointers."""
    if not _PLAIN.fullmatch(code):
        raise ValueError(f"an array holds the type {code!r}, not plain numbers")
    return np.dtype(code)


def resolve_dtype(dtype: Any) -> DType:
    """`np.dtype`, for the names of bfloat16 and the float8 types too."""
    if isinstance(dtype, str) and dtype.startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401 - registers the names. Deferred, as it takes most of a second.
    resolved: DType = np.dtype(dtype)
    return resolved
