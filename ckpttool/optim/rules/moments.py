"""What Adam and its relatives share."""

from abc import abstractmethod
from dataclasses import dataclass

from ckpttool.backend import Value, tf
from ckpttool.optim.fields import Beta, Epsilon
from ckpttool.optim.rules.rule import Rule, Slots


@dataclass(frozen=True)
class Moments(Rule):
    """m ← β₁·m + (1 − β₁)·g;  v ← β₂·v + (1 − β₂)·g²;  B = √(1 − β₂ᵗ) / (1 − β₁ᵗ), which goes into the rate"""

    beta1: Beta = 0.9
    beta2: Beta = 0.999
    epsilon: Epsilon = None

    def corrected(self, rate: Value, t: Value) -> Value:
        return rate * (tf.sqrt(1 - self.beta2**t) / (1 - self.beta1**t))

    def mean(self, m: Value, gradient: Value) -> Value:
        return self.beta1 * m + (1 - self.beta1) * gradient

    def mean_square(self, v: Value, gradient: Value) -> Value:
        return self.beta2 * v + (1 - self.beta2) * tf.square(gradient)


@dataclass(frozen=True)
class OptionalMomentum(Moments):
    """Glow's two rules, which divide m by a scale. With β₁ = 0, m equals g and is not stored."""

    default_lr = 3e-4
    optional_slots = ("m",)
    takes_train_its = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.beta1:
            object.__setattr__(self, "slots", type(self).slots[1:])

    @abstractmethod
    def scale(self, slot: Value, gradient: Value) -> tuple[Value, Value]:
        """The step's denominator, and the second slot's new value."""

    def update(self, gradient: Value, slots: Slots, rate: Value) -> tuple[Value, Slots]:
        m = self.mean(slots[0], gradient) if self.beta1 else gradient
        denominator, second = self.scale(slots[-1], gradient)
        return rate * m / denominator, (m, second) if self.beta1 else (second,)
