"""The values of the recording engine: nodes of an ONNX graph, with the operators and the indexing of any value.

A node refers to its inputs and to nothing else, so whatever the outputs do not depend on never reaches the file.

Images are channel-last in `nn.ops`, and channel-first in ONNX's convolutions. So a convolution transposes its input
and its result. Two transposes in a row cancel, and the operations in between pass the transpose on to their result
(see `in_stored_order`). A network thus transposes its images only where they enter and leave.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, TypeAlias

import numpy as np
import xxhash

from ckpttool.engines.engine import as_array
from ckpttool.errors import InputError
from ckpttool.tensor import Array, DType, Tensor

TO_CHANNEL_FIRST, TO_CHANNEL_LAST = (0, 3, 1, 2), (0, 2, 3, 1)
_FAR = 2**62  # a bound of a slice that lies beyond any end
_TRANSPOSED_ROWS = 32

_serials = itertools.count()


class UnrecordableError(InputError):
    """A model does something that a graph with a free batch size cannot express."""

    def __init__(self, what: str, remedy: str) -> None:
        super().__init__(f"The model cannot be exported, because it {what}.", remedy=remedy)


def _refuse_fixed_batch(*_operands: Any) -> NoReturn:
    raise UnrecordableError(
        "depends on the number of samples, which an ONNX file leaves free",
        "Do not loop over the samples or cut the batch. `x.shape[0]` may be a size in a shape, or an operand.",
    )


@dataclass(frozen=True)
class BatchSize:
    """A whole multiple of the batch size N, which is known only when the graph runs.

    Attributes:
        source: An input of the graph, whose first axis has the size N.
        factor: The multiple.
    """

    source: "Node" = field(compare=False)
    factor: int = 1

    def __repr__(self) -> str:
        return "N" if self.factor == 1 else f"{self.factor}N"

    def __add__(self, other: Any) -> Any:
        if isinstance(other, BatchSize):
            return self._with_factor(self.factor + other.factor)
        return NotImplemented if isinstance(other, Node) else _refuse_fixed_batch() if other else self

    def __sub__(self, other: Any) -> Any:
        return self + other * -1

    def __mul__(self, other: Any) -> Any:
        return NotImplemented if isinstance(other, Node) else self._with_factor(self.factor * operator.index(other))

    def __floordiv__(self, other: "Size") -> "Size":
        quotient, rest = divmod(self.factor, other.factor if isinstance(other, BatchSize) else other)
        if rest:
            _refuse_fixed_batch()
        return quotient if isinstance(other, BatchSize) else self._with_factor(quotient)

    def _with_factor(self, factor: int) -> "Size":
        return replace(self, factor=factor) if factor else 0

    __radd__, __rmul__ = __add__, __mul__
    __index__ = __float__ = __rsub__ = __rfloordiv__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse_fixed_batch


Size: TypeAlias = Any
"""An int or a `BatchSize`."""


def _operator(kind: str, dtype: Any = None, *, reflected: bool = False) -> Callable[["Node", Any], "Node"]:
    return lambda x, y: elementwise(kind, *((y, x) if reflected else (x, y)), dtype=dtype)


class Node:
    """The one output of an ONNX operator, or an input or a constant of the graph.

    Attributes:
        kind: The operator's name, or "Input" or "Constant".
        inputs: The operator's inputs.
        shape: The output's shape.
        dtype: Its dtype. By default, that of the first input.
        attributes: The operator's attributes. Inputs and weights have a `name`.
        tensor: A constant's values.
        transpose_of: If this node only reorders the axes of another: that node, and the order.
        serial: Its number, which is higher than those of its inputs.
        digest: A hash of how it is computed. Two nodes with the same digest have the same value.
    """

    def __init__(
        self, kind: str, inputs: Sequence["Node"], shape: Sequence[Size], dtype: Any = None, **attributes: Any
    ) -> None:
        self.kind, self.inputs, self.attributes = kind, tuple(inputs), attributes
        self.shape: tuple[Size, ...] = tuple(side if isinstance(side, BatchSize) else int(side) for side in shape)
        self.dtype: DType = inputs[0].dtype if dtype is None else np.dtype(dtype)
        self.tensor: Tensor | None = None
        self.transpose_of: tuple[Node, tuple[int, ...]] | None = None
        self.serial = next(_serials)
        described = kind, [each.digest for each in inputs], self.shape, self.dtype, attributes
        self.digest: int = xxhash.xxh3_128_intdigest(repr(described).encode())

    def __repr__(self) -> str:
        return f"<recorded {self.dtype} value of the shape {self.shape}>"

    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __pow__, __rpow__ = _operator("Pow"), _operator("Pow", reflected=True)
    __and__ = __rand__ = _operator("And")
    __or__ = __ror__ = _operator("Or")
    __lt__, __le__ = _operator("Less", bool), _operator("LessOrEqual", bool)
    __gt__, __ge__ = _operator("Greater", bool), _operator("GreaterOrEqual", bool)
    __eq__ = _operator("Equal", bool)  # type: ignore[assignment]
    __array_ufunc__ = None  # makes NumPy leave `array * node` to the methods here

    def __ne__(self, other: Any) -> "Node":  # type: ignore[override]
        return ~elementwise("Equal", self, other, dtype=bool)

    def __neg__(self) -> "Node":
        return elementwise("Neg", self)

    def __invert__(self) -> "Node":
        return elementwise("Not", self)

    def __matmul__(self, other: Any) -> "Node":
        return matmul(self, other)

    def __getitem__(self, index: Any) -> "Node":
        items = list(index) if isinstance(index, tuple) else [index]
        if not any(item is ... for item in items):
            items.append(...)
        at = [item is ... for item in items].index(True)
        items[at : at + 1] = [slice(None)] * (len(self.shape) + 1 - sum(item is not None for item in items))
        x, shape = self, []
        axes = iter(range(len(self.shape)))
        for item in items:
            if item is None:
                shape.append(1)
            elif isinstance(item, slice):
                x = cut(x, axis := next(axes), item)
                shape.append(x.shape[axis])
            else:
                x = cut(x, next(axes), slice(position := operator.index(item), position + 1 or None))
        return reshape(x, shape)

    def __iter__(self) -> Iterator["Node"]:
        return (self[row] for row in range(self.shape[0]))

    def __array__(self, *_arguments: Any, **_options: Any) -> NoReturn:
        raise UnrecordableError(
            "uses a tensor's values in Python or NumPy", "Compute with `nn.ops`, and branch with `ops.where`."
        )

    __bool__ = __int__ = __float__ = __index__ = __array__


# Inputs and constants


def graph_input(name: str, shape: Sequence[int | None], dtype: Any = "float32") -> Node:
    """Return an input of the graph. If the first size is None, it is the batch size."""
    node = Node("Input", [], [0 if side is None else side for side in shape], dtype, name=name)
    node.shape = tuple(BatchSize(node) if side is None else side for side in shape)
    return node


def stored(tensor: Tensor, name: str, identity: object = None) -> Node:
    """Return a constant that is read only when the file is written. `identity` tells those of one name apart."""
    node = Node("Constant", [], tensor.shape, tensor.dtype, name=name, identity=identity)
    node.tensor = tensor
    return node


def constant(array: Any, dtype: Any = None) -> Node:
    """Return a node as it is, and anything else as a constant."""
    if isinstance(array, BatchSize):
        array, dtype = reshape(sizes([array]), []), dtype or "int32"
    if isinstance(array, Node):
        return array if dtype is None else cast(array, dtype)
    values = as_array(array, dtype)
    return stored(Tensor.of(values), "constant", xxhash.xxh3_128_intdigest(values.tobytes()))


def sizes(numbers: Sequence[Size]) -> Node:
    """Return sizes or positions as the int64 vector that ONNX's operators take."""
    if not any(isinstance(each, BatchSize) for each in numbers):
        return constant(list(numbers), "int64")
    source = next(each.source for each in numbers if isinstance(each, BatchSize))
    count = Node("Shape", [source], [len(source.shape)], "int64")[:1]
    factors = sizes([each.factor if isinstance(each, BatchSize) else 0 for each in numbers])
    return count * factors + sizes([0 if isinstance(each, BatchSize) else each for each in numbers])


def cast(x: Any, dtype: Any) -> Node:
    node, dtype = constant(x), np.dtype(dtype)
    if node.kind == "Cast" and node.inputs[0].dtype == dtype and np.can_cast(dtype, node.dtype):
        return node.inputs[0]  # such as a float16 weight, which the model reads as float32 and narrows again
    return node if node.dtype == dtype else elementwise("Cast", node, dtype=dtype)


# Shapes and the order of axes


def reshape(x: Any, shape: Sequence[Size]) -> Node:
    node, shape = constant(x), list(shape)
    if tuple(shape) == node.shape:
        return node
    total = math.prod(node.shape)
    if -1 in shape:
        return reshape(node, with_side(shape, shape.index(-1), total // (-1 * math.prod(shape))))
    if math.prod(shape) != total:
        if isinstance(total, BatchSize):
            _refuse_fixed_batch()
        raise ValueError(f"the shape {node.shape} cannot be changed to {tuple(shape)}")
    if total == 0:  # to Reshape, a 0 means the input's size
        return zeros(shape, node.dtype)
    return _reshaped(node, shape)


def _reshaped(x: Node, shape: Sequence[Size]) -> Node:
    """Return a new node with the elements of `x` in another shape."""
    if x.tensor:
        return stored(x.tensor.reshape(tuple(shape)), x.attributes["name"], x.digest)
    target = sizes([-1 if isinstance(side, BatchSize) else side for side in shape])
    return Node("Reshape", [x.inputs[0] if x.kind == "Reshape" else x, target], shape)


def zeros(shape: Sequence[Size], dtype: Any) -> Node:
    return Node("ConstantOfShape", [sizes(shape)], shape, dtype, value=np.zeros(1, dtype))


def transpose(x: Any, axes: Sequence[int]) -> Node:
    node = constant(x)
    node, before = node.transpose_of or (node, range(len(node.shape)))
    order = tuple(before[axis] for axis in axes)
    if sorted(order) != list(range(len(node.shape))):
        raise ValueError(f"{tuple(axes)} is no order of the axes of {node.shape}")
    if list(order) == sorted(order):
        return node
    shape = [node.shape[axis] for axis in order]
    long_axes = [axis for axis in order if node.shape[axis] != 1]
    if long_axes == sorted(long_axes) and shape.count(0) == 0 and sum(isinstance(s, BatchSize) for s in shape) < 2:
        result = _reshaped(node, shape)  # no element moves, as in an image of one channel
    elif node.tensor:
        result = stored(_transposed(node.tensor, order), node.attributes["name"], (node.digest, order))
    else:
        result = Node("Transpose", [node], shape, perm=order)
    result.transpose_of = node, order
    return result


def _transposed(tensor: Tensor, order: Sequence[int]) -> Tensor:
    def chunks() -> Iterator[Array]:
        view = tensor.read().transpose(order)
        for start in range(0, len(view), _TRANSPOSED_ROWS):
            # Gathered in the source's order first, the rows fit in the cache. That is up to three times as fast.
            yield view[start : start + _TRANSPOSED_ROWS].copy("K").ravel()

    return Tensor(tensor.dtype, tuple(tensor.shape[axis] for axis in order), chunks)


def in_stored_order(operation: Callable[[list[Node], Sequence[int]], Node], *operands: Any) -> Node:
    """Apply an operation that works in any order of axes, without moving images that are channel-first in the graph.

    Args:
        operation: Takes the operands, and for each of their original axes its position now. It keeps the rank.
        *operands: Values whose ranks may differ, as in broadcasting.
    """
    nodes = [constant(each) for each in operands]
    rank = max(len(node.shape) for node in nodes)
    if rank != 4 or not any(node.transpose_of and node.transpose_of[1] == TO_CHANNEL_LAST for node in nodes):
        return operation(nodes, range(rank))

    def channel_first(x: Node) -> Node:
        if len(x.shape) == 4:
            return transpose(x, TO_CHANNEL_FIRST)
        return channel_first(reshape(x, [1, *x.shape])) if x.shape else x

    return transpose(operation(list(map(channel_first, nodes)), TO_CHANNEL_LAST), TO_CHANNEL_LAST)


def with_side(shape: Sequence[Size], axis: int, side: Size) -> list[Size]:
    """Return a shape with another size along one axis."""
    changed = list(shape)
    changed[axis] = side
    return changed


def cut(x: Node, axis: int, part: slice) -> Node:
    """Return a slice of `x` along one axis."""
    length: Size
    side, step = x.shape[axis], part.step or 1
    start, stop = part.start or 0, side if part.stop is None else part.stop
    if (start, stop, step) == (0, side, 1):
        return x
    if not isinstance(side, BatchSize):
        start, stop, step = part.indices(side)
        length, stop = len(range(start, stop, step)), stop if stop >= 0 else -_FAR
    elif (part.start, part.stop, step) == (None, None, -1):
        start, stop, length = -1, -_FAR, side
    elif step != 1:
        _refuse_fixed_batch()
    elif (start, stop) in ((0, 1), (-1, side)):  # any batch has a first and a last sample
        stop, length = 1 if start == 0 else _FAR, 1
    elif not isinstance(length := stop - start, BatchSize):
        _refuse_fixed_batch()

    def record(nodes: list[Node], positions: Sequence[int]) -> Node:
        bounds = [sizes([each]) for each in (start, stop, positions[axis], step)]
        return Node("Slice", [*nodes, *bounds], with_side(nodes[0].shape, positions[axis], length))

    return in_stored_order(record, x)


# Arithmetic


def alike(*operands: Any) -> list[Node]:
    """Return operands as nodes of one dtype. Python's numbers take that of the others."""
    numbers = bool, int, float, BatchSize
    typed = [each for each in operands if not isinstance(each, numbers)]
    dtype = constant(typed[0] if typed else list(operands)).dtype
    nodes = [constant(each, dtype if isinstance(each, numbers) else None) for each in operands]
    has_fraction = any(isinstance(each, float) for each in operands) and dtype.kind in "iub"
    if has_fraction or any(node.dtype != dtype for node in nodes):
        raise TypeError(f"the operands have different dtypes: {', '.join(constant(x).dtype.name for x in operands)}")
    return nodes


def broadcast(*shapes: Sequence[Size]) -> list[Size]:
    """Return the shape to which all these shapes broadcast."""
    result: list[Size] = []
    for sides in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        if len(long_sides := set(sides) - {1}) > 1:
            raise ValueError(f"the shapes {' and '.join(str(tuple(shape)) for shape in shapes)} do not broadcast")
        result.insert(0, long_sides.pop() if long_sides else 1)
    return result


def elementwise(kind: str, *operands: Any, dtype: Any = None, **attributes: Any) -> Node:
    """Record an operator that broadcasts its operands, which share a dtype. `dtype` is the result's, if it differs."""
    return in_stored_order(
        lambda nodes, _: Node(kind, nodes, broadcast(*(node.shape for node in nodes)), dtype, **attributes),
        *alike(*operands),
    )


def matmul(a: Any, b: Any) -> Node:
    a, b = alike(a, b)
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"matrices of the shapes {a.shape} and {b.shape} cannot be multiplied")
    return Node("MatMul", [a, b], [*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]])
