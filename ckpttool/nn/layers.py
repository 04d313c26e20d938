"""The base classes of all layers that have weights, and three simple layers: `Dense`, `TLU` and `ScaleAdd`."""

import math
from collections.abc import Callable
from typing import Any, TypedDict, Unpack

import numpy as np

from ckpttool.engines import Value
from ckpttool.nn import initializers, ops
from ckpttool.nn.axes import Axes, Channels
from ckpttool.nn.initializers import Initializer
from ckpttool.nn.modes import apply_bias, apply_kernel
from ckpttool.nn.module import Module
from ckpttool.nn.weight import Weight
from ckpttool.options import boolean, exact_choice, integer, strict, validate
from ckpttool.tensor import DType, Shape

# Parsers for layers' arguments
SIZE = strict(int, integer(1))
SIZE_OR_ZERO = strict(int, integer(0))
_FLAG = strict(bool, boolean)


def as_channels(argument: str, given: int | Channels) -> Channels:
    """Validate a layer's number of inputs or outputs. A plain number stands for channels with the default layout."""
    return given if isinstance(given, Channels) else Channels(validate(argument, given, SIZE))


def _float_dtype(given: Any) -> DType:
    """Parse a dtype's name, or a dtype of NumPy or TensorFlow."""
    name = getattr(given, "name", getattr(given, "__name__", given))
    return np.dtype(exact_choice(("float32", "float16"))(name))


class LayerOptions(TypedDict, total=False):
    """The keyword arguments of `Layer`."""

    trainable: bool
    dtype: Any
    name: str | None


class KernelOptions(LayerOptions, total=False):
    """The keyword arguments of `KernelLayer`."""

    use_bias: bool
    use_wscale: bool
    kernel_initializer: "str | Initializer | None"
    bias_initializer: "str | Initializer | None"


class Layer(Module):
    """A module whose weights share one dtype, and can be frozen together.

    Args:
        trainable: Whether optimizers may change the weights.
        dtype: float32 or float16, for the weights and the inputs.
        name: The layer's name. By default, that of the attribute which holds it.
    """

    def __init__(self, *, trainable: bool = True, dtype: Any = "float32", name: str | None = None) -> None:
        super().__init__(name=name)
        self._trainable = validate("trainable", trainable, _FLAG)
        self._dtype = validate("dtype", dtype, _float_dtype)

    def _new_weight(
        self,
        shape: Shape,
        initializer: "str | Initializer" = "zeros",
        *,
        argument: str = "initializer",
        trainable: bool = True,
    ) -> Weight:
        """Make a weight of this layer's dtype. `argument` is what an error message calls the initializer."""
        resolved = initializers.resolve(initializer, shape, argument)
        return Weight(shape, resolved, dtype=self._dtype, trainable=self._trainable and trainable)


class KernelLayer(Layer):
    """A layer that applies a kernel and adds a bias: the base class of `Dense` and the convolutions.

    Args:
        shape: The kernel's shape.
        outputs: The number of output channels.
        wscale: The factor that `use_wscale` applies.
        use_bias: Whether the layer has a bias.
        use_wscale: Whether to multiply the kernel by `wscale` at each use (an equalised learning rate). The stored
            kernel then starts at unit variance.
        kernel_initializer: By default "glorot_uniform", or "normal" with `use_wscale`.
        bias_initializer: By default "zeros".
        **options: The arguments of `Layer`.
    """

    def __init__(
        self,
        shape: Shape,
        outputs: int,
        wscale: float,
        *,
        use_bias: bool = True,
        use_wscale: bool = False,
        kernel_initializer: "str | Initializer | None" = None,
        bias_initializer: "str | Initializer | None" = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**options)
        self._wscale = wscale if validate("use_wscale", use_wscale, _FLAG) else None
        if kernel_initializer is None:
            kernel_initializer = "normal" if use_wscale else "glorot_uniform"
        self.weight = self._new_weight(shape, kernel_initializer, argument="kernel_initializer")
        bias_initializer = "zeros" if bias_initializer is None else bias_initializer
        bias = self._new_weight((outputs,), bias_initializer, argument="bias_initializer")
        self.bias = bias if validate("use_bias", use_bias, _FLAG) else None

    def _describe_axes(self, inputs: Channels, outputs: Channels) -> None:
        """Record that the kernel's last two axes are these inputs and outputs, which lets the layer grow."""
        self.weight.axes = Axes(inputs, outputs)
        if self.bias is not None:
            self.bias.axes = Axes(None, outputs)

    def _apply_kernel(self, product: Callable[[Value, Value], Value], x: Value) -> Value:
        kernel = self.weight.value()
        return apply_kernel(product, x, kernel if self._wscale is None else kernel * self._wscale)

    def _add_bias(self, y: Value) -> Value:
        return y if self.bias is None else apply_bias(y, self.bias.value())


class Dense(KernelLayer):
    """A fully connected layer, from `(N, in_ch)` to `(N, out_ch)`.

        y = x @ weight + bias

    Args:
        in_ch: The number of inputs.
        out_ch: The number of outputs.
        maxout_ch: If above 1, `weight` has this many neighbouring columns for each output. The output is the largest
            of their results, plus the bias.
        **options: `use_bias` (True), `kernel_initializer` ("glorot_uniform"), `bias_initializer` ("zeros"), `trainable`
            (True), `dtype` ("float32" or "float16"), `name`, and `use_wscale` (False), which multiplies `weight` by
            1 / √in_ch at each use and makes "normal" its default initializer.

    Raises:
        InputError: If an argument has the wrong type or is out of range.
    """

    def __init__(
        self, in_ch: int | Channels, out_ch: int | Channels, maxout_ch: int = 0, **options: Unpack[KernelOptions]
    ) -> None:
        inputs, outputs = as_channels("in_ch", in_ch), as_channels("out_ch", out_ch)
        in_ch, self.out_ch = inputs.size, outputs.size
        self._pieces = max(validate("maxout_ch", maxout_ch, SIZE_OR_ZERO), 1)
        super().__init__((in_ch, self.out_ch * self._pieces), self.out_ch, 1 / math.sqrt(in_ch), **options)
        if self._pieces == 1:
            self._describe_axes(inputs, outputs)

    def forward(self, x: Value) -> Value:
        y = self._apply_kernel(ops.matmul, x)
        if self._pieces > 1:
            y = ops.max(ops.reshape(y, [-1, self.out_ch, self._pieces]), -1)
        return self._add_bias(y)


class TLU(Layer):
    """A thresholded linear unit: the activation that goes with `FRNorm2D`.

        y = max(x, tau)

    The threshold `tau` is learnt for each channel, and starts at 0.

    Args:
        in_ch: The number of channels.
        **options: `trainable` (True), `dtype` ("float32" or "float16") and `name`.

    Raises:
        InputError: If an argument has the wrong type or is out of range.
    """

    def __init__(self, in_ch: int, **options: Unpack[LayerOptions]) -> None:
        super().__init__(**options)
        self.tau = self._new_weight((validate("in_ch", in_ch, SIZE),))

    def forward(self, x: Value) -> Value:
        return ops.maximum(x, self.tau.value())


class ScaleAdd(Layer):
    """A residual connection with a learnt scale for each channel. Call it as `layer(x0, x1)`.

        y = x0 + weight · x1

    `weight` starts at 0, so a new layer returns x0.

    Args:
        ch: The number of channels.
        **options: `trainable` (True), `dtype` ("float32" or "float16") and `name`.

    Raises:
        InputError: If an argument has the wrong type or is out of range.
    """

    def __init__(self, ch: int, **options: Unpack[LayerOptions]) -> None:
        super().__init__(**options)
        self.weight = self._new_weight((validate("ch", ch, SIZE),))

    def forward(self, x0: Value, x1: Value) -> Value:
        return x0 + self.weight.value() * x1
