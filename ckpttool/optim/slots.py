"""Which of the optimizers' tensors belong to a network, told from the keys alone so that no class is needed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np

from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.errors import InputError
from ckpttool.optim.keys import EMA, EMA_COUNT, parse_slot_key, rules_for
from ckpttool.optim.rules import RULES
from ckpttool.tensor import Tensor


class Slot(NamedTuple):
    optimizer: str
    name: str
    weight: str
    """The weight's key in its own part."""

    @property
    def is_average(self) -> bool:
        return self.name in (EMA, EMA_COUNT)


def slots_of(checkpoint: Checkpoint, part: str) -> dict[Slot, str]:
    """Each slot of the part's weights, with its key in its optimizer."""
    by_scope: defaultdict[str, dict[Slot, str]] = defaultdict(dict)
    for optimizer in checkpoint.parts.values():
        for key in optimizer.tensors if optimizer.role == "optimizer" else ():
            if parsed := parse_slot_key(key):
                scope, _, weight = parsed[1].partition("/")
                by_scope[scope][Slot(optimizer.name, parsed[0], weight)] = key

    if part in by_scope:
        return by_scope[part]
    # Slot keys have the network's own name, which need not be its file's: SAEHD's GAN is D_src.
    scopes = [scope for scope, slots in by_scope.items() if part in _owners(checkpoint, scope, slots)]
    if scopes[1:]:
        raise InputError(f"the slots of {part} may be those of {' or of '.join(scopes)}. Name it after its part.")
    return by_scope[scopes[0]] if scopes else {}


def _owners(checkpoint: Checkpoint, scope: str, slots: Iterable[Slot]) -> list[str]:
    """The smallest parts with all these weights. The GAN has every key of the code discriminator, and more."""
    weights = {slot.weight for slot in slots}
    counts = {name: len(part.tensors) for name, part in checkpoint.parts.items() if weights <= part.tensors.keys()}
    return [scope] if scope in counts else [name for name, count in counts.items() if count == min(counts.values())]


def rule_name(optimizer: Part, options: Mapping[str, Any]) -> str | None:
    """Several rules name their slots alike, and only the options tell those apart."""
    rules = rules_for(optimizer.tensors)
    return next((rule for rule in rules if rule == options.get("optimizer")), next(iter(rules), None))


def fresh_slot(slot: Slot, key: str, checkpoint: Checkpoint, network: str) -> Tensor:
    """Return the starting value of `network`'s slot that is stored under `key`. An average starts as its weight."""
    if slot.name == EMA:
        return checkpoint.parts[network].tensors[slot.weight]
    old, value = checkpoint.parts[slot.optimizer].tensors[key], _starting_value(slot, checkpoint)
    return Tensor.deferred(old.dtype, old.shape, lambda: np.full(old.shape, value, old.dtype))


def _starting_value(slot: Slot, checkpoint: Checkpoint) -> float:
    name = rule_name(checkpoint.parts[slot.optimizer], checkpoint.options)
    if name is None or slot.is_average:
        return 0
    rule, options = RULES[name], checkpoint.options
    return rule(**{each.name: options[each.name] for each in fields(rule) if each.name in options}).start(slot.name)
