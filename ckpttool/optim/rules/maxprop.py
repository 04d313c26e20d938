"""Gradients divided by their fading maximum."""

from dataclasses import dataclass

from ckpttool.backend import Value, tf
from ckpttool.optim.fields import Beta, Epsilon
from ckpttool.optim.rules.epsilon import tiny
from ckpttool.optim.rules.rule import Rule, Slots


@dataclass(frozen=True)
class MaxProp(Rule):
    """u ← max(β₂·u + ε, |g|);  step = rate·g / u"""

    name = "maxprop"
    slots = ("u",)
    beta2: Beta = 0.999
    epsilon: Epsilon = None

    def update(self, gradient: Value, slots: Slots, rate: Value) -> tuple[Value, Slots]:
        u = fading_maximum(slots[0], gradient, self.beta2, self.epsilon)
        return rate * gradient / u, (u,)


def fading_maximum(u: Value, gradient: Value, beta2: float, epsilon: float | None) -> Value:
    return tf.maximum(beta2 * u + tiny(epsilon, gradient), tf.abs(gradient))
