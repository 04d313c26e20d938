"""Downsampling without aliasing, after arXiv:1904.11486."""

import math

import numpy as np

from ckpttool.backend import Value, tf
from ckpttool.nn.arguments import integer
from ckpttool.nn.module import Module


class BlurPool(Module):
    """Blurs every channel with a binomial filter, and keeps every `stride`-th row and column."""

    def __init__(self, filt_size: int = 3, stride: int = 2, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.filt_size = integer("filt_size", filt_size, most=7)
        self.stride = integer("stride", stride)

    def forward(self, x: Value) -> Value:
        order = self.filt_size - 1
        taps = [math.comb(order, tap) / 2**order for tap in range(self.filt_size)]
        kernel = tf.constant(np.outer(taps, taps)[..., None, None].repeat(x.shape[-1], axis=2), x.dtype)
        margins = [order // 2, self.filt_size // 2]
        return tf.nn.depthwise_conv2d(x, kernel, [1, self.stride, self.stride, 1], [[0, 0], margins, margins, [0, 0]])
