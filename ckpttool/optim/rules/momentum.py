"""Gradient descent with a velocity, as in xRBM."""

from dataclasses import dataclass

from ckpttool.backend import Value
from ckpttool.optim.fields import Beta
from ckpttool.optim.rules.rule import Rule, Slots


@dataclass(frozen=True)
class Momentum(Rule):
    """vel ← μ·vel + rate·g;  step = vel"""

    name = "momentum"
    slots = ("vel",)
    momentum: Beta = 0.9

    def update(self, gradient: Value, slots: Slots, rate: Value) -> tuple[Value, Slots]:
        [vel] = slots
        vel = self.momentum * vel + rate * gradient
        return vel, (vel,)
