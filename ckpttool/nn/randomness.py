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

    def uniform(self, purpose: str, shape: Shape) -> Value:
        """From 0 up to 1."""
        return tf.random.stateless_uniform(shape, self._key(purpose))

    def normal(self, purpose: str, shape: Shape) -> Value:
        return tf.random.stateless_normal(shape, self._key(purpose))

    def keep_mask(self, purpose: str, shape: Shape, probability: float) -> Value:
        """Booleans, each true with this probability."""
        return self.uniform(purpose, shape) < probability

    def subset_mask(self, purpose: str, shape: Shape, count: int) -> Value:
        """Booleans, of which exactly `count` along the last axis are true."""
        return tf.argsort(self.uniform(purpose, shape), stable=True) < count

    def _key(self, purpose: str) -> Value:
        return tf.stack([tf.constant(seeding.derive(self.seed, purpose), tf.int64), tf.cast(self.iteration, tf.int64)])
