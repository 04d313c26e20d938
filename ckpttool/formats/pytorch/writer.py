"""Writing PyTorch's zip form as a stream, using only what `torch.load(weights_only=True)` accepts."""

import io
import logging
import math
import re
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from ckpttool import nesting
from ckpttool.checkpoint import Checkpoint, distinct_bytes
from ckpttool.errors import InputError
from ckpttool.formats.bounds import require_expansion, require_state, require_tensor_names, too_large_to_write
from ckpttool.formats.pickles.writer import Call, Global, Persistent, write_pickle
from ckpttool.formats.pytorch.dtypes import OMITTED_STORAGES, READABLE, STORAGES, UNTYPED
from ckpttool.formats.pytorch.files import budget_for
from ckpttool.formats.pytorch.model_state import object_to_store
from ckpttool.formats.source import Content, Sink
from ckpttool.formats.zips.writer import write_zip
from ckpttool.nesting import Instance
from ckpttool.tensor import Tensor, raw_bytes
from ckpttool.text import some_of

log = logging.getLogger(__name__)

_DTYPES = {*READABLE, *OMITTED_STORAGES, "complex32"}
_DEVICE = re.compile(r"(cpu|cuda|meta|mps|xpu|xla|hpu|mtia)(:(0|[1-9][0-9]?))?")
_ORDERED_DICT = Global("collections", "OrderedDict")
_PROTOCOL = 2
_INTEGER_BITS = 255 * 8 - 1  # `weights_only` lacks the opcode for longer ones


def write_pytorch(checkpoint: Checkpoint, path: Path) -> dict[str, Content]:
    """Return the file that holds a checkpoint, and log a notice if any objects in it become plain values.

    Raises:
        InputError: PyTorch lacks a tensor's dtype, or ckpt could not read the file back.
    """
    pickler, pickled = _Pickler(path), io.BytesIO()
    nbytes = distinct_bytes(checkpoint.parts.values())
    try:
        require_state(checkpoint)
        require_expansion(checkpoint.nbytes, nbytes)
        require_tensor_names([key for part in checkpoint.parts.values() for key in part.tensors])
    except ValueError as error:
        raise too_large_to_write(error) from error
    recipe = pickler.recipe(object_to_store(checkpoint))
    write_pickle(recipe, cast(Sink, pickled), protocol=_PROTOCOL, budget=budget_for(nbytes))
    if pickler.simplified:
        changes = some_of([f"{old} as {new}" for old, new in sorted(pickler.simplified.items())], 10)
        message = "Objects that torch.load(weights_only=True) refuses are written as plain data: %s."
        log.warning(message, changes, extra={"once": True})
    return {"": partial(_write_archive, pickled.getvalue(), pickler.storages)}


def simplified_classes(checkpoint: Checkpoint, path: Path) -> list[str]:
    """Return the classes whose objects `write_pytorch` would write as plain values."""
    pickler = _Pickler(path)
    pickler.recipe(object_to_store(checkpoint))
    return sorted(pickler.simplified)


def _write_archive(pickled: bytes, storages: list[Tensor], sink: Sink) -> None:
    def data(tensor: Tensor) -> Iterator[memoryview]:
        yield from map(raw_bytes, tensor.chunks())

    files: dict[str, Iterable[bytes | memoryview]] = {"data.pkl": [pickled], "byteorder": [b"little"]}
    files |= {f"data/{key}": data(tensor) for key, tensor in enumerate(storages)} | {"version": [b"3\n"]}
    write_zip({f"archive/{name}": pieces for name, pieces in files.items()}, sink)


class _Pickler:
    """Turns an object into the plain data and calls with which PyTorch rebuilds it.

    Attributes:
        storages: The tensors whose bytes go beside the pickle. Tied tensors share one.
        simplified: The name of each class that could not be kept, with what its objects have become.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.storages: list[Tensor] = []
        self.simplified: dict[str, str] = {}
        self._key_of_tie: dict[Hashable, int] = {}

    def recipe(self, value: Any) -> Any:
        """Return `value` in the terms of `write_pickle`."""
        match value:
            case Tensor() if value.dtype.kind in "SU":
                return self.recipe(value.read().tolist())
            case Tensor():
                return self._tensor(value)
            case np.ndarray():
                return self.recipe(Tensor.of(value))
            case np.generic():
                return self._simpler(f"numpy.{type(value).__name__}", value.item())
            case Instance():
                return self._instance(value)
            case dict():
                return {self.recipe(key): self.recipe(item) for key, item in value.items()}
            case list() | tuple():
                return type(value)(map(self.recipe, value))
            case set():
                return Call(Global("builtins", "set"), (self.recipe(sorted(value, key=repr)),))
            case bytes():
                return Call(Global("_codecs", "encode"), (value.decode("latin1"), "latin1"))
            case complex():
                return Call(Global("builtins", "complex"), (value.real, value.imag))
            case int() if value.bit_length() > _INTEGER_BITS:
                return self._simpler(f"int of over {_INTEGER_BITS} bits", str(value))
        return value

    def _instance(self, instance: Instance) -> Any:
        # The names and values come from a file. Only what is listed here may become an import or a call.
        match instance.type, instance.value:
            case nesting.ORDERED_DICT, dict(items):
                return Call(_ORDERED_DICT, (), self.recipe(items), self.recipe(instance.attributes))
            case nesting.COUNTER, dict(items):
                return Call(Global("collections", "Counter"), (self.recipe(items),))
            case nesting.BYTEARRAY, bytes(data):
                return Call(Global("builtins", "bytearray"), (self.recipe(data),))
            case nesting.SIZE, tuple(sides) if all(type(side) is int and abs(side) < 2**63 for side in sides):
                return Call(Global("torch", "Size"), (sides,))
            case nesting.DEVICE, str(name) if _DEVICE.fullmatch(name):
                return Call(Global("torch", "device"), (name,))
            case nesting.DTYPE, str(name) if name in _DTYPES:
                return Global("torch", name)
            case nesting.PARAMETER, Tensor() as tensor:
                can_learn = tensor.is_float or tensor.dtype.kind == "c"
                learns = can_learn and instance.attributes.get("requires_grad") is True
                arguments = (self.recipe(tensor), learns, Call(_ORDERED_DICT))
                return Call(Global("torch._utils", "_rebuild_parameter"), arguments)
        return self._simpler(instance.type, instance.value)

    def _simpler(self, type_name: str, value: Any) -> Any:
        plain = nesting.bare(value)
        is_text = isinstance(plain, Tensor) and plain.dtype.kind in "SU"
        self.simplified[type_name] = "text" if is_text else type(plain).__name__.removesuffix("Type")
        return self.recipe(value)

    def _tensor(self, tensor: Tensor) -> Call:
        dtype, key = tensor.dtype.name, len(self.storages)
        if tensor.tie is not None:
            key = self._key_of_tie.setdefault(tensor.tie, key)
        if key == len(self.storages):
            self.storages.append(tensor)
        shape = tuple(map(int, tensor.shape))
        strides = tuple(math.prod(side or 1 for side in shape[axis + 1 :]) for axis in range(len(shape)))
        view = (0, shape, strides, False, Call(_ORDERED_DICT))  # the last two are requires_grad and the hooks
        if dtype in STORAGES:
            storage = Persistent(("storage", Global("torch", STORAGES[dtype]), str(key), "cpu", int(tensor.size)))
            return Call(Global("torch._utils", "_rebuild_tensor_v2"), (storage, *view))
        if dtype in UNTYPED:
            untyped = Global("torch.storage", "UntypedStorage")
            storage = Persistent(("storage", untyped, str(key), "cpu", int(tensor.nbytes)))
            return Call(Global("torch._utils", "_rebuild_tensor_v3"), (storage, *view, Global("torch", dtype)))
        raise InputError(
            f"{self.path}: ckpt cannot write {dtype} for PyTorch. "
            "Cast such tensors with `convert --dtype`, or leave them out with --exclude."
        )
