"""Python values as plain JSON, with a second tree of hints that brings their exact types back.

Other programs read the options as they are, while a round trip still returns NumPy scalars, tuples,
bytes and arrays. Where JSON says it all, the hint is None.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ckpttool.formats.dtypes import plain_dtype
from ckpttool.tensor import Tensor

_SEQUENCES = {"list": list, "tuple": tuple, "set": set}


def encode(value: Any, name: str, tensors: dict[str, Tensor]) -> tuple[Any, Any]:
    """The JSON value and its hint. Arrays go into `tensors`, under names that start with `name`."""
    match value:
        case Tensor() | np.ndarray():
            tensor = value if isinstance(value, Tensor) else Tensor.of(value)
            if tensor.dtype.kind in "SU":  # safetensors holds no text
                return _wrapped({"text": tensor.dtype.str}, tensor.read().tolist(), name, tensors)
            tensors[name] = tensor
            return name, "tensor"
        case np.generic():
            return _wrapped({"scalar": value.dtype.str}, value.item(), name, tensors)
        case float() if not math.isfinite(value):
            return str(value), "float"
        case complex():
            return str(value), "complex"
        case bytes():
            return value.hex(), "bytes"
        case dict() if not all(type(key) is str for key in value):
            return _wrapped({"pairs": True}, [list(pair) for pair in value.items()], name, tensors)
        case dict():
            pairs = {key: encode(item, f"{name}/{i}", tensors) for i, (key, item) in enumerate(value.items())}
            hints = {key: hint for key, (_, hint) in pairs.items() if hint}
            return {key: plain for key, (plain, _) in pairs.items()}, {"dict": hints} if hints else None
        case list() | tuple() | set():
            items = sorted(value, key=repr) if isinstance(value, set) else value
            encoded = [encode(item, f"{name}/{i}", tensors) for i, item in enumerate(items)]
            is_plain = isinstance(value, list) and not any(hint for _, hint in encoded)
            hint = None if is_plain else {"sequence": type(value).__name__, "items": [hint for _, hint in encoded]}
            return [plain for plain, _ in encoded], hint
    return value, None


def decode(plain: Any, hint: Any, tensors: Mapping[str, Tensor]) -> Any:
    match hint:
        case None:
            return plain
        case "tensor":
            return tensors[plain]
        case "float":
            return float(plain)
        case "complex":
            return complex(plain)
        case "bytes":
            return bytes.fromhex(plain)
        case {"scalar": dtype}:
            return plain_dtype(dtype).type(decode(plain, hint.get("of"), tensors))
        case {"text": dtype}:
            return Tensor.of(np.array(decode(plain, hint.get("of"), tensors), plain_dtype(dtype)))
        case {"pairs": True}:
            return dict(decode(plain, hint.get("of"), tensors))
        case {"dict": hints}:
            return {key: decode(item, hints.get(key), tensors) for key, item in plain.items()}
        case {"sequence": kind, "items": hints}:
            return _SEQUENCES[kind](decode(*pair, tensors) for pair in zip(plain, hints, strict=True))
    raise ValueError(f"unknown type hint {hint!r}")


def _wrapped(hint: dict[str, Any], simpler: Any, name: str, tensors: dict[str, Tensor]) -> tuple[Any, Any]:
    plain, inner_hint = encode(simpler, name, tensors)
    return plain, hint | {"of": inner_hint} if inner_hint else hint
