"""Turning the records of a PyTorch pickle into plain data with tensors in it.

The result is a nesting as in `ckpttool.nesting`, but with a `Tensor` or an `Omitted` in place of each reference.
"""

import re
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from ckpttool import nesting
from ckpttool.checkpoint import Omitted
from ckpttool.formats.bounds import MALFORMED, Quota, require_depth, require_name, require_shape, resolve_dtype
from ckpttool.formats.pickles.machine import Budget
from ckpttool.formats.pickles.objects import LongOldString, Name, Object, old_string
from ckpttool.formats.pickles.stand_ins import ArrayStandIn, Span, loaded, stand_ins
from ckpttool.formats.pytorch.dtypes import READABLE, element_bytes
from ckpttool.formats.pytorch.imports import DTYPE
from ckpttool.formats.pytorch.views import Storage, View
from ckpttool.nesting import Instance, bare, plain
from ckpttool.tensor import Shape, Tensor

_VALUES_PER_TENSOR = 10  # a tensor takes as much time and memory as that many plain values
_MODULE_FIELDS = ("_parameters", "_buffers", "_modules")
_OLD_TENSOR = re.compile(r"torch\.(cuda\.)?\w*Tensor")
_VARIABLES = ("torch.nn.parameter.Parameter", "torch.autograd.variable.Variable")
_PACKED_WEIGHTS = re.compile(r"__torch__\.torch\.classes\..*|torch\.(_C\.)?ScriptObject")
_PATH = re.compile(r"pathlib\..*Path")


@dataclass(frozen=True)
class ScriptClass:
    """The names of a TorchScript module's parameters and buffers. Early versions do not list the buffers."""

    parameters: Collection[str]
    buffers: Collection[str] | None


class Resolver:
    """Resolves the records of one pickle, and charges the result's size to `budget`.

    A shared value is unfolded wherever it appears. A reference to an enclosing value, such as a parent, becomes None.

    Attributes:
        script_classes: The module classes that a TorchScript file defines, by dotted name.
        storages: The storages that the tensors so far read from.
    """

    def __init__(self, budget: Budget, script_classes: Mapping[str, ScriptClass]) -> None:
        self.budget, self.script_classes = budget, script_classes
        self.storages: set[Storage] = set()
        self._stand_ins = stand_ins(budget.key)
        self._enclosing: set[int] = set()
        # An empty container takes one step to make, and far more memory than a number.
        self._containers = Quota(budget.steps.limit // 4, "containers and objects")

    def resolve(self, value: Any, depth: int = 0) -> Any:
        """Return the plain form of a value. A malformed one raises one of `MALFORMED`."""
        self.budget.values.spend()
        match value:
            case None | float():
                return value
            case int():
                self.budget.nbytes.spend(value.bit_length() // 8)
                return value
            case str() | bytes() | Span():
                self._charge(value.length if isinstance(value, Span) else len(value))
                return old_string(value.read()) if isinstance(value, LongOldString) else loaded(value)
            case Name(dotted):
                self._charge(len(dotted))
                self._containers.spend()
                match = DTYPE.fullmatch(dotted)
                return Instance(nesting.DTYPE, match[1]) if match else Instance("builtins.type", dotted)
            case Storage():
                return self._view(value, 0, (value.nbytes // element_bytes(value.dtype),), (1,))
        if id(value) in self._enclosing:
            return None
        require_depth(depth)
        self._containers.spend()
        self._enclosing.add(id(value))
        resolved = self._object(value, depth) if isinstance(value, Object) else self._container(value, depth)
        self._enclosing.remove(id(value))
        return resolved

    def _charge(self, length: int) -> None:
        self.budget.nbytes.spend(length)
        self.budget.text.spend(length)

    # Containers

    def _container(self, value: Any, depth: int) -> Any:
        if isinstance(value, dict):
            return self._dict(self._state_dict(value) if _is_module(value) else value.items(), depth)
        if isinstance(value, set):
            return {self._key(member, depth, at) for at, member in enumerate(value)}
        return type(value)([self.resolve(item, depth + 1) for item in value])

    def _dict(self, pairs: Iterable[tuple[Any, Any]], depth: int) -> dict[Any, Any]:
        entries: dict[Any, Any] = {}
        for position, (stored, item) in enumerate(pairs):
            key = self._key(stored, depth, position)
            while key in entries:  # different objects can have one plain value, as the members of two enums do
                key = f"{key}_{position}"
                self._charge(len(key))
            entries[key] = self.resolve(item, depth + 1)
        return entries

    def _key(self, key: Any, depth: int, position: int) -> Any:
        """Resolve a key. An object that has no plain value, such as a parameter, is replaced by its position."""
        resolved = plain(self.resolve(key, depth + 1))
        items = resolved if isinstance(resolved, tuple) else (resolved,)
        is_plain = all(item is None or isinstance(item, str | bytes | int | float | np.generic) for item in items)
        return self.budget.key(resolved) if is_plain else position

    def _pairs(self, mapping: Any) -> list[tuple[Any, Any]]:
        """Return the unresolved entries of a dict, or of an object that is like one."""
        if isinstance(mapping, dict):
            pairs = list(mapping.items())
        else:
            pairs = list(zip(mapping.entries[::2], mapping.entries[1::2], strict=True))
            match mapping.arguments:
                case [dict(given)]:
                    pairs[:0] = given.items()
                case [list(given)] if mapping.name == nesting.ORDERED_DICT:  # as Python 2 pickles it
                    pairs[:0] = ((key, item) for key, item in given)
        self.budget.steps.spend(len(pairs) // 8)
        return pairs

    # Objects

    def _object(self, record: Object, depth: int) -> Any:
        name = record.name
        if name.startswith(("torch._utils._rebuild_", "torch._tensor._rebuild_")):
            return self._rebuilt(name.partition("._rebuild_")[2], record.arguments, depth)
        if name.startswith("numpy.") and (array := self._numpy(record)) is not None:
            return Instance("numpy.ndarray", array) if isinstance(array, Tensor) else array
        match name, record.arguments, record.state:
            case nesting.ORDERED_DICT | nesting.COUNTER, _, state:
                attributes = plain(self.resolve(state, depth + 1)) if isinstance(state, dict) else {}
                if not all(type(key) is str for key in attributes):
                    raise ValueError("an attribute's name is not text")
                entries = self._dict(self._pairs(record), depth + 1)
                # These classes are written back as they were, so a tensor cannot move in among their entries.
                for key, tensor in ((key, each) for key, value in attributes.items() for each in _tensors_in(value)):
                    self._charge(len(key))
                    unique = f"{key}_{len(entries)}" if key in entries else key
                    entries.setdefault(unique, Omitted("", f"{tensor.dtype} in an attribute", tensor.shape))
                return Instance(name, entries, _without_tensors(attributes))
            case "builtins.set" | "builtins.frozenset", [] | [list() | tuple()], _:
                return {self._key(member, depth, at) for at, member in enumerate(chain(*record.arguments))}
            case "_codecs.encode", [text, "latin1"], _:
                return self.resolve(self._stand_ins[name](text, "latin1"))
            case "builtins.bytes" | "builtins.bytearray", arguments, _:
                data = self.resolve(arguments[0], depth + 1) if arguments else b""
                data = data.encode("latin-1") if isinstance(data, str) else data
                return Instance(name, data) if name == nesting.BYTEARRAY else data
            case "builtins.complex", [float(real), float(imaginary)], _:
                return complex(real, imaginary)
            case nesting.SIZE, [sides], _:
                return Instance(name, tuple(self.resolve(sides, depth + 1)))
            case nesting.DEVICE, [str(), int()] | [str()], _:
                return Instance(name, ":".join(map(str, self.resolve(record.arguments, depth + 1))))
            case _, [content, *_], _ if name.startswith("torch.jit._pickle."):  # these only tag a value with its type
                return self.resolve(content, depth + 1)
            # Before 0.4.1, tensors and parameters were pickled as objects of their classes.
            case _, _, [Storage(), _, _, _] if _OLD_TENSOR.fullmatch(name):
                return self._rebuilt("tensor", record.state, depth)
            case (_, _, [data, _, _, learns, _]) | (_, [data, learns], _) if name in _VARIABLES:
                return self._rebuilt("parameter", (data, learns), depth)
        self._charge(len(name))
        return self._foreign(record, depth)

    def _foreign(self, record: Object, depth: int) -> Any:
        """Return an object of any other class as its nearest plain value."""
        name, arguments, state = record.name, record.arguments, record.state
        if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict) and not state[0]:
            state = state[1]  # the class has __slots__
        if module := self._module(record):
            return Instance(name, self._dict(self._state_dict(module), depth + 1))
        if name.startswith("omegaconf.") and isinstance(state, dict) and state.keys() & {"_content", "_val"}:
            return self.resolve(state.get("_content", state.get("_val")), depth)
        if _PATH.fullmatch(name) and all(isinstance(step, str) for step in arguments):
            return Instance(name, re.sub(r"(?<=[/\\])/", "", "/".join(self.resolve(arguments, depth + 1))))
        if record.entries or name == "collections.defaultdict":
            entries = self._dict(self._pairs(record), depth + 1)
            return Instance(name, entries | self._attributes(state, entries, depth))
        if record.items:
            items, attributes = self.resolve(record.items, depth + 1), self._attributes(state, ["items"], depth)
            return Instance(name, {"items": items} | attributes if attributes else items)
        given: Any = arguments[0] if len(arguments) == 1 else arguments or {}
        content = self.resolve(state or given, depth + 1)
        if state and isinstance(content, dict) and any(_tensors_in(given := self.resolve(given, depth + 1))):
            content = {"arguments": given} | content
        return Instance(name, content)

    def _attributes(self, state: Any, taken: Container[Any], depth: int) -> dict[Any, Any]:
        """Return the attributes that a dict or a list of a foreign class has besides its items.

        Classes such as EasyDict repeat each item as an attribute, and keep their bookkeeping in private ones. So this
        leaves out the names in `taken`, and private attributes without tensors.
        """
        pairs = self._pairs(state) if isinstance(state, dict) else [("_state", state)]
        attributes = self._dict((pair for pair in pairs if pair[0] not in taken), depth + 1)
        return {key: item for key, item in attributes.items() if str(key)[:1] != "_" or any(_tensors_in(item))}

    def _numpy(self, record: Object) -> Any:
        """Return a NumPy array or scalar. For any other object, such as an array of objects, return None."""

        def built(value: Any) -> Any:
            if not isinstance(value, Object):
                return value
            arguments = list(map(built, value.arguments[:5]))
            if value.name.endswith("scalar"):
                arguments[1] = _as_bytes(arguments[1])
            self._charge(sum(len(each) for each in arguments if isinstance(each, str | bytes)))
            self.budget.values.spend()
            result = self._stand_ins[value.name](*arguments) if value.name.startswith(("numpy", "_codecs")) else None
            if isinstance(result, ArrayStandIn):
                version, shape, dtype, is_fortran, data = value.state
                result.set_state((version, shape, built(dtype), is_fortran, _as_bytes(built(data))))
                return result.tensor
            if value.state is not None:
                result.set_state(value.state)  # type: ignore[union-attr]
            return result

        with suppress(*MALFORMED):
            if isinstance(result := built(record), np.generic):
                self._charge(result.nbytes)
                return result.astype(result.dtype.newbyteorder("="))
            if isinstance(result, Tensor):
                self.budget.nbytes.spend(result.nbytes)
                is_readable = result.dtype.name in READABLE or result.dtype.kind in "SU"
                return result if is_readable else Omitted("", result.dtype.name, result.shape)
        return None

    # Whole modules

    def _module(self, record: Any) -> dict[str, Any] | None:
        """Return the attributes of an `nn.Module`, or the same for a TorchScript module. Otherwise return None."""
        if not (isinstance(record, Object) and isinstance(state := record.state, dict)):
            return None
        if (declared := self.script_classes.get(record.name)) is None:
            return state if _is_module(state) else None
        self.budget.steps.spend(len(state) // 8)
        objects = {key: item for key, item in state.items() if isinstance(item, Object)}
        tensors = {key: item for key, item in objects.items() if item.name.startswith("torch._utils._rebuild_")}
        buffers = tensors.keys() - declared.parameters if declared.buffers is None else declared.buffers
        return objects | {
            "_parameters": {key: item for key, item in tensors.items() if key in declared.parameters},
            "_buffers": {key: item for key, item in tensors.items() if key in buffers},
            "_modules": {key: item for key, item in objects.items() if item.name in self.script_classes},
        }

    def _state_dict(self, module: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        """Yield the unresolved entries of a module's `state_dict()`."""
        require_name(prefix)
        transient = set(self.resolve(module.get("_non_persistent_buffers_set")) or ())
        parameters, buffers, children = (self._pairs(module[each]) for each in _MODULE_FIELDS)
        # A quantized layer keeps its weights in an object of its own.
        packed = [each for each in self._pairs(module) if _PACKED_WEIGHTS.fullmatch(getattr(each[1], "name", ""))]
        for key, value in (*parameters, *(each for each in buffers if each[0] not in transient), *packed):
            if value is not None:
                is_parameter = isinstance(value, Object) and "._rebuild_parameter" in value.name
                yield prefix + key, value.arguments[0] if is_parameter else value
        for key, child in children:
            self.budget.values.spend()
            if child is None or id(child) in self._enclosing:
                continue
            if attributes := self._module(child):
                self._enclosing.add(id(child))
                yield from self._state_dict(attributes, f"{prefix}{key}.")
                self._enclosing.remove(id(child))
            else:
                yield prefix + key, child

    # Tensors

    def _rebuilt(self, kind: str, arguments: Any, depth: int) -> Any:
        """Return what the function `_rebuild_KIND` makes of its arguments."""
        match kind, arguments:
            case "tensor", [Storage(nbytes=0) as storage, _, (), ()]:  # before 0.4, only empty tensors had no axes
                return self._view(storage, 0, (0,), (1,))
            case "tensor" | "tensor_v2", [Storage() as storage, offset, shape, strides, *rest]:
                return self._view(storage, offset, shape, strides, None, *rest[2:3])
            case "tensor_v3", [Storage() as storage, offset, shape, strides, _, _, dtype, *rest]:
                return self._view(storage, offset, shape, strides, _torch_name(dtype), *rest[:1])
            case "parameter" | "parameter_with_state", [data, learns, *_]:
                return Instance(nesting.PARAMETER, self.resolve(data, depth + 1), {"requires_grad": learns is True})
            case "from_type" | "from_type_v2", [Name(function), _, tuple(inner), _]:
                return self.resolve(Object(function, inner), depth + 1)
            case "device_tensor_from_cpu_tensor" | "device_tensor_from_numpy" | "xla_tensor", [data, dtype, *_]:
                tensor, name = bare(self.resolve(data, depth + 1)), _torch_name(dtype)
                is_readable = isinstance(tensor, Tensor) and name in READABLE
                return tensor.astype(resolve_dtype(name)) if is_readable else Omitted("", name, tensor.shape)
            case "qtensor", [Storage(dtype=dtype), _, shape, *_]:
                return Omitted("", dtype, _sizes(shape))
            case "sparse_tensor" | "sparse_csr_tensor", [Object(arguments=[str(layout)]), tuple(data)]:
                shape = _sizes(data[2 if layout == "torch.sparse_coo" else 3], is_dense=False)
                return Omitted("", layout.removeprefix("torch."), shape)
            case "meta_tensor_no_storage", [dtype, shape, *_]:
                return Omitted("", f"{_torch_name(dtype)} without values", _sizes(shape))
            case "wrapper_subclass", [Name(subclass), _, shape, *_]:
                return Omitted("", subclass.rpartition(".")[2], _sizes(shape))
            case "nested_tensor", _:
                return Omitted("", "nested", ())
        raise ValueError(f"it makes a tensor in a way that ckpt does not know (_rebuild_{kind})")

    def _view(
        self, storage: Storage, offset: Any, shape: Any, strides: Any, dtype: str | None = None, flags: Any = None
    ) -> Tensor | Omitted:
        self.budget.values.spend(_VALUES_PER_TENSOR)
        shape, strides, dtype = _sizes(shape), _sizes(strides, is_dense=False), dtype or storage.dtype
        if dtype not in READABLE:
            return Omitted("", dtype, shape)
        if type(offset) is not int or offset < 0 or len(strides) != len(shape):
            raise ValueError("a tensor's offset or strides are not valid")
        strides = tuple(stride if side > 1 else 0 for side, stride in zip(shape, strides, strict=True))
        last = offset + sum((side - 1) * stride for side, stride in zip(shape, strides, strict=True))
        if all(shape) and (last + 1) * element_bytes(dtype) > storage.nbytes:
            raise ValueError(f"a tensor of the shape {shape} reaches outside its storage of {storage.nbytes:,} bytes")
        view = View(storage, resolve_dtype(dtype), offset, shape, strides)
        if flags and dtype != "bool":
            view = replace(view, is_conjugated=flags.get("conj") is True, is_negated=flags.get("neg") is True)
        if all(shape):
            self.storages.add(storage)
        return view.tensor()


def _is_module(attributes: dict[Any, Any]) -> bool:
    return all(isinstance(attributes.get(each), dict | Object) for each in _MODULE_FIELDS)


def _sizes(value: Any, *, is_dense: bool = True) -> Shape:
    """Return a shape or strides, from a tuple or a `torch.Size`. Only a dense shape is limited in its product."""
    sizes = value.arguments[0] if isinstance(value, Object) and value.name == nesting.SIZE else value
    if not isinstance(sizes, tuple | list):
        raise ValueError("a shape is not a list of sizes")
    require_shape(sizes, is_dense=is_dense)
    return tuple(sizes)


def _torch_name(constant: Name) -> str:
    return constant.dotted.removeprefix("torch.")


def _as_bytes(data: Any) -> Any:
    """Undo the decoding of a string of Python 2 that turns out to be an array's bytes."""
    return data.encode() if isinstance(data, str) else data


def _tensors_in(value: Any) -> Iterator[Tensor | Omitted]:
    match node := bare(value):
        case Tensor() | Omitted():
            yield node
        case dict() | list() | tuple():
            for item in node.values() if isinstance(node, dict) else node:
                yield from _tensors_in(item)


def _without_tensors(value: Any) -> Any:
    """Return plain data with None for each tensor. No reference can lead into the attributes of an `Instance`."""
    match value:
        case dict():
            return {key: _without_tensors(item) for key, item in value.items()}
        case list() | tuple():
            return type(value)(map(_without_tensors, value))
    return None if isinstance(value, Tensor | Omitted) else value
