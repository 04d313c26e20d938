"""The moving average of one weight."""

import math

import numpy as np

from ckpttool.backend import Value, tf
from ckpttool.nn.weight import Weight
from ckpttool.optim.gradients import one_a_row
from ckpttool.optim.keys import EMA, EMA_COUNT
from ckpttool.tensor import Shape, Tensor


class Average:
    """ema ← β·ema + (1 − β)·w"""

    def __init__(self, weight: Weight, decay: float) -> None:
        self.weight = weight
        self.decay = decay
        self.ema = Weight(weight.shape, lambda _shape, _rng: weight.read(), dtype=weight.dtype, trainable=False)
        self.slots = {EMA: self.ema}

    def restart(self) -> None:
        """Become a copy of the weight as it is now."""
        tensor = self.weight.tensor()
        # A variable goes on changing. A value that is yet to be drawn or used does not, and can stay lazy.
        self.ema.assign(Tensor.of(tensor.read()) if self.weight.is_live else tensor)

    def follow(self, rows: Value | None = None) -> None:
        """After a step that moved these rows of the weight, or all."""
        self.ema.variable.assign(self._blend(self.decay, 1 - self.decay), read_value=False)

    def follow_idle(self) -> None:
        """After a step in which the weight had no gradient."""
        self.follow()

    def swap(self) -> None:
        value, ema = self.weight.value(), self.ema.value()
        self.weight.update(ema)
        self.ema.update(value)

    def _blend(self, old_share: Value, new_share: Value) -> Value:
        return old_share * self.ema.value() + new_share * self.weight.value()


class DebiasedAverage(Average):
    """After c updates, β·(1 − βᶜ) / (1 − βᶜ⁺¹) stands in for β, so the starting value has no share."""

    def __init__(self, weight: Weight, decay: float) -> None:
        super().__init__(weight, decay)
        self.count = self.slots[EMA_COUNT] = _UpdateCount(one_a_row(weight.shape))

    def follow(self, rows: Value | None = None) -> None:
        if rows is not None:
            self.count.split_by_row()
        c, beta, dtype = tf.cast(self.count.value(), tf.float64), self.decay, self.weight.dtype
        share = c / (c + 1) if beta == 1 else beta * (1 - beta**c) / (1 - beta ** (c + 1))
        ema = self._blend(tf.cast(share, dtype), tf.cast(1 - share, dtype))
        self.ema.variable.assign(ema if rows is None else tf.where(rows, ema, self.ema.value()), read_value=False)
        updated = tf.ones(self.count.shape) if rows is None else tf.cast(rows, tf.float32)
        self.count.variable.assign_add(updated, read_value=False)

    def follow_idle(self) -> None:
        pass


class _UpdateCount(Weight):
    """A scalar, until a sparse gradient or a stored value shows that rows are updated apart."""

    def __init__(self, by_row: Shape) -> None:
        super().__init__((), trainable=False)
        self._by_row = by_row

    def split_by_row(self) -> None:
        if self.shape != self._by_row:
            with tf.init_scope():
                self.assign(Tensor.of(np.broadcast_to(self.read(), self._by_row)))

    def fits(self, shape: Shape) -> bool:
        return math.prod(shape) == 1 or shape == self._by_row or super().fits(shape)

    def assign(self, tensor: Tensor) -> None:
        if tensor.shape == self._by_row != self.shape:
            super().__init__(self._by_row, trainable=False)  # a variable cannot change its shape
        super().assign(Tensor.of(np.broadcast_to(tensor.read(), self.shape)) if tensor.size < self.size else tensor)
