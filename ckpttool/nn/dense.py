"""The fully connected layer."""

import math
from typing import Unpack

from ckpttool.backend import Value, tf
from ckpttool.nn.arguments import integer
from ckpttool.nn.layer import KernelLayer, KernelOptions


class Dense(KernelLayer):
    """With `maxout_ch`, each output is the largest of that many neighbouring columns, before the bias."""

    def __init__(self, in_ch: int, out_ch: int, maxout_ch: int = 0, **options: Unpack[KernelOptions]) -> None:
        in_ch, self.out_ch = integer("in_ch", in_ch), integer("out_ch", out_ch)
        self._pieces = max(integer("maxout_ch", maxout_ch, 0), 1)
        super().__init__((in_ch, self.out_ch * self._pieces), self.out_ch, 1 / math.sqrt(in_ch), **options)

    def forward(self, x: Value) -> Value:
        y = self._product(tf.matmul, x)
        if self._pieces > 1:
            y = tf.reduce_max(tf.reshape(y, [-1, self.out_ch, self._pieces]), -1)
        return self._biased(y)
