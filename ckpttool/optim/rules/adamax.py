"""Glow's Adamax."""

from dataclasses import dataclass

from ckpttool.backend import Value, tf
from ckpttool.optim.rules.epsilon import tiny
from ckpttool.optim.rules.moments import OptionalMomentum


@dataclass(frozen=True)
class Adamax(OptionalMomentum):
    """u ← max(β₂·u, |g|);  step = rate·B·m / (u + ε)

    The paper's correction has no √(1 − β₂ᵗ), but Glow's rates assume it.
    """

    name = "adamax"
    slots = ("m", "u")

    def scale(self, slot: Value, gradient: Value) -> tuple[Value, Value]:
        u = tf.maximum(self.beta2 * slot, tf.abs(gradient))
        return u + tiny(self.epsilon, gradient), u
