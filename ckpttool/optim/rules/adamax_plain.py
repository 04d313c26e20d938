"""Adamax without bias correction, as in IAF."""

from dataclasses import dataclass

from ckpttool.backend import Value
from ckpttool.optim.rules.maxprop import fading_maximum
from ckpttool.optim.rules.moments import Moments
from ckpttool.optim.rules.rule import Slots


@dataclass(frozen=True)
class PlainAdamax(Moments):
    """u ← max(β₂·u + ε, |g|);  step = rate·m / u"""

    name = "adamax-plain"
    slots = ("m", "u")

    def corrected(self, rate: Value, t: Value) -> Value:
        return rate

    def update(self, gradient: Value, slots: Slots, rate: Value) -> tuple[Value, Slots]:
        m, u = slots
        m, u = self.mean(m, gradient), fading_maximum(u, gradient, self.beta2, self.epsilon)
        return rate * m / u, (m, u)
