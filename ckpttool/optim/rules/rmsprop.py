"""Rules that divide by the recent size of the gradient, without bias correction: RMSprop, AdaBelief and MaxProp."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from ckpttool.engines import Value
from ckpttool.nn import ops
from ckpttool.optim.rules.rule import Beta, Epsilon, Rule, Slots, dfl_epsilon, small_epsilon


@dataclass(frozen=True)
class RMSprop(Rule):
    """DeepFaceLab's RMSprop, which divides the gradient g by its running root mean square.

        acc ← ρ·acc + (1 − ρ)·g²
        step = rate·g / (√acc + ε)

    Args:
        rho: ρ, the decay of the mean square, from 0 to below 1.
        epsilon: ε, above 0. None or "auto" means 1e-6, or 1e-3 in float16 and 1e-15 in float64.

    Raises:
        InputError: If an option is out of range.
    """

    name = "rmsprop"
    slots = ("acc",)
    divisors: ClassVar[Mapping[str, int]] = {"acc": 2}
    rho: Beta = 0.9
    epsilon: Epsilon = None

    def update(self, gradient: Value, slots: Slots, rate: Value) -> tuple[Value, Slots]:
        [acc] = slots
        acc = self.rho * acc + (1 - self.rho) * ops.square(gradient)
        return rate * gradient / (ops.sqrt(acc) + dfl_epsilon(self.epsilon, gradient)), (acc,)


@dataclass(frozen=True)
class AdaBelief(Rule):
    """DeepFaceLab's AdaBelief, which divides the running mean of the gradient g by its running standard deviation.

        ms ← β₁·ms + (1 − β₁)·g
        vs ← β₂·vs + (1 − β₂)·(g − ms)²
        step = rate·ms / (√vs + ε)

    Unlike the published algorithm, it has no bias correction.

    Args:
        beta1: β₁, the decay of the mean, from 0 to below 1.
        beta2: β₂, the decay of the variance, from 0 to below 1.
        epsilon: ε, above 0. None or "auto" means 1e-6, or 1e-3 in float16 and 1e-15 in float64.

    Raises:
        InputError: If an option is out of range.
    """

    name = "adabelief"
    slots = ("ms", "vs")
    divisors: ClassVar[Mapping[str, int]] = {"vs": 2}
    beta1: Beta = 0.9
    beta2: Beta = 0.999
    epsilon: Epsilon = None

    def update(self, gradient: Value, slots: Slots, rate: Value) -> tuple[Value, Slots]:
        ms, vs = slots
        ms = self.beta1 * ms + (1 - self.beta1) * gradient
        vs = self.beta2 * vs + (1 - self.beta2) * ops.square(gradient - ms)
        return rate * ms / (ops.sqrt(vs) + dfl_epsilon(self.epsilon, gradient)), (ms, vs)


@dataclass(frozen=True)
class MaxProp(Rule):
    """RMSprop with a decaying maximum in place of the root mean square.

        u ← max(β₂·u + ε, |g|)
        step = rate·g / u

    ε is part of u, so u is never 0.
    """

    name = "maxprop"
    slots = ("u",)
    divisors: ClassVar[Mapping[str, int]] = {"u": 1}
    beta2: Beta = 0.999
    epsilon: Epsilon = None

    def update(self, gradient: Value, slots: Slots, rate: Value) -> tuple[Value, Slots]:
        u = decaying_maximum(slots[0], gradient, self.beta2, self.epsilon)
        return rate * gradient / u, (u,)


def decaying_maximum(u: Value, gradient: Value, beta2: float, epsilon: float | None) -> Value:
    """Return max(β₂·u + ε, |g|)."""
    return ops.maximum(beta2 * u + small_epsilon(epsilon, gradient), ops.abs(gradient))
