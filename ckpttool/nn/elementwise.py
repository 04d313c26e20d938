"""Layers that treat each value on its own, with one weight a channel."""

from typing import Unpack

from ckpttool.backend import Value, tf
from ckpttool.nn.arguments import integer
from ckpttool.nn.layer import Layer, LayerOptions


class TLU(Layer):
    """max(x, tau): the rectifier with a learnt threshold that goes with `FRNorm2D`."""

    def __init__(self, in_ch: int, **options: Unpack[LayerOptions]) -> None:
        super().__init__(**options)
        self.tau = self._weight((integer("in_ch", in_ch),))

    def forward(self, x: Value) -> Value:
        return tf.maximum(x, self.tau.value())


class ScaleAdd(Layer):
    """x0 + weight · x1: a residual connection that starts closed."""

    def __init__(self, ch: int, **options: Unpack[LayerOptions]) -> None:
        super().__init__(**options)
        self.weight = self._weight((integer("ch", ch),))

    def forward(self, x0: Value, x1: Value) -> Value:
        return x0 + self.weight.value() * x1
