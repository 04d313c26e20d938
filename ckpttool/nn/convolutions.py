"""Convolutions over channel-last images."""

from ckpttool.backend import Value, tf
from ckpttool.nn.module import Module
from ckpttool.nn.weight import Weight


class Conv2D(Module):
    """Pads `kernel_size // 2` zeros on all four sides.

    That is DeepFaceLab's rule and not TensorFlow's `SAME`, which places the windows differently at stride 2.
    """

    def __init__(self, in_ch: int, out_ch: int, kernel_size: int, strides: int = 1, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.strides = strides
        self.margin = kernel_size // 2
        self.weight = Weight((kernel_size, kernel_size, in_ch, out_ch), "glorot_uniform")
        self.bias = Weight((out_ch,))

    def forward(self, x: Value) -> Value:
        margins = [self.margin] * 2
        y = tf.nn.conv2d(x, self.weight.value(), self.strides, [[0, 0], margins, margins, [0, 0]])
        return tf.nn.bias_add(y, self.bias.value())


class Conv2DTranspose(Module):
    """Multiplies each side by `strides`."""

    def __init__(self, in_ch: int, out_ch: int, kernel_size: int, strides: int = 2, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.strides = strides
        self.out_ch = out_ch
        self.weight = Weight((kernel_size, kernel_size, out_ch, in_ch), "glorot_uniform")
        self.bias = Weight((out_ch,))

    def forward(self, x: Value) -> Value:
        _, height, width, _ = x.shape
        shape = [tf.shape(x)[0], height * self.strides, width * self.strides, self.out_ch]
        y = tf.nn.conv2d_transpose(x, self.weight.value(), shape, self.strides, "SAME")
        return tf.nn.bias_add(y, self.bias.value())
