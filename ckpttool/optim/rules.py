"""Update rules: pure functions from a gradient and slots to a step and new slots."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np

from ckpttool.backend import Value, tf

Slots: TypeAlias = tuple[Value, ...]


class Rule(ABC):
    name: ClassVar[str]
    slots: ClassVar[tuple[str, ...]]

    @abstractmethod
    def update(self, gradient: Value, slots: Slots, rate: Value) -> tuple[Value, Slots]:
        """The step to subtract from the weight, and the slots' new values."""


@dataclass(frozen=True)
class RMSprop(Rule):
    """acc ← ρ·acc + (1 − ρ)·g²;  step = rate·g / (√acc + ε)"""

    name = "rmsprop"
    slots = ("acc",)
    rho: float = 0.9
    epsilon: float | None = None

    def update(self, gradient: Value, slots: Slots, rate: Value) -> tuple[Value, Slots]:
        [acc] = slots
        acc = self.rho * acc + (1 - self.rho) * tf.square(gradient)
        return rate * gradient / (tf.sqrt(acc) + _epsilon(self.epsilon, gradient)), (acc,)


@dataclass(frozen=True)
class AdaBelief(Rule):
    """ms ← β₁·ms + (1 − β₁)·g;  vs ← β₂·vs + (1 − β₂)·(g − ms)²;  step = rate·ms / (√vs + ε)

    As in DeepFaceLab, and unlike the paper, there is no bias correction.
    """

    name = "adabelief"
    slots = ("ms", "vs")
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float | None = None

    def update(self, gradient: Value, slots: Slots, rate: Value) -> tuple[Value, Slots]:
        ms, vs = slots
        ms = self.beta1 * ms + (1 - self.beta1) * gradient
        vs = self.beta2 * vs + (1 - self.beta2) * tf.square(gradient - ms)
        return rate * ms / (tf.sqrt(vs) + _epsilon(self.epsilon, gradient)), (ms, vs)


RULES: dict[str, type[Rule]] = {rule.name: rule for rule in (RMSprop, AdaBelief)}


def rule_of(keys: Iterable[str]) -> str | None:
    """The name of the rule whose slots an optimizer's stored keys hold."""
    slots = {key.partition("_")[0] for key in keys if "_" in key}
    return next((name for name, rule in RULES.items() if slots == set(rule.slots)), None)


def _epsilon(chosen: float | None, like: Value) -> float:
    """By default the resolution of the dtype: 1e-6 for float32."""
    return 10.0 ** -np.finfo(like.dtype.as_numpy_dtype).precision if chosen is None else chosen
