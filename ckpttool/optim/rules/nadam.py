"""Adam with Nesterov's look-ahead, as in TensorFlow 1."""

from dataclasses import dataclass

from ckpttool.backend import Value, tf
from ckpttool.optim.rules.epsilon import tiny
from ckpttool.optim.rules.moments import Moments
from ckpttool.optim.rules.rule import Slots


@dataclass(frozen=True)
class Nadam(Moments):
    """step = rate·B·(β₁·m + (1 − β₁)·g) / (√v + ε)"""

    name = "nadam"
    slots = ("m", "v")
    moves_listed_rows_only = True

    def update(self, gradient: Value, slots: Slots, rate: Value) -> tuple[Value, Slots]:
        m, v = slots
        m, v = self.mean(m, gradient), self.mean_square(v, gradient)
        return rate * self.mean(m, gradient) / (tf.sqrt(v) + tiny(self.epsilon, gradient)), (m, v)
