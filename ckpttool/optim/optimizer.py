"""An update rule with its state, and the stages around it."""

import math
from collections.abc import Mapping

from ckpttool.backend import Value, tf
from ckpttool.checkpoint import STEP_KEY
from ckpttool.nn.randomness import Randomness
from ckpttool.nn.saveable import Saveable
from ckpttool.nn.weight import Weight
from ckpttool.optim.rules import Rule


class Optimizer(Saveable):
    """Trains `weights`, given by full name, and holds a step counter and the rule's slots for each.

    `clipnorm` bounds the norm of all gradients together. `lr_cos` is the period, in steps, of a cosine on the
    rate. `lr_dropout` is the probability that an element takes its step. Each is off by default.
    """

    role = "optimizer"

    def __init__(
        self,
        rule: Rule,
        weights: Mapping[str, Weight],
        *,
        name: str,
        lr: float = 1e-3,
        clipnorm: float = 0,
        lr_cos: int = 0,
        lr_dropout: float = 1,
    ) -> None:
        self.name = name
        self.rule = rule
        self.lr, self.clipnorm, self.lr_cos, self.lr_dropout = lr, clipnorm, lr_cos, lr_dropout
        self.trained = {name: weight for name, weight in weights.items() if weight.trainable}
        self.iters = Weight((), dtype="int64", trainable=False)
        self._slots = {
            _slot_key(slot, name): Weight(weight.shape, dtype=weight.dtype, trainable=False)
            for slot in rule.slots
            for name, weight in self.trained.items()
        }

    @property
    def weights_by_key(self) -> dict[str, Weight]:
        return {STEP_KEY: self.iters} | self._slots

    def slot_keys(self, name: str) -> list[str]:
        """The keys of one weight's slots."""
        return [_slot_key(slot, name) for slot in self.rule.slots]

    def apply(self, gradients: Mapping[str, Value], random: Randomness | None = None) -> None:
        """Take one step. A weight that `gradients` does not name keeps its value and its slots."""
        count = self.iters.value()
        random = random or Randomness(0, count)
        rate = self._rate(count)
        for name, gradient in (_clip_norm(gradients, self.clipnorm) if self.clipnorm else gradients).items():
            weight, slots = self.trained[name], [self._slots[key] for key in self.slot_keys(name)]
            step, values = self.rule.update(gradient, tuple(map(Weight.value, slots)), tf.cast(rate, weight.dtype))
            if self.lr_dropout < 1:
                step *= tf.cast(random.keep_mask(name, weight.shape, self.lr_dropout), weight.dtype)
            for slot, value in zip(slots, values, strict=True):
                slot.variable.assign(value, read_value=False)
            weight.variable.assign_sub(step, read_value=False)
        self.iters.variable.assign(count + 1, read_value=False)

    def _rate(self, count: Value) -> Value:
        rate = tf.constant(self.lr, tf.float64)
        if self.lr_cos:
            rate *= (1 + tf.cos(tf.cast(count, tf.float64) * (2 * math.pi / self.lr_cos))) / 2
        return rate


def _slot_key(slot: str, weight_name: str) -> str:
    return f"{slot}_{weight_name.removesuffix(':0')}_0:0"


def _clip_norm(values: Mapping[str, Value], limit: float) -> dict[str, Value]:
    # Stacked and then reduced, because add_n's order of addition is not fixed.
    squares = tf.stack([tf.reduce_sum(tf.square(tf.cast(value, tf.float32))) for value in values.values()])
    factor = limit / tf.maximum(tf.sqrt(tf.reduce_sum(squares)), limit)
    return {name: value * tf.cast(factor, value.dtype) for name, value in values.items()}
