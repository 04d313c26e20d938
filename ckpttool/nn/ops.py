"""The operations from which layers, losses and update rules are written. They run on any engine.

An operation takes `Value`s of the current engine, or NumPy arrays, and its floating-point operands share one dtype.
Images have the shape `(N, H, W, C)`. docs/layers.md lists the operators and the indexing that values also have.

Each primitive operation calls the function of the same name in the engine's `operations` module. The operations at the
end of this file are built from the primitive ones. Those that `__all__` leaves out serve ckpt's own models.
"""

import builtins
import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from ckpttool.engines import Value, current_engine
from ckpttool.tensor import Array, Shape

__all__ = [
    *("constant", "zeros", "zeros_like", "one_hot", "dtype_of", "cast", "to_numpy", "stop_gradient"),
    *("reshape", "transpose", "concat", "stack", "split", "pad", "repeat", "flip", "gather"),
    *("abs", "square", "sqrt", "rsqrt", "exp", "log", "sin", "cos", "floor", "is_finite"),
    *("tanh", "sigmoid", "softplus", "relu", "leaky_relu", "maximum", "minimum", "clip", "where"),
    *("sum", "mean", "max", "min", "argmax", "softmax", "log_softmax", "cross_entropy"),
    *("matmul", "conv2d", "depthwise_conv2d", "conv2d_transpose", "max_pool", "average_pool", "depth_to_space"),
]

Axes: TypeAlias = int | Sequence[int] | None
Margins: TypeAlias = Sequence[Sequence[int]]

_NO_PADDING = ((0, 0), (0, 0))


def _engine() -> Any:
    return current_engine().operations


# Making and converting values


def constant(array: Any, dtype: Any = None) -> Value:
    """Return an `array`, a list or a number as a value. Python's floats and ints get 32 bits, or this `dtype`."""
    return _engine().constant(array, dtype)


def zeros(shape: Shape, dtype: Any = "float32") -> Value:
    """Return zeros of this `shape` and `dtype`."""
    return _engine().zeros(shape, dtype)


def zeros_like(x: Value) -> Value:
    """Return zeros of the shape and dtype of `x`."""
    return _engine().zeros_like(x)


def dtype_of(x: Value) -> str:
    """Return the name of the dtype of `x`, such as "float32"."""
    return str(_engine().dtype_of(x))


def cast(x: Value, dtype: Any) -> Value:
    """Convert `x` to a `dtype`, given by name or as NumPy's. Floats are truncated to become integers."""
    return _engine().cast(x, dtype)


def to_numpy(x: Value) -> Array:
    """Return a copy of `x` as a NumPy array. This is for results: it does not work inside a training step."""
    return np.asarray(_engine().to_numpy(x))


def stop_gradient(x: Value) -> Value:
    """Return `x` as a constant, through which no gradient flows."""
    return _engine().stop_gradient(x)


def random_uniform(shape: Shape, seed: int, counter: Value) -> Value:
    """Draw float32 values from [0, 1) that depend only on the arguments and the engine. Models use `Randomness`."""
    return _engine().random_uniform(shape, seed, counter)


def random_normal(shape: Shape, seed: int, counter: Value) -> Value:
    """Like `random_uniform`, from the standard normal distribution."""
    return _engine().random_normal(shape, seed, counter)


# Rearranging


def reshape(x: Value, shape: Sequence[int]) -> Value:
    """Give the elements of `x`, in row-major order, another `shape`. One size may be -1, for whatever is left."""
    return _engine().reshape(x, shape)


def transpose(x: Value, axes: Sequence[int]) -> Value:
    """Reorder the axes of `x`: axis i of the result is axis `axes[i]`."""
    return _engine().transpose(x, axes)


def concat(values: Sequence[Value], axis: int) -> Value:
    """Join `values` along an existing `axis`."""
    return _engine().concat(values, axis)


def stack(values: Sequence[Value], axis: int = 0) -> Value:
    """Join `values` of one shape along a new `axis`."""
    return _engine().stack(values, axis)


def split(x: Value, pieces: int | Sequence[int], axis: int = 0) -> list[Value]:
    """Cut `x` along an `axis`. `pieces` is the number of equal pieces, or a list of their sizes."""
    return list(_engine().split(x, pieces, axis))


def pad(x: Value, margins: Margins) -> Value:
    """Surround `x` with zeros. `margins` has a pair for each axis: how many to add before, and how many after."""
    return _engine().pad(x, margins)


def repeat(x: Value, count: int, axis: int) -> Value:
    """Repeat each element of `x` `count` times along an `axis`: [1, 2] becomes [1, 1, 2, 2]."""
    return _engine().repeat(x, count, axis)


def flip(x: Value, axis: int) -> Value:
    """Reverse `x` along an `axis`."""
    return _engine().flip(x, axis)


def gather(x: Value, rows: Value) -> Value:
    """Return `x[rows]` for whole numbers `rows`, from 0. If `x` is a weight's value, its gradient is sparse."""
    return _engine().gather(x, rows)


def sum_into_rows(values: Value, rows: Value, count: int) -> Value:
    """Return `count` rows, each the sum of the `values` whose entry in `rows` names it."""
    return _engine().sum_into_rows(values, rows, count)


def depth_to_space(images: Value, factor: int) -> Value:
    """Enlarge `images` by a `factor` f, turning the f·f·C channels of each pixel into an f × f block, row by row."""
    return _engine().depth_to_space(images, factor)


# Element by element


def abs(x: Value) -> Value:
    """Return |`x`|."""
    return _engine().abs(x)


def square(x: Value) -> Value:
    """Return `x`·`x`."""
    return _engine().square(x)


def sqrt(x: Value) -> Value:
    """Return √`x`."""
    return _engine().sqrt(x)


def rsqrt(x: Value) -> Value:
    """Return 1 / √`x`."""
    return _engine().rsqrt(x)


def exp(x: Value) -> Value:
    """Return e to the power of `x`."""
    return _engine().exp(x)


def log(x: Value) -> Value:
    """Return the natural logarithm of `x`."""
    return _engine().log(x)


def sin(x: Value) -> Value:
    """Return the sine of `x`, which is in radians."""
    return _engine().sin(x)


def cos(x: Value) -> Value:
    """Return the cosine of `x`, which is in radians."""
    return _engine().cos(x)


def floor(x: Value) -> Value:
    """Round `x` down to a whole number of the same dtype."""
    return _engine().floor(x)


def tanh(x: Value) -> Value:
    """Return the hyperbolic tangent of `x`."""
    return _engine().tanh(x)


def sigmoid(x: Value) -> Value:
    """Return 1 / (1 + exp(−`x`))."""
    return _engine().sigmoid(x)


def softplus(x: Value) -> Value:
    """Return log(1 + exp(`x`)), without overflowing."""
    return _engine().softplus(x)


def relu(x: Value) -> Value:
    """Return max(`x`, 0)."""
    return _engine().relu(x)


def leaky_relu(x: Value, slope: float = 0.2) -> Value:
    """Return `x` where it is positive, and `slope`·`x` elsewhere."""
    return _engine().leaky_relu(x, slope)


def is_finite(x: Value) -> Value:
    """Return booleans that are false where `x` is NaN or infinite."""
    return _engine().is_finite(x)


def maximum(x: Value, y: Value) -> Value:
    """Return the larger of `x` and `y`. Where they are equal, `x` gets the gradient."""
    return _engine().maximum(x, y)


def minimum(x: Value, y: Value) -> Value:
    """Return the smaller of `x` and `y`. Where they are equal, `x` gets the gradient."""
    return _engine().minimum(x, y)


def clip(x: Value, low: float, high: float) -> Value:
    """Limit `x` to the range from `low` to `high`."""
    return _engine().clip(x, low, high)


def where(condition: Value, x: Value, y: Value) -> Value:
    """Return `x` where the boolean `condition` is true, and `y` elsewhere."""
    return _engine().where(condition, x, y)


# Along axes


def sum(x: Value, axes: Axes = None, *, keepdims: bool = False) -> Value:
    """Add `x` up over some `axes`, by default all. With `keepdims`, those axes stay, with the size 1."""
    return _engine().sum(x, axes, keepdims)


def mean(x: Value, axes: Axes = None, *, keepdims: bool = False) -> Value:
    """Average `x` over some `axes`, by default all. With `keepdims`, those axes stay, with the size 1."""
    return _engine().mean(x, axes, keepdims)


def max(x: Value, axes: Axes = None, *, keepdims: bool = False) -> Value:
    """Return the largest of `x` over some `axes`, by default all. With `keepdims`, those axes stay, with the size 1."""
    return _engine().max(x, axes, keepdims)


def moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """Return the mean and the variance of `x` over some `axes`. The variance divides by the count, not by one less."""
    average, variance = _engine().moments(x, axes)
    return average, variance


def argmax(x: Value) -> Value:
    """Return the position of the largest element along the last axis of `x`, as int64."""
    return _engine().argmax(x)


def argsort(x: Value) -> Value:
    """Return the positions, as int32, that sort the last axis of `x` in rising order. Equal elements keep theirs."""
    return _engine().argsort(x)


def softmax(x: Value) -> Value:
    """Turn the last axis of `x` from logits into probabilities."""
    return _engine().softmax(x)


def log_softmax(x: Value) -> Value:
    """Return the logarithm of `softmax(x)`, which stays finite where the probability would round to 0."""
    return _engine().log_softmax(x)


def cross_entropy(logits: Value, labels: Value) -> Value:
    """Return −log softmax(`logits`) at each of the `labels`, which are class numbers of any numeric dtype."""
    return _engine().cross_entropy(logits, labels)


# Products and convolutions


def matmul(a: Value, b: Value) -> Value:
    """Multiply the matrices in the last two axes of `a` and `b`. Any other axes are broadcast."""
    return _engine().matmul(a, b)


def add_bias(x: Value, bias: Value) -> Value:
    """Add the vector `bias` along the last axis of `x`."""
    return _engine().add_bias(x, bias)


def conv2d(images: Value, kernel: Value, stride: int = 1, padding: Margins = _NO_PADDING, dilation: int = 1) -> Value:
    """Convolve images, as the layer `Conv2D` describes.

    Args:
        images: Of the shape `(N, H, W, inputs)`.
        kernel: Of the shape `(rows, columns, inputs, outputs)`.
        stride: The step from one window to the next.
        padding: The zeros to add first: `((top, bottom), (left, right))`.
        dilation: The distance between the kernel's elements.
    """
    return _engine().conv2d(images, kernel, stride, padding, dilation)


def depthwise_conv2d(
    images: Value, kernel: Value, stride: int = 1, padding: Margins = _NO_PADDING, dilation: int = 1
) -> Value:
    """Convolve each channel of `images` separately. `stride`, `padding` and `dilation` are as in `conv2d`.

    The `kernel` has the shape `(rows, columns, C, m)`. Channel c gives the output channels c·m to c·m + m − 1.
    """
    return _engine().depthwise_conv2d(images, kernel, stride, padding, dilation)


def conv2d_transpose(images: Value, kernel: Value, stride: int = 2, padding: str = "SAME") -> Value:
    """Enlarge `images` by a transposed convolution. The layer `Conv2DTranspose` describes `stride` and `padding`.

    The `kernel` has the shape `(size, size, outputs, inputs)`.
    """
    size = kernel.shape[0]
    extra = {"SAME": 0, "VALID": builtins.max(size - stride, 0), "FULL": 2 - stride - size}[padding]
    sides = [side * stride + extra for side in images.shape[1:3]]
    return _engine().conv2d_transpose(images, kernel, stride, padding, sides)


# Built from the operations above


def one_hot(labels: Value, count: int) -> Value:
    """Turn each of the `labels`, which are class numbers, into `count` float32 values: 1 for its class, else 0."""
    return cast(cast(labels, "int32")[..., None] == constant(np.arange(count), "int32"), "float32")


def min(x: Value, axes: Axes = None, *, keepdims: bool = False) -> Value:
    """Return the least of `x` over some `axes`, by default all. With `keepdims`, those axes stay, with the size 1."""
    return -max(-x, axes, keepdims=keepdims)


def max_pool(images: Value, size: int = 2) -> Value:
    """Shrink `images` to the maximum of each `size` × `size` block. Rows and columns that are left over are dropped."""
    return max(_blocks(images, size), [2, 4])


def average_pool(images: Value, size: int = 2) -> Value:
    """Shrink `images` to the mean of each `size` × `size` block. Rows and columns that are left over are dropped."""
    return mean(_blocks(images, size), [2, 4])


def _blocks(images: Value, size: int) -> Value:
    _, height, width, channels = images.shape
    rows, columns = height // size, width // size
    return reshape(images[:, : rows * size, : columns * size], [-1, rows, size, columns, size, channels])


def flatten(images: Value) -> Value:
    """Flatten each of the `images` to a vector in channel-first order, which DeepFaceLab's dense layers expect."""
    return reshape(transpose(images, [0, 3, 1, 2]), [-1, math.prod(images.shape[1:])])


def unflatten(vectors: Value, side: int) -> Value:
    """Undo `flatten`: turn `vectors` into square images with this `side`."""
    channels = vectors.shape[1] // side**2
    return transpose(reshape(vectors, [-1, channels, side, side]), [0, 2, 3, 1])


def rms_normalize(x: Value, epsilon: float = 1e-6) -> Value:
    """Scale `x` to a mean square of 1 along its last axis. `epsilon` is added to the mean square first."""
    return x * rsqrt(mean(square(x), -1, keepdims=True) + epsilon)


def apply_jointly(function: Callable[[Value], Value], *batches: Value) -> list[Value]:
    """Return `function(batch)` for each of several batches of equal size. They go through one call, which is faster."""
    if not current_engine().joins_batches:
        return list(map(function, batches))
    return split(function(concat(batches, 0)), len(batches))


def apply_in_order(layers: Iterable[Callable[[Value], Value]], x: Value) -> Value:
    """Pass `x` through each of the layers in turn."""
    for layer in layers:
        x = layer(x)
    return x


def gaussian_blur(images: Value, sigma: float) -> Value:
    """Blur float32 `images` with the standard deviation `sigma`, in pixels. Pixels beyond the edges count as zero."""
    taps = builtins.max(3, int(4 * sigma)) | 1
    return _gaussian_filter(images, taps, sigma, padding=taps // 2)


def gaussian_windows(images: Value, taps: int, sigma: float) -> Value:
    """Return the Gaussian-weighted mean of every `taps` × `taps` window that lies wholly inside the image."""
    return _gaussian_filter(images, taps, sigma, padding=0)


def _gaussian_filter(images: Value, taps: int, sigma: float, padding: int) -> Value:
    """Filter along both axes, as two products with banded matrices.

    On a CPU this is much faster than a depthwise convolution, especially in the backward pass.
    """
    if not current_engine().has_exact_matmul:
        return _gaussian_convolution(images, taps, sigma, padding)
    _, height, width, _ = images.shape
    planes = transpose(images, [0, 3, 1, 2])
    planes = matmul(planes, _band_matrix(width, taps, sigma, padding).T)
    planes = matmul(_band_matrix(height, taps, sigma, padding), planes)
    return transpose(planes, [0, 2, 3, 1])


def _gaussian_convolution(images: Value, taps: int, sigma: float, padding: int) -> Value:
    """Filter by depthwise convolutions, which never use TF32. That is too coarse for the variances in DSSIM."""
    if images.shape[-1] == 1:  # for one channel, TensorFlow would switch to an ordinary convolution
        return _gaussian_convolution(repeat(images, 2, -1), taps, sigma, padding)[..., :1]
    line = np.repeat(_gaussian_kernel(taps, sigma).astype(np.float32)[:, None, None], images.shape[-1], 1)
    rows = depthwise_conv2d(images, constant(line[None]), padding=((0, 0), (padding, padding)))
    return depthwise_conv2d(rows, constant(line[:, None]), padding=((padding, padding), (0, 0)))


def _gaussian_kernel(taps: int, sigma: float) -> Array:
    kernel = np.exp(-((np.arange(taps) - (taps - 1) / 2) ** 2) / (2 * sigma**2))
    return np.asarray(kernel / kernel.sum())


@lru_cache(maxsize=32)
def _band_matrix(side: int, taps: int, sigma: float, padding: int) -> Array:
    """Return the matrix that filters a line of `side` values: each row is a shifted copy of the kernel."""
    rows = side + 2 * padding - taps + 1
    positions = np.arange(side) - np.arange(rows)[:, None] + padding
    inside = (positions >= 0) & (positions < taps)
    band = np.where(inside, _gaussian_kernel(taps, sigma)[positions.clip(0, taps - 1)], 0)
    band[band < 1e-20] = 0  # the tails of a wide window would produce denormal numbers, which are slow
    return band.astype(np.float32)
