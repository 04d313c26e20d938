"""Writing the nodes that the recording engine made as an ONNX file, with one weight in memory at a time.

The `onnx` package is not used: it would hold three copies of the weights, and importing it would make the export
of a default SAEHD take half as long again.
"""

import itertools
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ckpttool import __version__
from ckpttool.engines.recording.graph import BatchSize, Node, UnrecordableError, constant
from ckpttool.formats.onnx.tensors import type_code
from ckpttool.tensor import Tensor, raw_bytes

Encoded: TypeAlias = tuple[bytes | Tensor, ...]
"""A Protobuf message: its bytes in pieces, of which the tensors are not read yet."""

_IR_VERSION = 7  # the oldest that has the opsets 12 and 13
# The numbers of the fields, from onnx.proto.
_MESSAGES = {
    "Model": {"ir_version": 1, "producer_name": 2, "producer_version": 3, "graph": 7, "opset": 8, "metadata": 14},
    "Opset": {"version": 2},
    "Metadata": {"key": 1, "value": 2},
    "Graph": {"node": 1, "name": 2, "initializer": 5, "input": 11, "output": 12},
    "Node": {"input": 1, "output": 2, "name": 3, "op_type": 4, "attribute": 5},
    "Attribute": {"name": 1, "f": 2, "i": 3, "s": 4, "t": 5, "ints": 8, "type": 20},
    "Tensor": {"dims": 1, "data_type": 2, "name": 8, "raw_data": 9},
    "ValueInfo": {"name": 1, "type": 2},
    "Type": {"tensor_type": 1},
    "TensorType": {"elem_type": 1, "shape": 2},
    "Shape": {"dim": 1},
    "Dimension": {"dim_value": 1, "dim_param": 2},
}
_VARINT, _LENGTH_DELIMITED, _FIXED32 = 0, 2, 5


@dataclass(frozen=True)
class OnnxFile:
    """The content of an ONNX file.

    Attributes:
        inputs: The nodes of the inputs that the outputs depend on, by name.
        outputs: The nodes of the outputs, by name.
        pieces: The file from start to end.
    """

    inputs: dict[str, Node]
    outputs: dict[str, Node]
    pieces: Encoded

    @property
    def nbytes(self) -> int:
        return _length(self.pieces)

    def chunks(self) -> Iterator[bytes | memoryview]:
        """Yield the file's bytes. Only this reads the weights."""
        for piece in self.pieces:
            yield from map(raw_bytes, piece.chunks()) if isinstance(piece, Tensor) else [piece]


def onnx_file(
    inputs: Mapping[str, Node], outputs: Mapping[str, Any], title: str, opset: int, metadata: Mapping[str, str]
) -> OnnxFile:
    """Lay out the graph that computes `outputs`. An input that they do not depend on is left out.

    Args:
        inputs: The graph's inputs by name, in order.
        outputs: Its outputs, likewise.
        title: Its name.
        opset: 12 or 13.
        metadata: Text to store by key.

    Raises:
        InputError: If an output has the name of an input.
    """
    results = {name: constant(each) for name, each in outputs.items()}
    # A named output must be that of an operator, and of no other name.
    taken = {each.digest for each in inputs.values()}
    for name, node in results.items():
        if node.tensor or node.digest in taken:
            results[name] = node = Node("Identity", [node], node.shape, name=name)
        taken.add(node.digest)
    nodes = _in_order(results.values())
    needed = {name: node for name, node in inputs.items() if node.digest in nodes}
    if shared := needed.keys() & results.keys():
        raise UnrecordableError(f"has both an input and an output named {min(shared)!r}", "Rename the output.")

    names = _names(nodes.values(), needed | results)
    graph = _encode(
        "Graph",
        name=title,
        input=[_declaration(*each) for each in needed.items()],
        output=[_declaration(*each) for each in results.items()],
        node=[each for node in nodes.values() if node.inputs for each in _operators(node, names, opset)],
        initializer=[_tensor(node.tensor, names[digest]) for digest, node in nodes.items() if node.tensor],
    )
    model = _encode(
        "Model",
        ir_version=_IR_VERSION,
        producer_name="ckpt",
        producer_version=__version__,
        opset=_encode("Opset", version=opset),
        metadata=[_encode("Metadata", key=key, value=value) for key, value in metadata.items()],
        graph=graph,
    )
    return OnnxFile(needed, results, model)


def declared_shape(node: Node) -> list[int | str]:
    """Return a node's shape as a file declares it, with a name such as "N" for a size that is free."""
    return [repr(side) if isinstance(side, BatchSize) else side for side in node.shape]


def _in_order(outputs: Iterable[Node]) -> dict[int, Node]:
    """Return by digest the nodes that the outputs depend on, each after its inputs. Equal nodes become one."""
    found: dict[int, Node] = {}
    waiting = list(outputs)
    while waiting:
        if (node := waiting.pop()).serial not in found:
            found[node.serial] = node
            waiting += node.inputs
    return {found[serial].digest: found[serial] for serial in sorted(found)}


def _names(nodes: Iterable[Node], given: Mapping[str, Node]) -> dict[int, str]:
    """Return a unique name for each node, by digest. A weight keeps its own, unless it is stored twice."""
    names, taken = {node.digest: name for name, node in given.items()}, set(given)
    for number, node in enumerate(nodes):
        if node.digest not in names:
            name = node.attributes.get("name", f"{node.kind}_{number}")
            while name in taken:
                name += f"_{number}"
            names[node.digest] = name
            taken.add(name)
    return names


def _operators(node: Node, names: Mapping[int, str], opset: int) -> Iterator[Encoded]:
    """Yield the operator that computes a node, after any that only it needs."""
    name, inputs = names[node.digest], [names[each.digest] for each in node.inputs]
    attributes = {key: value for key, value in node.attributes.items() if key != "name"}
    if node.kind == "Cast":
        attributes["to"] = type_code(node.dtype)
    if node.kind == "ReduceSum" and opset >= 13:  # the one operator in use that differs between the two opsets
        inputs.append(f"{name}/axes")
        axes = _attribute("value", np.array(attributes.pop("axes"), np.int64))
        yield _encode("Node", output=inputs[-1], op_type="Constant", attribute=axes)
    outputs = [f"{name}/values", name] if node.kind == "TopK" else [name]  # its node stands for the positions
    encoded = [_attribute(*each) for each in attributes.items()]
    yield _encode("Node", input=inputs, output=outputs, name=name, op_type=node.kind, attribute=encoded)


def _attribute(name: str, value: Any) -> Encoded:
    match value:
        case float():
            return _encode("Attribute", name=name, type=1, f=value)
        case int() | np.integer():
            return _encode("Attribute", name=name, type=2, i=value)
        case str():
            return _encode("Attribute", name=name, type=3, s=value)
        case np.ndarray():
            return _encode("Attribute", name=name, type=4, t=_tensor(Tensor.of(value), name))
    return _encode("Attribute", name=name, type=7, ints=list(value))


def _tensor(tensor: Tensor, name: str) -> Encoded:
    return _encode("Tensor", dims=list(tensor.shape), data_type=type_code(tensor.dtype), name=name, raw_data=(tensor,))


def _declaration(name: str, node: Node) -> Encoded:
    sides = [
        _encode("Dimension", dim_param=side) if isinstance(side, str) else _encode("Dimension", dim_value=side)
        for side in declared_shape(node)
    ]
    tensor_type = _encode("TensorType", elem_type=type_code(node.dtype), shape=_encode("Shape", dim=sides))
    return _encode("ValueInfo", name=name, type=_encode("Type", tensor_type=tensor_type))


def _encode(message: str, /, **fields: Any) -> Encoded:
    """Encode a message. A field's value is a number, a string, `Encoded`, or a list of those if the field repeats."""
    pieces: list[Any] = []
    for field, values in fields.items():
        tag = _MESSAGES[message][field] << 3
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, str | tuple):
                content = (value.encode(),) if isinstance(value, str) else value
                pieces += _varint(tag | _LENGTH_DELIMITED) + _varint(_length(content)), *content
            elif isinstance(value, float):
                pieces.append(_varint(tag | _FIXED32) + struct.pack("<f", value))
            else:
                pieces.append(_varint(tag | _VARINT) + _varint(int(value) % 2**64))
    runs = itertools.groupby(pieces, type)
    return tuple(piece for kind, run in runs for piece in ([b"".join(run)] if kind is bytes else run))


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _length(pieces: Encoded) -> int:
    return sum(piece.nbytes if isinstance(piece, Tensor) else len(piece) for piece in pieces)
