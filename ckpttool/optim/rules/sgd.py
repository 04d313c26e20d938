"""Plain gradient descent."""

from dataclasses import dataclass

from ckpttool.backend import Value
from ckpttool.optim.rules.rule import Rule, Slots


@dataclass(frozen=True)
class Sgd(Rule):
    """step = rate·g"""

    name = "sgd"
    moves_listed_rows_only = True

    def update(self, gradient: Value, slots: Slots, rate: Value) -> tuple[Value, Slots]:
        return rate * gradient, ()
