"""DeepFaceLab's RMSprop."""

from dataclasses import dataclass

from ckpttool.backend import Value, tf
from ckpttool.optim.fields import Beta, Epsilon
from ckpttool.optim.rules.epsilon import resolution
from ckpttool.optim.rules.rule import Rule, Slots


@dataclass(frozen=True)
class RMSprop(Rule):
    """acc ← ρ·acc + (1 − ρ)·g²;  step = rate·g / (√acc + ε)"""

    name = "rmsprop"
    slots = ("acc",)
    rho: Beta = 0.9
    epsilon: Epsilon = None

    def update(self, gradient: Value, slots: Slots, rate: Value) -> tuple[Value, Slots]:
        [acc] = slots
        acc = self.rho * acc + (1 - self.rho) * tf.square(gradient)
        return rate * gradient / (tf.sqrt(acc) + resolution(self.epsilon, gradient)), (acc,)
