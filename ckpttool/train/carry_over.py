"""Which of an optimizer's slots outlive a change to the model."""

import logging
from collections.abc import Collection
from dataclasses import replace

from ckpttool.checkpoint import Part
from ckpttool.families.family import Family
from ckpttool.optim import Optimizer
from ckpttool.optim.keys import EMA, EMA_COUNT, parse_slot_key, rules_for, slot_key

log = logging.getLogger(__name__)


def carry_over(
    name: str, part: Part | None, before: Family, model: Family, afresh: Collection[str]
) -> tuple[Part | None, set[str]]:
    """What stays of a stored part, and the keys that take fresh values. Slots go with the networks started `afresh`."""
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
    reset = {model.parts[each].name for each in afresh if each in model.networks}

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
    """The slots that the part should hold, and whether they are those of the new optimizer's rule."""
    if old:
        return list(old.slot_names), old.rule.name == new.rule.name
    # The part lay idle, perhaps while the rule changed. Only its keys can tell.
    slots = dict.fromkeys(slot[0] for slot in map(parse_slot_key, part.tensors) if slot)
    return list(slots), new.rule.name in rules_for(part.tensors) or slots.keys() == set(new.slot_names)
