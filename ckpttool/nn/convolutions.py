"""Convolution layers and `BlurPool`, for images of the shape `(N, H, W, C)`."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias, Unpack

import numpy as np

from ckpttool.engines import Value
from ckpttool.nn import initializers, modes, ops
from ckpttool.nn.axes import Channels
from ckpttool.nn.initializers import Initializer
from ckpttool.nn.layers import SIZE, SIZE_OR_ZERO, KernelLayer, KernelOptions, as_channels
from ckpttool.nn.module import Module
from ckpttool.options import exact_choice, integer, strict, validate

Padding: TypeAlias = str | int | Sequence[Sequence[int]]


class _Convolution(KernelLayer):
    """A layer with a square kernel of the shape `(kernel_size, kernel_size, *channel_axes)`."""

    def __init__(
        self,
        in_ch: int,
        out_ch: int,
        kernel_size: int,
        strides: int,
        channel_axes: tuple[int, int],
        **options: Unpack[KernelOptions],
    ) -> None:
        self.kernel_size = size = validate("kernel_size", kernel_size, SIZE)
        self.strides = validate("strides", strides, SIZE)
        self.out_ch = out_ch
        gain = 1 if size == 1 else math.sqrt(2)
        super().__init__((size, size, *channel_axes), out_ch, gain / math.sqrt(size**2 * in_ch), **options)

    def forward(self, x: Value) -> Value:
        return self._add_bias(self._apply_kernel(self._convolve, x))

    def _convolve(self, x: Value, kernel: Value) -> Value:
        raise NotImplementedError


class Conv2D(_Convolution):
    """A 2-D convolution, from `(N, H, W, in_ch)` to `(N, H', W', out_ch)`.

        y[i, j] = Σ x[s·i + d·a, s·j + d·b] @ weight[a, b] + bias

    Here x is the padded input, s the stride and d the dilation, and a and b run over the kernel. `weight` has the shape
    `(kernel_size, kernel_size, in_ch, out_ch)`.

    Args:
        in_ch: The number of input channels.
        out_ch: The number of output channels.
        kernel_size: The side of the square kernel.
        strides: The step from one window to the next, on both axes.
        padding: The zeros to add: "SAME", "VALID" for none, a count for all sides, or `[[top, bottom], [left, right]]`.
            "SAME" adds half the dilated kernel's side, rounded down, on all four sides. That is DeepFaceLab's rule.
            TensorFlow's rule of that name places the windows differently at stride 2.
        dilations: The distance between the kernel's elements, on both axes.
        **options: `use_bias` (True), `kernel_initializer` ("glorot_uniform"), `bias_initializer` ("zeros"), `trainable`
            (True), `dtype` ("float32" or "float16"), `name`, and `use_wscale` (False), which multiplies `weight` at
            each use by √(2 / (kernel_size² · in_ch)), or by 1 / √in_ch for a 1 × 1 kernel, and makes "normal" its
            default initializer.

    Raises:
        InputError: If an argument has the wrong type or is out of range.
    """

    def __init__(
        self,
        in_ch: int | Channels,
        out_ch: int | Channels,
        kernel_size: int,
        strides: int = 1,
        padding: Padding = "SAME",
        dilations: int = 1,
        **options: Unpack[KernelOptions],
    ) -> None:
        inputs, outputs = as_channels("in_ch", in_ch), as_channels("out_ch", out_ch)
        super().__init__(inputs.size, outputs.size, kernel_size, strides, (inputs.size, outputs.size), **options)
        self._describe_axes(inputs, outputs)
        self._dilation, self._padding = _window(self.kernel_size, dilations, padding)

    def _convolve(self, x: Value, kernel: Value) -> Value:
        return ops.conv2d(x, kernel, self.strides, self._padding, self._dilation)


class DepthwiseConv2D(_Convolution):
    """A 2-D convolution that filters each input channel separately.

    With m = `depth_multiplier`, input channel c gives the output channels c·m to c·m + m − 1. `weight` has the shape
    `(kernel_size, kernel_size, in_ch, m)`.

    Args:
        in_ch: The number of input channels.
        kernel_size: The side of the square kernel.
        strides: The step from one window to the next, on both axes.
        padding: The zeros to add, as for `Conv2D`.
        depth_multiplier: The number of output channels for each input channel.
        dilations: The distance between the kernel's elements, on both axes.
        **options: As for `Conv2D`.

    Raises:
        InputError: If an argument has the wrong type or is out of range.
    """

    def __init__(
        self,
        in_ch: int,
        kernel_size: int,
        strides: int = 1,
        padding: Padding = "SAME",
        depth_multiplier: int = 1,
        dilations: int = 1,
        **options: Unpack[KernelOptions],
    ) -> None:
        in_ch, multiplier = validate("in_ch", in_ch, SIZE), validate("depth_multiplier", depth_multiplier, SIZE)
        super().__init__(in_ch, in_ch * multiplier, kernel_size, strides, (in_ch, multiplier), **options)
        self._dilation, self._padding = _window(self.kernel_size, dilations, padding)

    def _convolve(self, x: Value, kernel: Value) -> Value:
        return ops.depthwise_conv2d(x, kernel, self.strides, self._padding, self._dilation)


class Conv2DTranspose(_Convolution):
    """A transposed 2-D convolution, which enlarges images.

    `weight` has the shape `(kernel_size, kernel_size, out_ch, in_ch)`.

    Args:
        in_ch: The number of input channels.
        out_ch: The number of output channels.
        kernel_size: The side k of the square kernel.
        strides: The factor s by which the image grows.
        padding: How much of the border to keep. An input side H becomes H·s with "SAME", H·s + max(k − s, 0) with
            "VALID" (the whole border), and H·s − (s + k − 2) with "FULL" (no border).
        **options: As for `Conv2D`.

    Raises:
        InputError: If an argument has the wrong type or is out of range.
    """

    def __init__(
        self,
        in_ch: int,
        out_ch: int,
        kernel_size: int,
        strides: int = 2,
        padding: str = "SAME",
        **options: Unpack[KernelOptions],
    ) -> None:
        in_ch, out_ch = validate("in_ch", in_ch, SIZE), validate("out_ch", out_ch, SIZE)
        super().__init__(in_ch, out_ch, kernel_size, strides, (out_ch, in_ch), **options)
        self._padding = validate("padding", padding, exact_choice(("SAME", "VALID", "FULL")))

    def _convolve(self, x: Value, kernel: Value) -> Value:
        return ops.conv2d_transpose(x, kernel, self.strides, self._padding)


class BlurPool(Module):
    """Anti-aliased downsampling: a binomial blur of each channel, applied with a stride. It has no weights.

    Args:
        filt_size: The side of the filter, from 1 to 7. For 3, the filter is [1, 2, 1] / 4 along each axis.
        stride: The factor by which the image shrinks.
        name: The layer's name. By default, that of the attribute which holds it.

    Raises:
        InputError: If an argument has the wrong type or is out of range.
    """

    def __init__(self, filt_size: int = 3, stride: int = 2, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.filt_size = validate("filt_size", filt_size, strict(int, integer(1, 7)))
        self.stride = validate("stride", stride, SIZE)

    def forward(self, x: Value) -> Value:
        order = self.filt_size - 1
        taps = [math.comb(order, tap) / 2**order for tap in range(self.filt_size)]
        kernel = ops.constant(np.outer(taps, taps)[..., None, None].repeat(x.shape[-1], axis=2), ops.dtype_of(x))
        margins = [order // 2, self.filt_size // 2]
        return ops.depthwise_conv2d(x, kernel, self.stride, [margins, margins])


def initialize_kernels_with(module: Module, initializer: "str | Initializer") -> None:
    """Set the kernel initializer of every convolution in a module.

    It takes effect at the next `init`, or at a `load` from a file that lacks a kernel.

    Args:
        module: A network, or a single convolution.
        initializer: A name such as "ca", or a function. `Weight` lists the names.

    Raises:
        InputError: If the name is unknown, or the initializer cannot fill a kernel's shape.
    """
    for layer in (module, *module.layers.values()):
        if isinstance(layer, _Convolution):
            layer.weight.initializer = initializers.resolve(initializer, layer.weight.shape)


def convolve_side_by_side(layers: Sequence[Conv2D], x: Value) -> Value:
    """Return the layers' outputs for `x`, concatenated along the channels, but computed as one convolution.

    Each layer must have a bias, an odd kernel size, "SAME" padding, and no stride, dilation or `use_wscale`.
    """
    radius = max(layer.kernel_size for layer in layers) // 2
    margins = [[[radius - layer.kernel_size // 2] * 2] * 2 + [[0, 0]] * 2 for layer in layers]
    kernel = ops.concat([ops.pad(layer.weight.value(), each) for layer, each in zip(layers, margins, strict=True)], -1)
    y = modes.apply_kernel(partial(ops.conv2d, padding=_uniform_padding(radius)), x, kernel)
    if modes.is_tracing():
        for layer in layers:
            layer(x)  # so that the trace records each layer's output shape
    return modes.apply_bias(y, ops.concat([layer.bias.value() for layer in layers if layer.bias], 0))


def _window(kernel_size: int, dilations: int, padding: Padding) -> tuple[int, ops.Margins]:
    """Validate a convolution's dilation and padding, and return them in the form that `ops.conv2d` takes."""
    dilation = validate("dilations", dilations, SIZE)

    def parse_padding(given: Any) -> ops.Margins:
        with suppress(ValueError):
            match given:
                case "SAME":
                    return _uniform_padding(((kernel_size - 1) * dilation + 1) // 2)
                case "VALID":
                    return _uniform_padding(0)
                case [[_, _] as rows, [_, _] as columns]:
                    return [[*map(SIZE_OR_ZERO, rows)], [*map(SIZE_OR_ZERO, columns)]]
                case _:
                    return _uniform_padding(SIZE_OR_ZERO(given))
        raise ValueError("SAME, VALID, a count of zeros for all sides, or [[top, bottom], [left, right]]")

    return dilation, validate("padding", padding, parse_padding)


def _uniform_padding(zeros: int) -> ops.Margins:
    return [[zeros, zeros], [zeros, zeros]]
