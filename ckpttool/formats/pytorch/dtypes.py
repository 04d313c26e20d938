"""PyTorch's types of values. Those that ckpt reads have the same names in NumPy or `ml_dtypes`."""

import re

STORAGES = {
    "float64": "DoubleStorage",
    "float32": "FloatStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
    "int64": "LongStorage",
    "int32": "IntStorage",
    "int16": "ShortStorage",
    "int8": "CharStorage",
    "uint8": "ByteStorage",
    "bool": "BoolStorage",
    "complex64": "ComplexFloatStorage",
}
"""The class of storage for each of the older types."""
UNTYPED = {"uint16", "uint32", "uint64"} | {
    f"float8_{kind}" for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")
}
"""The newer types, which have no class of storage."""
READABLE = {*STORAGES, *UNTYPED}
OMITTED_STORAGES = {
    "complex128": "ComplexDoubleStorage",
    "qint8": "QInt8Storage",
    "qint32": "QInt32Storage",
    "quint8": "QUInt8Storage",
    "quint4x2": "QUInt4x2Storage",
    "quint2x4": "QUInt2x4Storage",
}
"""The same for the types that safetensors cannot hold."""

DTYPE_OF_STORAGE = {kind: dtype for dtype, kind in (STORAGES | OMITTED_STORAGES).items()} | {"UntypedStorage": "uint8"}
_BITS = re.compile(r"\d+")


def element_bytes(dtype: str) -> int:
    """Return the size of one element of a storage."""
    bits = _BITS.search(dtype)
    return max(1, int(bits[0]) // 8) if bits else 1
