"""The stages that concern one weight alone."""

from collections.abc import Sequence

import numpy as np

from ckpttool.backend import Value, tf
from ckpttool.errors import InputError
from ckpttool.nn.randomness import Randomness
from ckpttool.nn.weight import Weight
from ckpttool.optim.averaging import Average, DebiasedAverage
from ckpttool.optim.clipping import clip_norm_over
from ckpttool.optim.gradients import is_sparse
from ckpttool.optim.rules.rule import Rule
from ckpttool.optim.stages import Stages


class Updater:
    """A weight with its slots. Where a method takes `rows`, they mark the rows that may move; None means all."""

    def __init__(self, name: str, weight: Weight, rule: Rule, stages: Stages, norm_axes: Sequence[int] | None) -> None:
        self.name = name
        self.weight = weight
        self.rule = rule
        self.stages = stages
        self.norm_axes = norm_axes
        self.is_compiled = False
        """Whether XLA fuses the update into one pass. For use in a graph, with the weight and slots on one device."""
        self.slots = {slot: _filled_like(weight, rule.start(slot)) for slot in rule.slots}
        self.average: Average | None = None
        if stages.ema_decay:
            self.average = (DebiasedAverage if stages.ema_debias else Average)(weight, stages.ema_decay)
            self.slots |= self.average.slots

    def check(self, gradient: Value) -> None:
        """Arithmetic would broadcast some wrong shapes in silence."""
        shape = self.weight.shape
        found, wanted = (gradient.values.shape, (None, *shape[1:])) if is_sparse(gradient) else (gradient.shape, shape)
        if not tf.TensorShape(found).is_compatible_with(wanted):
            raise InputError(f"The gradient for {self.name} has the shape {found}, but the weight has {shape}.")

    def update(self, gradient: Value, rate: Value, random: Randomness, rows: Value | None = None) -> None:
        """All that a step does to this weight."""
        update = tf.function(self._update, autograph=False, jit_compile=True) if self.is_compiled else self._update
        update(gradient, rate, self.keep_mask(random), rows)  # XLA would take seconds to compile each draw

    def _update(self, gradient: Value, rate: Value, keep: Value | None, rows: Value | None) -> None:
        self.move(self.step(gradient, rate, keep, rows), rows)

    def keep_mask(self, random: Randomness) -> Value | None:
        share = self.stages.lr_dropout
        return random.keep_mask(self.name, self.weight.shape, share) if share < 1 else None

    def step(self, gradient: Value, rate: Value, keep: Value | None, rows: Value | None) -> Value:
        """Advance the rule's slots, and give the amount to subtract."""
        weight, slots = self.weight, [self.slots[slot] for slot in self.rule.slots]
        step, values = self.rule.update(gradient, tuple(slot.value() for slot in slots), tf.cast(rate, weight.dtype))
        for slot, value in zip(slots, values, strict=True):
            slot.variable.assign(value, read_value=False)
        if keep is not None:
            step *= tf.cast(keep, weight.dtype)
        return step if rows is None else tf.where(rows, step, tf.zeros_like(step))

    def move(self, step: Value, rows: Value | None) -> None:
        """Decay the weight, subtract the step, clip the norm, and update the average."""
        weight = self.weight
        if self.average:
            _ = self.average.ema.variable  # one that was never initialised copies the weight now, before it moves
        if self.stages.weight_decay == 1:
            weight.variable.assign_sub(step, read_value=False)
        else:
            value = weight.value()
            moved = self.stages.weight_decay * value - step
            weight.variable.assign(moved if rows is None else tf.where(rows, moved, value), read_value=False)
        if self.norm_axes is not None:
            clipped = clip_norm_over(weight.value(), self.norm_axes, self.stages.max_norm)
            weight.variable.assign(clipped, read_value=False)
        if self.average:
            self.average.follow(rows)


def _filled_like(weight: Weight, value: float) -> Weight:
    # Zeros have an initializer of their own because the system hands out untouched pages for free.
    start = (lambda shape, _rng: np.full(shape, value, weight.dtype)) if value else "zeros"
    return Weight(weight.shape, start, dtype=weight.dtype, trainable=False)
