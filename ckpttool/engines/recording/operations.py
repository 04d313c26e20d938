"""The primitive operations of `nn.ops`, which documents them, as operators that ONNX has in its opsets 12 and 13."""

import builtins
import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ckpttool import seeding
from ckpttool.engines.engine import Value
from ckpttool.engines.recording.graph import (
    TO_CHANNEL_FIRST,
    TO_CHANNEL_LAST,
    Node,
    Size,
    alike,
    broadcast,
    cast,
    constant,
    cut,
    elementwise,
    in_stored_order,
    matmul,
    reshape,
    sizes,
    transpose,
    with_side,
    zeros,
)
from ckpttool.tensor import Array

_KERNEL_AXES = (3, 2, 0, 1)  # ONNX has the channels first in kernels too, and in the opposite order

# Making and converting values


def zeros_like(x: Value) -> Node:
    return in_stored_order(lambda nodes, _: zeros(nodes[0].shape, nodes[0].dtype), x)


def dtype_of(x: Value) -> str:
    return constant(x).dtype.name


def to_numpy(x: Value) -> Array:
    return np.asarray(x)  # a node refuses


def stop_gradient(x: Value) -> Node:
    return constant(x)


def _random(kind: str, shape: Sequence[Size], seed: int, counter: Value) -> Node:
    """Record a random draw. ONNX has no stateless generator, so each run of the graph draws new values."""
    key = seeding.derive(seed, constant(counter).digest) % 2**24  # the attribute is a float32
    return Node(kind, [zeros(shape, "float32")], shape, seed=float(key))


random_uniform = partial(_random, "RandomUniformLike")
random_normal = partial(_random, "RandomNormalLike")


# Rearranging


def concat(values: Sequence[Value], axis: int) -> Node:
    def record(nodes: list[Node], positions: Sequence[int]) -> Node:
        at = positions[axis]
        if len({tuple(with_side(node.shape, at, 0)) for node in nodes}) > 1:
            raise ValueError(f"the shapes {[constant(each).shape for each in values]} differ beside the axis {axis}")
        total = builtins.sum(node.shape[at] for node in nodes)
        return Node("Concat", nodes, with_side(nodes[0].shape, at, total), axis=at)

    return in_stored_order(record, *alike(*values))


def stack(values: Sequence[Value], axis: int) -> Node:
    nodes = alike(*values)
    axis %= len(nodes[0].shape) + 1
    return concat([node[(*[slice(None)] * axis, None)] for node in nodes], axis)


def split(x: Value, pieces: int | Sequence[int], axis: int) -> list[Node]:
    side = (x := constant(x)).shape[axis]
    ends = list(itertools.accumulate([side // pieces] * pieces if isinstance(pieces, int) else pieces, initial=0))
    if ends[-1] != side:
        raise ValueError(f"an axis of the size {side} cannot be split into {pieces}")
    return [cut(x, axis, slice(*bounds)) for bounds in itertools.pairwise(ends)]


def pad(x: Value, margins: Sequence[Sequence[int]]) -> Node:
    def record(nodes: list[Node], positions: Sequence[int]) -> Node:
        before, after = zip(*(margins[positions.index(at)] for at in range(len(margins))), strict=True)
        shape = [side + extra for side, extra in zip(nodes[0].shape, np.add(before, after).tolist(), strict=True)]
        return Node("Pad", [*nodes, sizes([*before, *after])], shape)

    return in_stored_order(record, x) if np.any(margins) else constant(x)


def repeat(x: Value, count: int, axis: int) -> Node:
    def record(nodes: list[Node], positions: Sequence[int]) -> Node:
        shape, after = nodes[0].shape, positions[axis] + 1
        copies = [*shape[:after], count, *shape[after:]]
        single = reshape(nodes[0], with_side(copies, after, 1))
        tiled = Node("Tile", [single, sizes(with_side([1] * len(copies), after, count))], copies)
        return reshape(tiled, with_side(shape, after - 1, shape[after - 1] * count))

    return in_stored_order(record, x)


def flip(x: Value, axis: int) -> Node:
    return cut(constant(x), axis, slice(None, None, -1))


def gather(x: Value, rows: Value) -> Node:
    x, rows = constant(x), cast(rows, "int64")
    return Node("Gather", [x, rows], [*rows.shape, *x.shape[1:]])


def sum_into_rows(values: Value, rows: Value, count: int) -> Node:
    values = constant(values)
    chosen = cast(constant(np.arange(count)[:, None], "int64") == cast(rows, "int64"), values.dtype)
    return reshape(matmul(chosen, reshape(values, [values.shape[0], -1])), [count, *values.shape[1:]])


def depth_to_space(images: Value, factor: int) -> Node:
    x = transpose(images, TO_CHANNEL_FIRST)
    count, channels, height, width = x.shape
    shape = count, channels // factor**2, height * factor, width * factor
    return transpose(Node("DepthToSpace", [x], shape, blocksize=factor, mode="DCR"), TO_CHANNEL_LAST)


# Element by element

abs = partial(elementwise, "Abs")
sqrt = partial(elementwise, "Sqrt")
exp = partial(elementwise, "Exp")
log = partial(elementwise, "Log")
sin = partial(elementwise, "Sin")
cos = partial(elementwise, "Cos")
floor = partial(elementwise, "Floor")
tanh = partial(elementwise, "Tanh")
sigmoid = partial(elementwise, "Sigmoid")
softplus = partial(elementwise, "Softplus")
relu = partial(elementwise, "Relu")
maximum = partial(elementwise, "Max")
minimum = partial(elementwise, "Min")


def square(x: Value) -> Node:
    return elementwise("Mul", x, x)


def rsqrt(x: Value) -> Node:
    return elementwise("Reciprocal", sqrt(x))


def leaky_relu(x: Value, slope: float) -> Node:
    return elementwise("LeakyRelu", x, alpha=float(slope))


def is_finite(x: Value) -> Node:
    return abs(x) < math.inf


def clip(x: Value, low: float, high: float) -> Node:
    return elementwise("Clip", x, low, high)


def where(condition: Value, x: Value, y: Value) -> Node:
    x, y = alike(x, y)
    if x.dtype == bool:  # ONNX Runtime has no Where for booleans
        return cast(where(condition, cast(x, "int32"), cast(y, "int32")), bool)
    return in_stored_order(
        lambda nodes, _: Node("Where", nodes, broadcast(*(node.shape for node in nodes)), x.dtype), condition, x, y
    )


# Along axes


def _reduce(kind: str, x: Value, axes: Any, keepdims: bool) -> Node:
    every = range(len((x := constant(x)).shape))
    chosen = list(every) if axes is None else [every[axis] for axis in np.atleast_1d(axes)]
    if not chosen:  # which ONNX would take for all
        return constant(x)

    def record(nodes: list[Node], positions: Sequence[int]) -> Node:
        reduced = sorted(positions[axis] for axis in chosen)
        return Node(kind, nodes, [1 if at in reduced else nodes[0].shape[at] for at in every], axes=reduced)

    result = in_stored_order(record, x)
    return result if keepdims else reshape(result, [x.shape[axis] for axis in every if axis not in chosen])


sum = partial(_reduce, "ReduceSum")
mean = partial(_reduce, "ReduceMean")
max = partial(_reduce, "ReduceMax")


def moments(x: Value, axes: Sequence[int]) -> tuple[Node, Node]:
    return mean(x, axes, False), mean(square(constant(x) - mean(x, axes, True)), axes, False)


def argmax(x: Value) -> Node:
    x = constant(x)
    return Node("ArgMax", [x], x.shape[:-1], "int64", axis=len(x.shape) - 1, keepdims=0)


def argsort(x: Value) -> Node:
    x = constant(x)
    return cast(Node("TopK", [x, sizes(x.shape[-1:])], x.shape, "int64", axis=-1, largest=0), "int32")


def _along_last_axis(kind: str, x: Value) -> Node:
    x = constant(x)
    return Node(kind, [x], x.shape, axis=len(x.shape) - 1)


softmax = partial(_along_last_axis, "Softmax")
log_softmax = partial(_along_last_axis, "LogSoftmax")


def cross_entropy(logits: Value, labels: Value) -> Node:
    logarithms, labels = log_softmax(logits), cast(labels, "int64")[..., None]
    return -Node("GatherElements", [logarithms, labels], labels.shape, axis=-1)[..., 0]


# Products and convolutions


def add_bias(x: Value, bias: Value) -> Node:
    x, bias = alike(x, bias)
    source, order = x.transpose_of or (x, None)
    if order == TO_CHANNEL_LAST and source.kind in ("Conv", "ConvTranspose") and len(source.inputs) == 2:
        # As a convolution's third input, the bias takes no pass over the image of its own.
        return transpose(Node(source.kind, [*source.inputs, bias], source.shape, **source.attributes), order)
    return elementwise("Add", x, bias)


def conv2d(
    images: Value, kernel: Value, stride: int, padding: Sequence[Sequence[int]], dilation: int, groups: int = 1
) -> Node:
    images, kernel = alike(images, kernel)
    *window, inputs, outputs = kernel.shape
    sides = [
        (side + before + after - (extent - 1) * dilation - 1) // stride + 1
        for side, extent, (before, after) in zip(images.shape[1:3], window, padding, strict=True)
    ]
    pads = [int(margins[end]) for end in (0, 1) for margins in padding]
    options = {"strides": [stride] * 2, "pads": pads, "dilations": [dilation] * 2, "group": groups}
    return _convolution("Conv", images, kernel, inputs * groups, [outputs, *sides], **options)


def depthwise_conv2d(
    images: Value, kernel: Value, stride: int, padding: Sequence[Sequence[int]], dilation: int
) -> Node:
    rows, columns, channels, _ = kernel.shape
    return conv2d(images, reshape(kernel, [rows, columns, 1, -1]), stride, padding, dilation, channels)


def conv2d_transpose(images: Value, kernel: Value, stride: int, padding: str, sides: Sequence[int]) -> Node:
    images, kernel = alike(images, kernel)
    size, _, outputs, inputs = kernel.shape
    # ONNX's pads are what is cut from the whole result. If the kernel is smaller than the stride, zeros are added.
    start = {"SAME": builtins.max(size - stride, 0) // 2, "VALID": 0, "FULL": size - 1}[padding]
    end = (images.shape[1] - 1) * stride + size - start - sides[0]
    pads, extra = [start] * 2 + [builtins.max(end, 0)] * 2, [builtins.max(-end, 0)] * 2
    options = {"strides": [stride] * 2, "pads": pads, "output_padding": extra}
    return _convolution("ConvTranspose", images, kernel, inputs, [outputs, *sides], **options)


def _convolution(kind: str, images: Node, kernel: Node, channels: int, shape: Sequence[int], **options: Any) -> Node:
    """Record a convolution that takes images with these `channels`, and gives each sample a channel-first `shape`."""
    if images.shape[3:] != (channels,):
        raise ValueError(f"a kernel of the shape {kernel.shape} does not fit images of the shape {images.shape}")
    operands = transpose(images, TO_CHANNEL_FIRST), transpose(kernel, _KERNEL_AXES)
    result = Node(kind, operands, [images.shape[0], *shape], kernel_shape=kernel.shape[:2], **options)
    return transpose(result, TO_CHANNEL_LAST)
