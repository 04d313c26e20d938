"""From a stored checkpoint, and what a user wants changed, to a live model."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckpttool import seeding
from ckpttool.checkpoint import STEP_KEY, Checkpoint, Part
from ckpttool.errors import InputError, concerning, suggest
from ckpttool.families.family import Family
from ckpttool.families.registry import build, known_family
from ckpttool.health.fit import misfit
from ckpttool.nn import Saveable
from ckpttool.optim import Optimizer
from ckpttool.options import Options
from ckpttool.store.location import Location
from ckpttool.table import Table
from ckpttool.tensor import Tensor, in_memory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Restored:
    model: Family
    state: Checkpoint
    """All that the model does not hold, such as the parts of a feature that is off. None of it is lazy."""
    seed: int


def restore(
    location: Location, *, options: Mapping[str, Any], reinit: Collection[str] = (), seed: int | None = None
) -> Restored:
    """No weight takes a fresh value unless the user asked for that, by `reinit` or by a change of options."""
    reading = location.read()
    for part, damage in reading.damage.items():
        if part not in reinit:
            raise damage
    with concerning(location.path):
        family = _family_of(reading.checkpoint)
        state = family.upgrade(reading.checkpoint)
        changes = family.options_type.read_changes(options)
        before = build(family, _readable(family.options_type, state.options, changes))
        _refuse_reshaping(before.options, changes, state.parts.keys() - set(reinit))
        state = replace(state, options=state.options | changes)
        model = build(family, state.options)
    for part in reinit:
        if part not in model.parts:
            raise InputError(f"{location.path}: the model has no part {part!r}. {suggest(part, model.parts)}")

    seed = next(each for each in (seed, state.seed, _default_seed(state)) if each is not None)
    created = [name for name in model.parts if name not in before.parts and name not in state.parts]
    restarted = model.restarted_parts(before.options.values)
    fresh = _fresh_keys(model, [*reinit, *created], restarted or (), _switched_optimizers(before, model))
    for name, holder in model.parts.items():
        values = _stored_values(location, name, holder, state.parts.get(name), fresh[name])
        holder.restore(values, seed=seeding.derive(seed, "fresh", state.iteration or 0))

    for notice in model.notices(state.options):
        log.warning("%s", notice)
    if created:
        log.warning("Created with fresh values: %s.", ", ".join(created))
    if restarted is not None:
        log.warning("Pretraining ends: the iteration, the loss history and %s start afresh.", ", ".join(restarted))
        state = replace(state, iteration=1, loss_history=Table(), previews=None)
    idle = [part for name, part in state.parts.items() if name not in model.parts]
    return Restored(model, _detached(replace(state, seed=seed, iteration=state.iteration or 1).with_parts(idle)), seed)


def _family_of(checkpoint: Checkpoint) -> type[Family]:
    if checkpoint.family is None:
        raise InputError(
            "these are tensors without a model's options, so they cannot be trained. Give the model folder."
        )
    family = known_family(checkpoint.family)
    if family is None:
        raise InputError(f"ckpt cannot train the family {checkpoint.family}; it can only inspect and convert it.")
    return family


def _readable(kind: type[Options], stored: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The stored options, less any that only a fork understands and that the user is replacing."""
    readable = dict(stored)
    for name in changes.keys() & stored.keys():
        try:
            kind.read_changes({name: stored[name]})
        except InputError:
            del readable[name]
    return readable


def _refuse_reshaping(before: Options, changes: Mapping[str, Any], parts: Collection[str]) -> None:
    for name, value in changes.items():
        option, old = before.declared()[name], before.values[name]
        if value != old and option.fixed:
            raise InputError(f"{name} was fixed at {old} when the model was made. For another, use `ckpt init`.")
        if value != old and option.shapes in parts:
            raise InputError(f"{name} fixes the shapes of {option.shapes}. To change it, add --reinit {option.shapes}.")


def _default_seed(state: Checkpoint) -> int:
    """From the model itself, so that two copies of it train alike."""
    return seeding.derive(state.iteration or 0, state.loss_history.values[-1:].tobytes().hex()) % 2**31


def _switched_optimizers(before: Family, model: Family) -> list[str]:
    switched = []
    for name, new in model.parts.items():
        old = before.parts.get(name)
        if isinstance(old, Optimizer) and isinstance(new, Optimizer) and old.rule.name != new.rule.name:
            log.warning("%s changes to %s, dropping its slots %s.", name, new.rule.name, ", ".join(old.rule.slots))
            switched.append(name)
    return switched


def _fresh_keys(
    model: Family, afresh: Collection[str], restarted: Collection[str], switched: Collection[str]
) -> dict[str, set[str]]:
    """By part, the keys that take fresh values. Slots go with parts started `afresh`, but not with `restarted` ones."""
    owners = {weight for name in afresh for weight in model.parts[name].weights}
    fresh = {}
    for name, holder in model.parts.items():
        fresh[name] = set(holder.weights_by_key) if name in afresh or name in restarted else set()
        if isinstance(holder, Optimizer):
            reset = holder.trained if name in switched else owners.intersection(holder.trained)
            fresh[name].update(key for weight in reset for key in holder.slot_keys(weight))
    return fresh


def _stored_values(
    location: Location, name: str, holder: Saveable, part: Part | None, fresh: set[str]
) -> dict[str, Tensor]:
    tensors = part.tensors if part else {}
    if holder.weights_by_key.keys() - fresh <= {STEP_KEY} and fresh:
        # What else is stored may be of another rule, or of other shapes.
        return {key: tensors[key] for key in {STEP_KEY} - fresh if key in tensors}
    if damage := misfit(holder, name, part, location.part_path(name), fresh):
        raise damage
    return {key: tensor for key, tensor in tensors.items() if key not in fresh}


def _detached(state: Checkpoint) -> Checkpoint:
    """Saving in place replaces the files from which lazy tensors would be read."""
    state = state.map(lambda _part, _key, tensor: in_memory(tensor))
    return replace(
        state, options=in_memory(state.options), previews=in_memory(state.previews), extras=in_memory(state.extras)
    )
