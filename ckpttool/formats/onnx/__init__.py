"""ONNX files, of which DeepFaceLive's `.dfm` is one: the graph's inputs and outputs, and its weights as lazy tensors.

The `onnx` package is not used to read them, since it holds a whole file in memory twice. The field numbers are those of
its `onnx.proto`. `tensors.py` reads one stored tensor, and `writer.py` writes the files of `ckpt export`.
"""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from ckpttool import limits
from ckpttool.checkpoint import Checkpoint, GraphValue, Omitted, Part, Signature
from ckpttool.errors import DamageCode, DamageError
from ckpttool.formats.bounds import NameCheck, Quota, require_at_most, require_depth, require_name, require_state
from ckpttool.formats.format import Format
from ckpttool.formats.onnx.tensors import TensorReader, type_name
from ckpttool.formats.protobuf import CutShortError, Message, Span
from ckpttool.formats.roles import WEIGHTS
from ckpttool.formats.signatures import is_onnx
from ckpttool.formats.source import Source
from ckpttool.tensor import Tensor

Proto: TypeAlias = Message[Span]

_PRODUCER, _PRODUCER_VERSION, _GRAPH, _OPSETS, _METADATA = 2, 3, 7, 8, 14  # of a model
_NODES, _INITIALIZERS, _INPUTS, _OUTPUTS, _SPARSE = 1, 5, 11, 12, 15  # of a graph
_NODE_INPUTS, _NODE_OUTPUTS, _OPERATOR, _ATTRIBUTES = 1, 2, 4, 5  # of a node
_ATTRIBUTE_NAME, _TENSOR, _SUBGRAPH = 1, 5, 6  # of an attribute
_TENSOR_NAME = 8

# DeepFaceLab's exports, by the names of their inputs and outputs.
_FACE_OUTPUTS = ("out_face_mask:0", "out_celeb_face:0", "out_celeb_face_mask:0")
_KINDS = {
    (("in_face:0",), _FACE_OUTPUTS): "SAEHD",
    (("in_face:0", "morph_value:0"), _FACE_OUTPUTS): "AMP",
    (("in_face:0",), ("out_mask:0",)): "XSeg",
}


def read_onnx(source: Source) -> Checkpoint:
    """Read a model's structure. Its tensors form one part, under the names that the graph gives them."""
    fields = Quota(limits.PROTOBUF_FIELDS, "fields")
    cut_short = DamageError(source.path, DamageCode.TRUNCATED, "the file is cut short")
    try:
        try:
            model = Message(Span.of(source), fields)
        except (CutShortError, IndexError) as error:
            raise cut_short from error
        if not (model.has(_GRAPH) and model.has(_OPSETS)):  # the file ends between two fields
            raise cut_short
        return _checkpoint(model, source)
    except (ValueError, IndexError) as error:
        raise DamageError(source.path, DamageCode.MALFORMED, f"the file is damaged: {error}") from error


def _checkpoint(model: Proto, source: Source) -> Checkpoint:
    graph = model.message(_GRAPH)
    checked = NameCheck()
    stored: dict[str, Tensor | Omitted] = {}
    for key, values in _weights(graph, TensorReader(source), "", ChainMap()):
        require_at_most(len(stored) + 1, limits.TENSORS, "tensors")
        if stored.setdefault(checked(key), values) is not values:
            raise ValueError(f"it holds the tensor {key} twice")
    metadata = _metadata(model)
    own = metadata if "ckpt_version" in metadata else {}
    # Old files list their weights among the inputs.
    inputs = tuple(value for value in map(_value, graph.messages(_INPUTS)) if value.name not in stored)
    outputs = tuple(map(_value, graph.messages(_OUTPUTS)))
    kind = _KINDS.get((tuple(value.name for value in inputs), tuple(value.name for value in outputs)))
    signature = Signature(
        inputs,
        outputs,
        kind=own.get("family", kind),
        resolution=_resolution(inputs) if kind else None,
        opset=next((each.number(2) for each in model.messages(_OPSETS) if each.text(1) in ("", "ai.onnx")), None),
        producer=f"{model.text(_PRODUCER)} {model.text(_PRODUCER_VERSION)}".strip() or None,
    )
    tensors = {key: values for key, values in stored.items() if isinstance(values, Tensor)}
    iteration = own.get("iteration", "")
    checkpoint = Checkpoint(
        {WEIGHTS: Part(WEIGHTS, tensors, path=source.path)},
        iteration=int(iteration) if iteration.isdecimal() and len(iteration) < 19 else None,
        metadata=metadata,
        omitted=tuple(replace(values, key=key) for key, values in stored.items() if isinstance(values, Omitted)),
        signature=signature,
    )
    require_state(checkpoint)
    return checkpoint


def _weights(
    graph: Proto, reader: TensorReader, scope: str, outer: ChainMap[str, None]
) -> Iterator[tuple[str, Tensor | Omitted]]:
    """Yield the weights of a graph and of the graphs in its branches and loops, and check that its nodes connect.

    `scope` goes in front of the keys. `outer` has the names that the graphs around this one define.
    """
    require_depth(len(outer.maps))
    defined = outer.new_child(dict.fromkeys(["", *(value.text(1) for value in graph.messages(_INPUTS))]))
    used = [value.text(1) for value in graph.messages(_OUTPUTS)]
    for tensor in graph.messages(_INITIALIZERS):
        defined[name := tensor.text(_TENSOR_NAME)] = None
        yield scope + name, reader.read(tensor, name)
    for sparse in graph.messages(_SPARSE):
        defined[name := sparse.message(1).text(_TENSOR_NAME)] = None
        yield scope + name, Omitted(name, "sparse", tuple(sparse.numbers(3)))
    subgraphs = []
    for node in graph.messages(_NODES):
        used += node.texts(_NODE_INPUTS)
        defined.update(dict.fromkeys(results := node.texts(_NODE_OUTPUTS)))
        name, is_constant = next(iter(results), ""), node.text(_OPERATOR) == "Constant"
        for attribute in node.messages(_ATTRIBUTES):
            if attribute.has(_SUBGRAPH):
                subgraphs.append((name, attribute))
            elif is_constant and attribute.has(_TENSOR):
                values = reader.read(attribute.message(_TENSOR), name)
                # Some exporters store weights in this way. Most such nodes only hold a shape or a factor.
                if isinstance(values, Tensor) and values.is_float and values.size > 1:
                    yield scope + name, values
    if missing := next((name for name in used if name not in defined), None):
        raise ValueError(f"its graph uses {missing}, which nothing in it defines")
    for name, attribute in subgraphs:
        require_name(inner_scope := f"{scope}{name}/{attribute.text(_ATTRIBUTE_NAME)}/")
        yield from _weights(attribute.message(_SUBGRAPH), reader, inner_scope, defined)


def _value(info: Proto) -> GraphValue:
    """Read a ValueInfoProto. What is not a tensor, such as a sequence, has neither a dtype nor a shape."""
    tensor = info.message(2).message(1)
    axes = tensor.message(2).messages(1)
    # A negative length, which reads as a huge one, is some exporters' way to leave an axis free.
    shape = tuple(axis.number(1) if axis.has(1) and axis.number(1) < 2**63 else axis.text(2) or None for axis in axes)
    require_at_most(len(shape), limits.RANK, "axes")
    dtype = type_name(code) if (code := tensor.number(1)) else None
    return GraphValue(info.text(1), dtype, shape if tensor.has(2) else None)


def _resolution(inputs: Sequence[GraphValue]) -> int | None:
    match inputs[0].shape:
        case _, int(height), width, _ if height == width:
            return height
    return None


def _metadata(model: Proto) -> dict[str, str]:
    """Return the model's metadata. A value may be long, such as a list of class names."""
    metadata, text = {}, Quota(limits.HEADER_BYTES, "bytes of metadata")
    for pair in model.messages(_METADATA):
        metadata[pair.text(1)] = ""
        for value in pair.strings(2):
            text.spend(len(value))
            metadata[pair.text(1)] = bytes(value).decode(errors="replace")
    return metadata


ONNX = Format(
    "onnx",
    description="an ONNX file",
    endings=(".onnx", ".dfm"),
    recognises=is_onnx,
    read=lambda files: read_onnx(files.source()),
)
