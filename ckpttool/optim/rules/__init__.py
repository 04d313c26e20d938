"""The built-in update rules, one to a file."""

from ckpttool.errors import InputError
from ckpttool.optim.rules.adabelief import AdaBelief
from ckpttool.optim.rules.adam import Adam
from ckpttool.optim.rules.adamax import Adamax
from ckpttool.optim.rules.adamax_plain import PlainAdamax
from ckpttool.optim.rules.maxprop import MaxProp
from ckpttool.optim.rules.momentum import Momentum
from ckpttool.optim.rules.nadam import Nadam
from ckpttool.optim.rules.normmomentum import NormMomentum
from ckpttool.optim.rules.rmsprop import RMSprop
from ckpttool.optim.rules.rule import Rule
from ckpttool.optim.rules.sgd import Sgd

# Of two rules with the same slots, the more common comes first.
RULES: dict[str, type[Rule]] = {
    rule.name: rule
    for rule in (Sgd, Momentum, NormMomentum, RMSprop, AdaBelief, Adam, Adamax, PlainAdamax, MaxProp, Nadam)
}


def rule_named(name: str) -> type[Rule]:
    if not isinstance(name, str) or name not in RULES:
        raise InputError(f"There is no optimizer {name!r}. Choose from: {', '.join(RULES)}.")
    return RULES[name]
