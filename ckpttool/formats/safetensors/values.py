"""Encoding Python values as plain JSON, plus a parallel tree of hints that restores their exact types.

Other programs can read the options as ordinary JSON, while ckpt still gets NumPy scalars, tuples, bytes and arrays
back. The hint is None for a value that JSON represents exactly.
"""

import math
from typing import Any

import numpy as np

from ckpttool import limits
from ckpttool.formats.bounds import KeyCheck, Quota, plain_dtype, require_name, require_shape
from ckpttool.nesting import Instance, Reference, substitute
from ckpttool.tensor import Array, Tensor

_SEQUENCES = {"list": list, "tuple": tuple, "set": set}


def encode(value: Any, name: str, tensors: dict[str, Tensor]) -> tuple[Any, Any]:
    """Return a value's JSON form and its hint. Arrays are added to `tensors`, under names that start with `name`."""
    match value:
        case Tensor() | np.ndarray():
            tensor = value if isinstance(value, Tensor) else Tensor.of(value)
            if tensor.dtype.kind in "SU":  # safetensors holds no text
                hint: dict[str, Any] = {"text": tensor.dtype.str, "shape": tensor.shape}
                return _encode_as(hint, tensor.read().ravel().tolist(), name, tensors)
            tensors[name] = tensor
            return name, "tensor"
        case Reference():
            return [value.part, value.key], "reference"
        case Instance():
            attributes = {"attributes": encode(value.attributes, f"{name}/attributes", tensors)}
            hint = {"instance": value.type} | (attributes if value.attributes else {})
            return _encode_as(hint, value.value, name, tensors)
        case np.generic():
            return _encode_as({"scalar": value.dtype.str}, value.item(), name, tensors)
        case float() if not math.isfinite(value):
            return str(value), "float"
        case complex():
            return str(value), "complex"
        case bytes():
            return value.hex(), "bytes"
        case dict() if not all(type(key) is str for key in value):
            return _encode_as({"pairs": True}, [list(pair) for pair in value.items()], name, tensors)
        case dict():
            pairs = {key: encode(item, f"{name}/{i}", tensors) for i, (key, item) in enumerate(value.items())}
            hints = {key: hint for key, (_, hint) in pairs.items() if hint}
            return {key: plain for key, (plain, _) in pairs.items()}, {"dict": hints} if hints else None
        case list() | tuple() | set():
            items = sorted(value, key=repr) if isinstance(value, set) else value
            encoded = [encode(item, f"{name}/{i}", tensors) for i, item in enumerate(items)]
            is_plain = isinstance(value, list) and not any(hint for _, hint in encoded)
            sequence = {"sequence": type(value).__name__, "items": [hint for _, hint in encoded]}
            return [plain for plain, _ in encoded], None if is_plain else sequence
    return value, None


def _encode_as(hint: dict[str, Any], simpler: Any, name: str, tensors: dict[str, Tensor]) -> tuple[Any, Any]:
    """Encode a value by way of a `simpler` one, whose own hint is nested in `hint` under "of"."""
    plain, inner_hint = encode(simpler, name, tensors)
    return plain, hint | {"of": inner_hint} if inner_hint else hint


class Decoder:
    """The inverse of `encode`. Each of `tensors` may be referred to only once, and is then removed."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors
        self.text = Quota(limits.OPTION_VALUES + limits.EXTRA_VALUES, "bytes in arrays of text")
        self.check_key = KeyCheck()
        self.is_in_nesting = False

    def decode_nesting(self, plain: Any, hint: Any) -> Any:
        """Decode as `decode` does, and allow the references and instances that only a nesting may hold."""
        self.is_in_nesting = True
        nesting = self.decode(plain, hint)
        self.is_in_nesting = False
        return nesting

    def decode(self, plain: Any, hint: Any) -> Any:
        """Return the value for a JSON form and its hint."""
        match hint:
            case None:
                return plain
            case "tensor":
                return self.tensors.pop(plain)
            case "float":
                return float(plain)
            case "complex":
                return complex(plain) if self.is_in_nesting else np.complex128(complex(plain))
            case "reference" if self.is_in_nesting and all(isinstance(name, str | None) for name in plain):
                return Reference(*plain)
            case {"instance": str(name)} if self.is_in_nesting:
                require_name(name)
                attributes = self.decode(*hint["attributes"]) if "attributes" in hint else {}
                return Instance(name, self.decode(plain, hint.get("of")), dict(**_without_references(attributes)))
            case "bytes":
                return bytes.fromhex(plain)
            case {"scalar": dtype}:
                return self._array([self.decode(plain, hint.get("of"))], dtype)[0]
            case {"text": dtype, "shape": shape}:
                require_shape(shape)
                return Tensor.of(self._array(self.decode(plain, hint.get("of")), dtype).reshape(shape))
            case {"pairs": True}:
                return {self._key(key): item for key, item in self.decode(plain, hint.get("of"))}
            case {"dict": hints}:
                return {key: self.decode(item, hints.get(key)) for key, item in plain.items()}
            case {"sequence": kind, "items": hints}:
                items = (self.decode(*pair) for pair in zip(plain, hints, strict=True))
                return _SEQUENCES[kind](map(self._key, items) if kind == "set" else items)
        raise ValueError(f"unknown type hint {hint!r}")

    def _key(self, key: Any) -> Any:
        return self.check_key(_without_references(key))

    def _array(self, items: list[Any], code: str) -> Array:
        dtype = plain_dtype(code)
        if dtype.kind in "SU":  # NumPy pads each string to the type's length, or else to the longest one
            self.text.spend(len(items) * (dtype.itemsize or 4 * max(map(len, items), default=0)))
        if not all(isinstance(item, int | float | complex | str | bytes) for item in items):
            raise ValueError(f"a {dtype} holds something else")
        with np.errstate(over="ignore"):
            return np.array(items, dtype)


def _without_references(value: Any) -> Any:
    """Return a key or an instance's attributes unchanged, or raise ValueError if a reference is among them."""

    def refuse(_reference: Reference) -> None:
        raise ValueError("a key or an attribute refers to a tensor")

    substitute(value, refuse)
    return value
