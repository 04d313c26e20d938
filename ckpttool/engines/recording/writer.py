"""Writing recorded nodes as an ONNX file, with one weight in memory at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ckpttool import __version__
from ckpttool.engines.recording.graph import BatchSize, Node, UnrecordableError, constant
from ckpttool.tensor import Tensor, raw_bytes

_IR_VERSION = 7  # the oldest that has the opsets 12 and 13


@dataclass(frozen=True)
class OnnxFile:
    """The content of an ONNX file.

    Attributes:
        inputs: The nodes of the inputs that the outputs depend on, by name.
        outputs: The nodes of the outputs, by name.
        pieces: The file from start to end: framing, and the tensors whose bytes lie in between.
    """

    inputs: dict[str, Node]
    outputs: dict[str, Node]
    pieces: list[bytes | Tensor]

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
    graph = helper.make_graph(
        [each for node in nodes.values() if node.inputs for each in _operators(node, names, opset)],
        title,
        [_declaration(*each) for each in needed.items()],
        [_declaration(*each) for each in results.items()],
    )
    model = onnx.ModelProto(ir_version=_IR_VERSION, producer_name="ckpt", producer_version=__version__)
    model.opset_import.append(helper.make_opsetid("", opset))
    helper.set_model_props(model, dict(metadata))

    # The library serializes only whole messages, which would take three copies of the weights. Protobuf lets a
    # message's fields come in any order, so those that hold the weights are appended by hand.
    content: list[bytes | Tensor] = [graph.SerializeToString()]
    for node in nodes.values():
        if node.tensor:
            header = onnx.TensorProto(name=names[node.digest], dims=node.shape, data_type=_type(node))
            data = _field(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, [node.tensor])
            content += _field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, [header.SerializeToString(), *data])
    return OnnxFile(needed, results, [model.SerializeToString(), *_field(onnx.ModelProto.GRAPH_FIELD_NUMBER, content)])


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


def _operators(node: Node, names: Mapping[int, str], opset: int) -> Iterator[onnx.NodeProto]:
    """Yield the operator that computes a node, after any that only it needs."""
    name, inputs = names[node.digest], [names[each.digest] for each in node.inputs]
    attributes = {
        key: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for key, value in node.attributes.items()
    }
    attributes["name"] = name
    if node.kind == "Cast":
        attributes["to"] = _type(node)
    if node.kind == "ReduceSum" and opset >= 13:  # the one operator in use that differs between the two opsets
        inputs.append(f"{name}/axes")
        yield helper.make_node("Constant", [], inputs[-1:], value_ints=attributes.pop("axes"))
    outputs = [f"{name}/values", name] if node.kind == "TopK" else [name]  # its node stands for the positions
    yield helper.make_node(node.kind, inputs, outputs, **attributes)


def _type(node: Node) -> int:
    return helper.np_dtype_to_tensor_dtype(node.dtype)


def _declaration(name: str, node: Node) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _type(node), declared_shape(node))


def _field(number: int, pieces: Sequence[bytes | Tensor]) -> list[bytes | Tensor]:
    """Return the pieces as a length-delimited field of a Protobuf message. `number` is below 16."""
    head, length = bytearray([number << 3 | 2]), _length(pieces)
    while length > 0x7F:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return [bytes([*head, length]), *pieces]


def _length(pieces: Sequence[bytes | Tensor]) -> int:
    return sum(piece.nbytes if isinstance(piece, Tensor) else len(piece) for piece in pieces)
