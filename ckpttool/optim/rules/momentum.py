"""Gradient descent, plain and with two kinds of momentum."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, ClassVar

from ckpttool.engines import Value
from ckpttool.nn import ops
from ckpttool.optim.rules.rule import Beta, Rule, Slots
from ckpttool.options import positive


@dataclass(frozen=True)
class Sgd(Rule):
    """Plain gradient descent: step = rate·g."""

    name = "sgd"
    moves_listed_rows_only = True

    def update(self, gradient: Value, slots: Slots, rate: Value) -> tuple[Value, Slots]:
        return rate * gradient, ()


@dataclass(frozen=True)
class Momentum(Rule):
    """Gradient descent with the momentum μ.

        vel ← μ·vel + rate·g
        step = vel

    The velocity includes the learning rate, so a change of the rate takes effect gradually.
    """

    name = "momentum"
    slots = ("vel",)
    momentum: Beta = 0.9

    def update(self, gradient: Value, slots: Slots, rate: Value) -> tuple[Value, Slots]:
        [vel] = slots
        vel = self.momentum * vel + rate * gradient
        return vel, (vel,)


@dataclass(frozen=True)
class NormMomentum(Rule):
    """Gradient descent with the momentum μ, which divides the gradient by a slowly growing number n.

        n ← n + rate / n
        a ← g / n + μ·ā
        step = rate·a

    n starts at `norm`. For a matrix, ā is the mean of each row of a. For other shapes it is a itself.
    """

    name = "normmomentum"
    slots = ("a", "n")
    divisors: ClassVar[Mapping[str, int]] = {"n": 0}
    momentum: Beta = 0.9
    norm: Annotated[float, positive] = 10.0

    def start(self, slot: str) -> float:
        return self.norm if slot == "n" else 0

    def update(self, gradient: Value, slots: Slots, rate: Value) -> tuple[Value, Slots]:
        a, n = slots
        n = n + rate / n
        a = gradient / n + self.momentum * (ops.mean(a, 1, keepdims=True) if len(a.shape) == 2 else a)
        return rate * a, (a, n)
