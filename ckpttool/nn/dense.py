"""The fully connected layer."""

from ckpttool.backend import Value, tf
from ckpttool.nn.module import Module
from ckpttool.nn.weight import Weight


class Dense(Module):
    def __init__(self, in_ch: int, out_ch: int, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.weight = Weight((in_ch, out_ch), "glorot_uniform")
        self.bias = Weight((out_ch,))

    def forward(self, x: Value) -> Value:
        return tf.nn.bias_add(tf.matmul(x, self.weight.value()), self.bias.value())
