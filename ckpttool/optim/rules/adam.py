"""Adam and its variants, as Glow and TensorFlow 1 implement them."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from ckpttool.engines import Value
from ckpttool.nn import ops
from ckpttool.optim.rules.rmsprop import decaying_maximum
from ckpttool.optim.rules.rule import Beta, Epsilon, Rule, Slots, small_epsilon


@dataclass(frozen=True)
class _AdamBase(Rule):
    """The options, moments and bias correction B that the variants of Adam share.

        m ← β₁·m + (1 − β₁)·g
        v ← β₂·v + (1 − β₂)·g²
        B = √(1 − β₂ᵗ) / (1 − β₁ᵗ)

    `corrected` multiplies B into the rate.
    """

    divisors: ClassVar[Mapping[str, int]] = {"v": 2, "u": 1}
    beta1: Beta = 0.9
    beta2: Beta = 0.999
    epsilon: Epsilon = None

    def corrected(self, rate: Value, t: Value) -> Value:
        return rate * (ops.sqrt(1 - self.beta2**t) / (1 - self.beta1**t))

    def mean(self, m: Value, gradient: Value) -> Value:
        return self.beta1 * m + (1 - self.beta1) * gradient

    def mean_square(self, v: Value, gradient: Value) -> Value:
        return self.beta2 * v + (1 - self.beta2) * ops.square(gradient)


@dataclass(frozen=True)
class _GlowAdamBase(_AdamBase):
    """The base of Glow's Adam and Adamax, which divide m by a denominator. With β₁ = 0, m is g and is not stored."""

    default_lr = 3e-4
    optional_slots = ("m",)
    takes_train_its = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.beta1:
            object.__setattr__(self, "slots", type(self).slots[1:])

    @abstractmethod
    def denominator(self, slot: Value, gradient: Value) -> tuple[Value, Value]:
        """Return the step's denominator and the new value of the second slot, whose current value is `slot`."""

    def update(self, gradient: Value, slots: Slots, rate: Value) -> tuple[Value, Slots]:
        m = self.mean(slots[0], gradient) if self.beta1 else gradient
        denominator, second = self.denominator(slots[-1], gradient)
        return rate * m / denominator, (m, second) if self.beta1 else (second,)


@dataclass(frozen=True)
class Adam(_GlowAdamBase):
    """Glow's Adam.

        m ← β₁·m + (1 − β₁)·g
        v ← β₂·v + (1 − β₂)·g²
        step = rate·B·m / (√v + ε)

    B is the bias correction √(1 − β₂ᵗ) / (1 − β₁ᵗ).
    """

    name = "adam"
    slots = ("m", "v")

    def denominator(self, slot: Value, gradient: Value) -> tuple[Value, Value]:
        v = self.mean_square(slot, gradient)
        return ops.sqrt(v) + small_epsilon(self.epsilon, gradient), v


@dataclass(frozen=True)
class Nadam(_AdamBase):
    """Adam with Nesterov momentum.

        step = rate·B·(β₁·m + (1 − β₁)·g) / (√v + ε)

    m, v and B are as in `Adam`.
    """

    name = "nadam"
    slots = ("m", "v")
    moves_listed_rows_only = True

    def update(self, gradient: Value, slots: Slots, rate: Value) -> tuple[Value, Slots]:
        m, v = slots
        m, v = self.mean(m, gradient), self.mean_square(v, gradient)
        return rate * self.mean(m, gradient) / (ops.sqrt(v) + small_epsilon(self.epsilon, gradient)), (m, v)


@dataclass(frozen=True)
class Adamax(_GlowAdamBase):
    """Glow's Adamax: Adam with a decaying maximum in place of √v.

        u ← max(β₂·u, |g|)
        step = rate·B·m / (u + ε)

    The published algorithm has no √(1 − β₂ᵗ) in B, but Glow's learning rates assume it.
    """

    name = "adamax"
    slots = ("m", "u")

    def denominator(self, slot: Value, gradient: Value) -> tuple[Value, Value]:
        u = ops.maximum(self.beta2 * slot, ops.abs(gradient))
        return u + small_epsilon(self.epsilon, gradient), u


@dataclass(frozen=True)
class PlainAdamax(_AdamBase):
    """Adamax without bias correction.

        u ← max(β₂·u + ε, |g|)
        step = rate·m / u

    m is as in `Adam`.
    """

    name = "adamax-plain"
    slots = ("m", "u")

    def corrected(self, rate: Value, t: Value) -> Value:
        return rate

    def update(self, gradient: Value, slots: Slots, rate: Value) -> tuple[Value, Slots]:
        m, u = slots
        m, u = self.mean(m, gradient), decaying_maximum(u, gradient, self.beta2, self.epsilon)
        return rate * m / u, (m, u)
