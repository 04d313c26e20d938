"""DeepFaceLab's AdaBelief."""

from dataclasses import dataclass

from ckpttool.backend import Value, tf
from ckpttool.optim.fields import Beta, Epsilon
from ckpttool.optim.rules.epsilon import resolution
from ckpttool.optim.rules.rule import Rule, Slots


@dataclass(frozen=True)
class AdaBelief(Rule):
    """ms ← β₁·ms + (1 − β₁)·g;  vs ← β₂·vs + (1 − β₂)·(g − ms)²;  step = rate·ms / (√vs + ε)

    As in DeepFaceLab, and unlike the paper, there is no bias correction.
    """

    name = "adabelief"
    slots = ("ms", "vs")
    beta1: Beta = 0.9
    beta2: Beta = 0.999
    epsilon: Epsilon = None

    def update(self, gradient: Value, slots: Slots, rate: Value) -> tuple[Value, Slots]:
        ms, vs = slots
        ms = self.beta1 * ms + (1 - self.beta1) * gradient
        vs = self.beta2 * vs + (1 - self.beta2) * tf.square(gradient - ms)
        return rate * ms / (tf.sqrt(vs) + resolution(self.epsilon, gradient)), (ms, vs)
