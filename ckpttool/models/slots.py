"""Finding and resetting optimizer slots: the tensors, such as momentum, that an optimizer keeps for each weight.

Only `carry_over` needs a built model. The rest works from the stored keys, and so on any family.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np

from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.errors import InputError
from ckpttool.families.family import Family
from ckpttool.optim import Optimizer
from ckpttool.optim.keys import EMA, EMA_COUNT, parse_slot_key, rules_for, slot_key
from ckpttool.optim.rules import RULES
from ckpttool.tensor import Tensor

log = logging.getLogger(__name__)


class Slot(NamedTuple):
    """Identifies one slot of one weight.

    Attributes:
        optimizer: The optimizer's part name.
        name: The kind of slot, such as "ms".
        weight: The weight's key within its network's part.
    """

    optimizer: str
    name: str
    weight: str

    @property
    def is_average(self) -> bool:
        return self.name in (EMA, EMA_COUNT)


def slots_of(checkpoint: Checkpoint, part: str) -> dict[Slot, str]:
    """Map each slot of a network's weights to its key in the optimizer's part."""
    by_scope: defaultdict[str, dict[Slot, str]] = defaultdict(dict)
    for optimizer in checkpoint.parts.values():
        if optimizer.role != "optimizer":
            continue
        for key in optimizer.tensors:
            if parsed := parse_slot_key(key):
                scope, _, weight = parsed[1].partition("/")
                by_scope[scope][Slot(optimizer.name, parsed[0], weight)] = key

    if part in by_scope:
        return by_scope[part]
    # Slot keys contain the network's name, which may differ from its part's. For example, SAEHD's GAN is D_src.
    scopes = [scope for scope, slots in by_scope.items() if part in _owners(checkpoint, scope, slots)]
    if scopes[1:]:
        raise InputError(f"the slots of {part} may be those of {' or of '.join(scopes)}. Name it after its part.")
    return by_scope[scopes[0]] if scopes else {}


def _owners(checkpoint: Checkpoint, scope: str, slots: Iterable[Slot]) -> list[str]:
    """Return the parts that the slots under `scope` may belong to: the smallest that have all their weights.

    Size matters because one network can have all the keys of another, as the GAN has those of the code discriminator.
    """
    weights = {slot.weight for slot in slots}
    counts = {name: len(part.tensors) for name, part in checkpoint.parts.items() if weights <= part.tensors.keys()}
    return [scope] if scope in counts else [name for name, count in counts.items() if count == min(counts.values())]


def rule_name(optimizer: Part, options: Mapping[str, Any]) -> str | None:
    """Return the name of an optimizer's update rule. Where rules have the same slot names, the options decide."""
    rules = rules_for(optimizer.tensors)
    return next((rule for rule in rules if rule == options.get("optimizer")), next(iter(rules), None))


def fresh_slot(slot: Slot, key: str, checkpoint: Checkpoint, network: str) -> Tensor:
    """Return the initial value of the slot of `network` that is stored under `key`. An average starts as its weight."""
    if slot.name == EMA:
        return checkpoint.parts[network].tensors[slot.weight]
    old, value = checkpoint.parts[slot.optimizer].tensors[key], starting_value(slot, checkpoint)
    return Tensor.deferred(old.dtype, old.shape, lambda: np.full(old.shape, value, old.dtype))


def starting_value(slot: Slot, checkpoint: Checkpoint) -> float:
    """Return the value that each element of a rule's slot has in a fresh optimizer."""
    name = rule_name(checkpoint.parts[slot.optimizer], checkpoint.options)
    if name is None or slot.is_average:
        return 0
    rule, options = RULES[name], checkpoint.options
    return rule(**{each.name: options[each.name] for each in fields(rule) if each.name in options}).start(slot.name)


def carry_over(
    name: str, part: Part | None, before: Family, model: Family, reinitialized: Collection[str]
) -> tuple[Part | None, set[str]]:
    """Decide which stored tensors of a part survive a change of options.

    An optimizer loses the slots that its new settings do not use, and those of the `reinitialized` networks.

    Args:
        name: The part's name.
        part: The stored part, if any.
        before: The model with the old options.
        model: The model with the new options.
        reinitialized: The parts that get fresh values.

    Returns:
        The part with only the tensors to keep, and the keys that need fresh values.
    """
    optimizer = model.optimizers.get(name)
    if optimizer is None or part is None:
        return part, set()
    old_slots, is_same_rule = _stored_slots(part, before.optimizers.get(name), optimizer)
    kept = [slot for slot in old_slots if slot in optimizer.slot_names and (is_same_rule or slot in (EMA, EMA_COUNT))]
    dropped = [slot for slot in old_slots if slot not in kept]
    if not is_same_rule:
        log.warning(
            "%s changes to %s, dropping its slots %s.", name, optimizer.rule.name, ", ".join(dropped) or "(none)"
        )
    elif dropped:
        log.warning("%s drops its slots %s.", name, ", ".join(dropped))
    reset = {model.parts[each].name for each in reinitialized if each in model.networks}

    def is_reset(weight_name: str) -> bool:
        return weight_name.partition("/")[0] in reset

    def stays(key: str) -> bool:
        slot = parse_slot_key(key)
        return slot is None or not (slot[0] in dropped or is_reset(slot[1]))

    fresh = {
        slot_key(slot, weight)
        for slot in optimizer.slot_names
        for weight in optimizer.trained
        if slot not in kept or is_reset(weight)
    }
    return replace(part, tensors={key: tensor for key, tensor in part.tensors.items() if stays(key)}), fresh


def _stored_slots(part: Part, old: Optimizer | None, new: Optimizer) -> tuple[list[str], bool]:
    """Return the names of the slots that the part should hold, and whether they belong to the new optimizer's rule."""
    if old:
        return list(old.slot_names), old.rule.name == new.rule.name
    # The optimizer was switched off, and the rule may have changed meanwhile. Only its keys show which it was.
    slots = dict.fromkeys(slot[0] for slot in map(parse_slot_key, part.tensors) if slot)
    return list(slots), new.rule.name in rules_for(part.tensors) or slots.keys() == set(new.slot_names)
