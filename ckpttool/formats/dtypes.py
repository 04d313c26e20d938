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


def is_portable(dtype: DType) -> bool:
    """Whether one of NumPy's own types is one that safetensors has too."""
    return dtype.kind in "biufc" and dtype.itemsize <= 8


def resolve_dtype(dtype: Any) -> DType:
    """`np.dtype`, for the names of bfloat16 and the floats of 8 bits or fewer, too."""
    if isinstance(dtype, str) and dtype.startswith(("bfloat", "float8_", "float6_", "float4_")):
        import ml_dtypes  # noqa: F401 - registers the names. Deferred, as it takes most of a second.
    resolved: DType = np.dtype(dtype)
    return resolved
