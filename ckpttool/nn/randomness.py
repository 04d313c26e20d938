"""The random draws inside a training step."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from ckpttool import seeding
from ckpttool.backend import Value, tf
from ckpttool.tensor import Shape


@dataclass(frozen=True)
class Randomness:
    """Draws that depend on the seed, the iteration and a purpose alone, so a resumed run repeats them.

    A batch that is cut into `shares` gets the draws of the whole one, if a shape's first axis is the samples.
    Subclass it to replace the draws.
    """

    seed: int
    iteration: Value
    _: KW_ONLY
    share: Value = 0
    shares: int = 1

    def uniform(self, purpose: str, shape: Shape) -> Value:
        """From 0 up to 1."""
        return self._own_share(tf.random.stateless_uniform, purpose, shape)

    def normal(self, purpose: str, shape: Shape) -> Value:
        return self._own_share(tf.random.stateless_normal, purpose, shape)

    def keep_mask(self, purpose: str, shape: Shape, probability: float) -> Value:
        """Booleans, each true with this probability."""
        return self.uniform(purpose, shape) < probability

    def subset_mask(self, purpose: str, shape: Shape, count: int) -> Value:
        """Booleans, of which exactly `count` along the last axis are true."""
        return tf.argsort(self.uniform(purpose, shape), stable=True) < count

    def _own_share(self, draw: Callable[[Shape, Value], Value], purpose: str, shape: Shape) -> Value:
        key = self._key(purpose)
        return draw(shape, key) if self.shares == 1 else draw((self.shares, *shape), key)[self.share]

    def _key(self, purpose: str) -> Value:
        return tf.stack([tf.constant(seeding.derive(self.seed, purpose), tf.int64), tf.cast(self.iteration, tf.int64)])
