"""The random draws inside a training step."""

from dataclasses import dataclass

from ckpttool import seeding
from ckpttool.backend import Value, tf
from ckpttool.tensor import Shape


@dataclass(frozen=True)
class Randomness:
    """Draws that depend on the seed, the iteration and a purpose alone, so a resumed run repeats them.

    Subclass it to replace the draws.
    """

    seed: int
    iteration: Value

    def keep_mask(self, purpose: str, shape: Shape, probability: float) -> Value:
        """Booleans, each true with this probability."""
        return tf.random.stateless_uniform(shape, self._key(purpose)) < probability

    def _key(self, purpose: str) -> Value:
        return tf.stack([tf.constant(seeding.derive(self.seed, purpose), tf.int64), tf.cast(self.iteration, tf.int64)])
