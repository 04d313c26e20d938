"""The primitive operations of `nn.ops`, which documents them, in PyTorch.

Images are `(N, H, W, C)`. Permuted to PyTorch's `(N, C, H, W)` they are in its channels-last layout, without a copy.
"""

import builtins
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ckpttool import seeding
from ckpttool.engines import cpu_convolution
from ckpttool.engines.engine import Value, as_array
from ckpttool.engines.torch import winograd
from ckpttool.engines.torch.variables import HOST, current_scope, from_array, to_array, to_device, upload
from ckpttool.tensor import Array, Shape

# Making and converting values


def as_tensor(x: Value) -> Tensor:
    """Return a tensor as it is, and make one of anything else."""
    return x if isinstance(x, Tensor) else constant(x, None)


def constant(array: Any, dtype: Any) -> Tensor:
    tensor = from_array(as_array(array, None if dtype is None else _dtype_name(dtype)))
    return upload(tensor, _device_for(tensor.dtype))


def zeros(shape: Shape, dtype: Any) -> Tensor:
    return torch.zeros(tuple(shape), dtype=torch_dtype(dtype), device=_device_for(torch_dtype(dtype)))


def zeros_like(x: Value) -> Tensor:
    return torch.zeros_like(as_tensor(x))


def dtype_of(x: Value) -> str:
    return _dtype_name(x.dtype)


def cast(x: Value, dtype: Any) -> Tensor:
    if not isinstance(x, Tensor):
        return constant(x, dtype)
    wanted = torch_dtype(dtype)
    if current_scope().device.type == "mps" and torch.float64 in (wanted, x.dtype):
        return to_device(x.cpu().to(wanted), _device_for(wanted))
    return x.to(wanted)


def to_numpy(x: Value) -> Array:
    return to_array(as_tensor(x)).copy()


def stop_gradient(x: Value) -> Tensor:
    return as_tensor(x).detach()


def random_uniform(shape: Shape, seed: int, counter: Value) -> Tensor:
    return _draw(torch.rand, shape, seed, counter)


def random_normal(shape: Shape, seed: int, counter: Value) -> Tensor:
    return _draw(torch.randn, shape, seed, counter)


def _draw(draw: Callable[..., Tensor], shape: Shape, seed: int, counter: Value) -> Tensor:
    device = current_scope().device
    generator = (
        None if device.type == "meta" else torch.Generator(device).manual_seed(seeding.derive(seed, int(counter)))
    )
    return draw(tuple(shape), generator=generator, device=device)


def torch_dtype(dtype: Any) -> torch.dtype:
    found: torch.dtype = getattr(torch, _dtype_name(dtype))
    return found


def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else np.dtype(dtype).name


def _device_for(dtype: torch.dtype) -> torch.device:
    device = current_scope().device
    return HOST if device.type == "mps" and dtype == torch.float64 else device  # Apple's GPUs have no float64


# Rearranging


def reshape(x: Value, shape: Sequence[int]) -> Tensor:
    reshaped = as_tensor(x).reshape(tuple(shape))
    return _off_the_host(reshaped) if as_tensor(x).ndim == 0 and reshaped.ndim else reshaped


def transpose(x: Value, axes: Sequence[int]) -> Tensor:
    return as_tensor(x).permute(tuple(axes))


def concat(values: Sequence[Value], axis: int) -> Tensor:
    return torch.cat(list(map(as_tensor, values)), axis)


def stack(values: Sequence[Value], axis: int) -> Tensor:
    return torch.stack([_off_the_host(as_tensor(value)) for value in values], axis)


def split(x: Value, pieces: int | Sequence[int], axis: int) -> list[Tensor]:
    x = as_tensor(x)
    sizes = [x.shape[axis] // pieces] * pieces if isinstance(pieces, int) else list(pieces)
    return list(x.split_with_sizes(sizes, axis))


def pad(x: Value, margins: Sequence[Sequence[int]]) -> Tensor:
    return functional.pad(as_tensor(x), [side for pair in reversed(margins) for side in pair])


def repeat(x: Value, count: int, axis: int) -> Tensor:
    return as_tensor(x).repeat_interleave(count, axis)


def flip(x: Value, axis: int) -> Tensor:
    return as_tensor(x).flip(axis)


def gather(x: Value, rows: Value) -> Tensor:
    x, rows = as_tensor(x), as_tensor(rows).long()
    if x.requires_grad and x.is_leaf and not x.is_mps:  # Apple's GPUs lack the sparse operations
        return _GatherFromWeight.apply(x, rows)
    return _select_rows(x, rows)


def _select_rows(x: Tensor, rows: Tensor) -> Tensor:
    # Unlike `x[rows]`, this refuses a negative row, which a sparse gradient must not list.
    return x.index_select(0, rows.flatten()).reshape((*rows.shape, *x.shape[1:]))


class _GatherFromWeight(torch.autograd.Function):  # type: ignore[misc]
    """`gather` with a sparse gradient, from which an update rule can tell the rows that were used."""

    @staticmethod
    def forward(context: Any, weight: Tensor, rows: Tensor) -> Tensor:
        context.rows, context.shape = rows, weight.shape
        return _select_rows(weight, rows)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None]:
        values = upstream.reshape(context.rows.numel(), *context.shape[1:])
        return sparse_tensor(values, context.rows.flatten(), context.shape), None


def sparse_tensor(values: Tensor, rows: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.sparse_coo_tensor(rows[None], values, tuple(shape), check_invariants=False)


def listed_rows(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `values` and `rows` of a `sparse_tensor`. The public methods would first merge repeated rows."""
    return sparse._values(), sparse._indices()[0]


def sum_into_rows(values: Value, rows: Value, count: int) -> Tensor:
    values = as_tensor(values)
    return values.new_zeros(count, *values.shape[1:]).index_add_(0, as_tensor(rows), values)


def depth_to_space(images: Value, factor: int) -> Tensor:
    # `pixel_shuffle` would take the channels in another order.
    count, height, width, channels = images.shape
    blocks = as_tensor(images).reshape(count, height, width, factor, channels // factor)
    return blocks.transpose(2, 3).reshape(count, height * factor, width * factor, channels // factor**2)


def _off_the_host(x: Tensor) -> Tensor:
    """Move a scalar that was kept in main memory to the current device, for an operation that needs it there."""
    return x.to(_device_for(x.dtype))


# Element by element


def _elementwise(function: Callable[[Tensor], Tensor]) -> Callable[[Value], Tensor]:
    return lambda x: function(as_tensor(x))


abs = _elementwise(torch.abs)
square = _elementwise(lambda x: x * x)
sqrt = _elementwise(torch.sqrt)
rsqrt = _elementwise(torch.rsqrt)
exp = _elementwise(torch.exp)
log = _elementwise(torch.log)
sin = _elementwise(torch.sin)
cos = _elementwise(torch.cos)
floor = _elementwise(torch.floor)
tanh = _elementwise(torch.tanh)
sigmoid = _elementwise(torch.sigmoid)
softplus = _elementwise(functional.softplus)
is_finite = _elementwise(torch.isfinite)
relu = _elementwise(torch.relu)


def leaky_relu(x: Value, slope: float) -> Tensor:
    return functional.leaky_relu(as_tensor(x), slope)


def maximum(x: Value, y: Value) -> Tensor:
    x, y = _of_one_dtype(x, y)
    if x.requires_grad or y.requires_grad:  # where they are equal, torch.maximum would give each half the gradient
        return torch.where((x >= y) | x.isnan(), x, y)
    return torch.maximum(x, y)


def minimum(x: Value, y: Value) -> Tensor:
    x, y = _of_one_dtype(x, y)
    if x.requires_grad or y.requires_grad:
        return torch.where((x <= y) | x.isnan(), x, y)
    return torch.minimum(x, y)


def clip(x: Value, low: float, high: float) -> Tensor:
    return as_tensor(x).clamp(low, high)


def where(condition: Value, x: Value, y: Value) -> Tensor:
    return torch.where(as_tensor(condition), *_of_one_dtype(x, y))


def _of_one_dtype(x: Value, y: Value) -> tuple[Tensor, Tensor]:
    """Convert two operands to tensors. A Python number takes the dtype of the other."""
    if isinstance(x, int | float):
        y = as_tensor(y)
        return torch.tensor(x, dtype=y.dtype), y
    x = as_tensor(x)
    return x, torch.tensor(y, dtype=x.dtype) if isinstance(y, int | float) else as_tensor(y)


# Along axes


def _reduction(function: Callable[..., Tensor]) -> Callable[[Value, Any, bool], Tensor]:
    def reduce(x: Value, axes: Any, keepdims: bool) -> Tensor:
        x = as_tensor(x)
        axes = range(x.ndim) if axes is None else [axes] if isinstance(axes, int) else axes
        return function(x, tuple(axes), keepdims) if axes else x  # to PyTorch, no axes would mean all

    return reduce


sum = _reduction(lambda x, axes, keepdims: x.sum(axes, keepdims, dtype=x.dtype))  # integers would become int64
mean = _reduction(torch.mean)
max = _reduction(torch.amax)


def moments(x: Value, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    if not axes:
        return as_tensor(x), zeros_like(x)
    variance, average = torch.var_mean(as_tensor(x), tuple(axes), correction=0)
    return average, variance


def argmax(x: Value) -> Tensor:
    return as_tensor(x).argmax(-1)


def argsort(x: Value) -> Tensor:
    return as_tensor(x).argsort(stable=True).int()


def softmax(x: Value) -> Tensor:
    return as_tensor(x).softmax(-1)


def log_softmax(x: Value) -> Tensor:
    return as_tensor(x).log_softmax(-1)


def cross_entropy(logits: Value, labels: Value) -> Tensor:
    return -as_tensor(logits).log_softmax(-1).gather(-1, as_tensor(labels).long()[..., None])[..., 0]


# Products and convolutions


def matmul(a: Value, b: Value) -> Tensor:
    return as_tensor(a) @ as_tensor(b)


def add_bias(x: Value, bias: Value) -> Tensor:
    return as_tensor(x) + as_tensor(bias)


def conv2d(images: Value, kernel: Value, stride: int, padding: Sequence[Sequence[int]], dilation: int) -> Tensor:
    images, kernel = as_tensor(images), as_tensor(kernel)
    is_plain = stride == dilation == 1 and tuple(map(tuple, padding)) == ((1, 1), (1, 1))
    if is_plain and images.is_cpu and images.dtype == torch.float32 and cpu_convolution.suits(images, kernel):
        return cpu_convolution.convolve(sys.modules[__name__], winograd.multiply_tiles, images, kernel)
    return _convolve(images, kernel, stride, padding, dilation, groups=1)


def depthwise_conv2d(
    images: Value, kernel: Value, stride: int, padding: Sequence[Sequence[int]], dilation: int
) -> Tensor:
    height, width, channels, _ = kernel.shape
    return _convolve(images, as_tensor(kernel).reshape(height, width, 1, -1), stride, padding, dilation, channels)


def conv2d_transpose(images: Value, kernel: Value, stride: int, padding: str, sides: Sequence[int]) -> Tensor:
    size = kernel.shape[0]
    if size == 1 and stride > 1:  # avoids the oneDNN bug that `_convolve` describes
        gap = (0, stride - 1)
        spread = pad(matmul(images, kernel[0, 0].T)[:, :, None, :, None], [(0, 0), (0, 0), gap, (0, 0), gap, (0, 0)])
        return spread.flatten(3, 4).flatten(1, 2)[:, : sides[0], : sides[1]]
    planes, weight = as_tensor(images).permute(0, 3, 1, 2), _as_weight(as_tensor(kernel))
    whole = functional.conv_transpose2d(planes, weight, stride=stride, output_padding=builtins.max(stride - size, 0))
    start = {"SAME": builtins.max(size - stride, 0) // 2, "VALID": 0, "FULL": size - 1}[padding]
    return whole.permute(0, 2, 3, 1)[:, start : start + sides[0], start : start + sides[1]]


def _as_weight(kernel: Tensor) -> Tensor:
    weight = kernel.permute(3, 2, 0, 1)
    # PyTorch can mistake the layout of a single filter, and then fails in the gradient for one small image.
    return weight.contiguous() if len(weight) == 1 else weight


def _convolve(
    images: Value, kernel: Tensor, stride: int, padding: Sequence[Sequence[int]], dilation: int, groups: int
) -> Tensor:
    (top, bottom), (left, right) = padding
    images = as_tensor(images)
    if stride > 1 and kernel.shape[:2] == (1, 1):
        # With few channels, oneDNN's gradient for a strided 1 × 1 kernel writes beyond its buffer.
        images, top, left, stride = pad(images, [(0, 0), *padding, (0, 0)])[:, ::stride, ::stride], 0, 0, 1
    elif (top, left) != (bottom, right):
        images, top, left = pad(images, [(0, 0), *padding, (0, 0)]), 0, 0
    planes, weight = images.permute(0, 3, 1, 2), _as_weight(kernel)
    return functional.conv2d(planes, weight, None, stride, (top, left), dilation, groups).permute(0, 2, 3, 1)
