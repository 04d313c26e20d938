"""Optimizers: an update rule inside a fixed sequence of optional stages."""

from ckpttool.optim.optimizer import Optimizer
from ckpttool.optim.rules import AdaBelief, RMSprop, Rule

__all__ = ["AdaBelief", "Optimizer", "RMSprop", "Rule"]
