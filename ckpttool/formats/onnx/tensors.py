"""One tensor of an ONNX file, whose values may be raw bytes, a list of numbers, or a range of another file."""

import math
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

import numpy as np

from ckpttool.checkpoint import Omitted
from ckpttool.errors import DamageCode, DamageError
from ckpttool.formats.bounds import Quota, expansion_quota, require_shape, resolve_dtype, within_limits
from ckpttool.formats.protobuf import Message, Span
from ckpttool.formats.source import Source, read_errors, real_path
from ckpttool.tensor import Array, DType, Shape, Tensor

_DIMS, _TYPE, _RAW, _EXTERNAL_DATA, _IS_EXTERNAL = 1, 2, 9, 13, 14
# Without raw bytes, a type's values are in one of these lists. The others are in the list of int32, floats as bits.
_FIXED_LISTS = {"float32": 4, "complex64": 4, "float64": 10}
_VARINT_LISTS, _INT32_LIST = {"int64": 7, "uint32": 11, "uint64": 11}, 5
_LONGEST_VARINT = 10

_TYPES = {
    **{1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool"},
    **{10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 14: "complex64", 16: "bfloat16"},
    **{17: "float8_e4m3fn", 18: "float8_e4m3fnuz", 19: "float8_e5m2", 20: "float8_e5m2fnuz", 24: "float8_e8m0fnu"},
}
_OMITTED_TYPES = {
    **{8: "string", 15: "complex128", 21: "uint4", 22: "int4", 23: "float4_e2m1fn", 25: "uint2", 26: "int2"},
    **{27: "float6_e2m3fn", 28: "float6_e3m2fn"},
}


def type_name(code: int) -> str:
    """Return NumPy's name for one of ONNX's types."""
    if name := _TYPES.get(code) or _OMITTED_TYPES.get(code):
        return name
    raise ValueError(f"a tensor has the unknown type {code}")


def type_code(dtype: DType) -> int:
    """Return ONNX's number for a dtype."""
    return {name: code for code, name in _TYPES.items()}[dtype.name]


class TensorReader:
    """Reads the tensors of one model, and finds the files of its external data."""

    def __init__(self, model: Source) -> None:
        self._model = model
        self._files: dict[str, Source] = {}
        self._quotas: dict[Path, Quota] = {}

    def read(self, message: Message[Span], name: str) -> Tensor | Omitted:
        """Return a TensorProto as a lazy tensor, or its description if safetensors cannot hold its type."""
        shape, code = tuple(message.numbers(_DIMS)), message.number(_TYPE)
        require_shape(shape)
        if code not in _TYPES:
            return Omitted(name, type_name(code), shape)
        dtype = resolve_dtype(_TYPES[code])
        nbytes = math.prod(shape) * dtype.itemsize
        if message.number(_IS_EXTERNAL):
            return self._external(message, name, dtype, shape)
        field = _RAW if message.has(_RAW) else _FIXED_LISTS.get(dtype.name)
        spans = message.strings(field or _VARINT_LISTS.get(dtype.name, _INT32_LIST))
        offset, length = (spans[-1].offset, spans[-1].length) if spans else (0, 0)
        if field and length == nbytes:
            return self._model.tensor(offset, dtype, shape)
        if not field and math.prod(shape) <= length <= _LONGEST_VARINT * math.prod(shape):
            return Tensor(dtype, shape, lambda: self._varints(offset, length, name, dtype, shape))
        raise _misfit(name, shape)

    def _varints(self, offset: int, length: int, name: str, dtype: DType, shape: Shape) -> Iterator[Array]:
        """Yield a packed list of variable-length integers, whose low bits are the values."""
        rest, missing = np.empty(0, np.uint8), math.prod(shape)
        with within_limits(self._model):
            for chunk in self._model.chunks(offset, length):
                data = np.concatenate([rest, chunk])
                edges = np.append(0, np.flatnonzero(data < 0x80) + 1)
                rest, widths, missing = data[edges[-1] :], np.diff(edges), missing - (edges.size - 1)
                if missing < 0 or max(rest.size, widths.max(initial=0)) > _LONGEST_VARINT:
                    raise _misfit(name, shape)
                if widths.size:
                    shifts = 7 * (np.arange(edges[-1]) - np.repeat(edges[:-1], widths))
                    digits = (data[: edges[-1]] & 0x7F).astype(np.uint64) << shifts.astype(np.uint64)
                    yield np.bitwise_or.reduceat(digits, edges[:-1]).astype(f"u{dtype.itemsize}").view(dtype)
            if missing or rest.size:
                raise _misfit(name, shape)

    def _external(self, message: Message[Span], name: str, dtype: DType, shape: Shape) -> Tensor:
        entries = {pair.text(1): pair.text(2) for pair in message.messages(_EXTERNAL_DATA)}
        if (location := entries.get("location", "")) not in self._files:
            self._files[location] = self._data_file(location)
        file, offset = self._files[location], int(entries.get("offset", 0))
        tensor = file.tensor(offset, dtype, shape)
        if offset < 0 or int(entries.get("length", tensor.nbytes)) != tensor.nbytes:
            raise _misfit(name, shape)
        if offset + tensor.nbytes > file.size:
            raise DamageError(file.path, DamageCode.TRUNCATED, "the file is cut short")
        # Tensors may share their bytes, which must not let a small file pass for a huge model.
        self._quotas.setdefault(file.path, expansion_quota(file.size)).spend(tensor.nbytes)
        return tensor

    def _data_file(self, location: str) -> Source:
        """Return the file that a tensor names, which must be in the model's folder or below it."""
        model, relative = self._model.path, PureWindowsPath(location)
        # On Windows, joining a component such as C:x to a path replaces that path.
        if not relative.parts or any(step == ".." or PureWindowsPath(step).anchor for step in relative.parts):
            raise _leads_outside(model, location)
        path = model.parent.joinpath(*relative.parts)
        with read_errors(path):
            # In Hugging Face's cache, both files are links into one other folder.
            target = real_path(path)
            if not target.is_relative_to(real_path(model.parent)) and target.parent != real_path(model).parent:
                raise _leads_outside(model, location)
            if not path.is_file():
                cause = f"the file is missing, and with it weights of {model.name}"
                raise DamageError(path, DamageCode.NOT_A_CHECKPOINT, cause, "Copy or download it into the same folder.")
        return Source.at(path)


def _misfit(name: str, shape: Shape) -> ValueError:
    return ValueError(f"{name} claims the shape {shape}, which its values do not match")


def _leads_outside(model: Path, location: str) -> DamageError:
    cause = f"its external data {location!r} leads outside its folder"
    return DamageError(model, DamageCode.MALFORMED, cause, "Do not run this model. Export or download it again.")
