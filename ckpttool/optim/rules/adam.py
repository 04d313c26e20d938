"""Adam, as in Glow and TensorFlow 1."""

from dataclasses import dataclass

from ckpttool.backend import Value, tf
from ckpttool.optim.rules.epsilon import tiny
from ckpttool.optim.rules.moments import OptionalMomentum


@dataclass(frozen=True)
class Adam(OptionalMomentum):
    """step = rate·B·m / (√v + ε)"""

    name = "adam"
    slots = ("m", "v")

    def scale(self, slot: Value, gradient: Value) -> tuple[Value, Value]:
        v = self.mean_square(slot, gradient)
        return tf.sqrt(v) + tiny(self.epsilon, gradient), v
