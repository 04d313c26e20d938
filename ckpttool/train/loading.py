"""Reading a stored model in order to compute with it."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import DamageError, concerning
from ckpttool.families.family import Family
from ckpttool.families.inference import infer_options
from ckpttool.families.registry import AnyFamily, known_family
from ckpttool.health.rebuilding import with_defaults
from ckpttool.store.location import STATE, Location
from ckpttool.tensor import in_memory
from ckpttool.train.restore import restore

log = logging.getLogger(__name__)


def model_at(location: Location, family: AnyFamily | None) -> Family:
    restored = restore(read_stored(location), location, options={}, family=family, may_lack=["optimizer"])
    for holder in restored.model.parts.values():
        for weight in holder.weights_by_key.values():
            weight.assign(in_memory(weight.tensor()))  # now, as a training run may replace the files
    return restored.model


def read_stored(
    location: Location, options: Mapping[str, Any] | None = None, reinit: Collection[str] = ()
) -> Checkpoint:
    """Refuses damage, but in the parts to `reinit`. Without a `data.dat`, the shapes and `options` stand in for it."""
    reading = location.read()
    for part, damage in reading.damage.items():
        if part not in reinit and not (part == STATE and damage.code == "missing-state"):
            raise damage
    if STATE not in reading.damage:
        return reading.checkpoint
    with concerning(location.path):
        return _with_inferred_state(reading.checkpoint, options or {}, reading.damage[STATE])


def _with_inferred_state(checkpoint: Checkpoint, given: Mapping[str, Any], loss: DamageError) -> Checkpoint:
    family = known_family(checkpoint.family)
    if family is None:
        raise loss
    inference = infer_options(family.name, checkpoint.parts)
    if unknown := [name for name in inference.unknown if name not in given]:
        flags = " ".join(f"--set {name}=..." for name in unknown)
        remedy = f"Run `ckpt repair`, or give what the weights' shapes cannot tell: {flags}"
        raise DamageError(loss.path, loss.code, loss.cause, remedy)
    log.warning("%s is missing. Options come from the shapes; those for training take their defaults.", loss.path)
    chosen = family.options_type.read_changes({name: given[name] for name in inference.unknown}, {})
    steps = [part.step or 0 for part in checkpoint.parts.values()]
    return with_defaults(replace(checkpoint, options=inference.options | chosen, iteration=max([1, *steps])))
