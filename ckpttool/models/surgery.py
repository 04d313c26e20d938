"""Replacing, swapping and reinitializing the parts of a checkpoint. Reads no tensor data.

A network's optimizer slots and moving averages move together with its weights.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace

from ckpttool import seeding
from ckpttool.arithmetic.cast import Cast
from ckpttool.arithmetic.difference import first_few, option_mismatches, tensor_mismatches
from ckpttool.arithmetic.pairing import plain_keys
from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.errors import InputError, suggest
from ckpttool.families.dfl.files import DECODERS
from ckpttool.families.family import Family
from ckpttool.models.slots import Slot, fresh_slot, rule_name, slots_of
from ckpttool.optim.keys import EMA
from ckpttool.tensor import Tensor

log = logging.getLogger(__name__)


def with_part_of(checkpoint: Checkpoint, name: str, source: Checkpoint, label: str) -> Checkpoint:
    """Return the checkpoint with the part `name` taken from `source`, which is called `label` in errors.

    If `source` is a single weight file, its one part is taken whatever its name.
    """
    if name not in checkpoint.parts:
        raise InputError(f"the model has no part {name!r}. {suggest(name, checkpoint.parts)}")
    if name not in source.parts and not source.is_lone_part:
        raise InputError(
            f"{label} has no part {name}, but {', '.join(source.parts)}. To take one of these, give its file."
        )
    part = source.parts.get(name) or next(iter(source.parts.values()))
    mismatches = tensor_mismatches(_by_plain_key(checkpoint.parts[name]), _by_plain_key(part))
    if mismatches := mismatches or option_mismatches(checkpoint, source, [name]):
        raise InputError(
            f"the {name} of {label} does not fit: {first_few(mismatches)}. Take it from a model like this one."
        )
    return _with_part_replaced(checkpoint, name, source, part)


def with_decoders_swapped(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint with the src and dst decoders exchanged."""
    if not set(DECODERS) <= checkpoint.parts.keys():
        raise InputError("the model has no decoder_src and decoder_dst to swap. Only df and Quick96 have two decoders.")
    src, dst = (checkpoint.parts[name] for name in DECODERS)
    if mismatches := tensor_mismatches(_by_plain_key(src), _by_plain_key(dst)):
        raise InputError(f"{dst.name} does not fit in the place of {src.name}: {first_few(mismatches)}.")
    return _with_part_replaced(_with_part_replaced(checkpoint, src.name, checkpoint, dst), dst.name, checkpoint, src)


def with_averaged_weights(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint with each weight set to its moving average, if it has one. The slots do not change."""
    averages = {name: _averages(checkpoint, part) for name, part in checkpoint.parts.items() if part.role == "weights"}
    if not any(averages.values()):
        remedy = "Training with --set ema_decay=0.999 makes them."
        if checkpoint.nesting is not None:  # PyTorch's scripts store them as a network of their own
            remedy = "If they are a part of the file, such as ema, take it out with `ckpt convert --part`."
        raise InputError(f"the model keeps no averaged weights. {remedy}")
    for name, tensors in averages.items():
        checkpoint = _with_tensors(checkpoint, name, tensors)
    return checkpoint


def reinitialized(model: Family, checkpoint: Checkpoint, name: str, kept: Mapping[str, Tensor]) -> Part:
    """Return a part with fresh values, except for the tensors in `kept`, which may also add keys."""
    for network, holder in model.parts.items():  # a moving average starts from its weight
        stored = checkpoint.parts[network].tensors if holder.role == "weights" and network in checkpoint.parts else {}
        for key, weight in holder.weights_by_key.items():
            if key in stored and weight.fits(stored[key].shape):
                weight.assign(stored[key])
    holder = model.parts[name]
    holder.init(seeding.derive(checkpoint.seed or 0, "fresh", checkpoint.iteration or 0))
    part = holder.as_part(name)
    return replace(part, tensors=part.tensors | dict(kept))


def _averages(checkpoint: Checkpoint, network: Part) -> dict[str, Tensor]:
    """Return a network's moving averages by weight key, whether stored in ckpt's layout or in TensorFlow's."""
    own = {
        slot.weight: checkpoint.parts[slot.optimizer].tensors[key]
        for slot, key in slots_of(checkpoint, network.name).items()
        if slot.name == EMA
    }
    parts = checkpoint.parts.values()
    own |= {r.owner: p.tensors[key] for p in parts for key, r in p.roles.items() if r.kind == "ema" and r.owner}
    return {key: tensor for key, tensor in own.items() if key in network.tensors}


def _with_part_replaced(checkpoint: Checkpoint, name: str, source: Checkpoint, part: Part) -> Checkpoint:
    """Replace the network `name` by `part` of `source`, and its slots by the source's or else by fresh ones."""
    theirs = _by_plain_key(part)
    weights = {key: theirs[plain] for plain, key in plain_keys(checkpoint.parts[name]).items()}
    ours, reusable = slots_of(checkpoint, name), _reusable_slots(checkpoint, source, part.name)
    result = _with_tensors(checkpoint, name, weights)
    for optimizer in dict.fromkeys(slot.optimizer for slot in ours):
        slots = {
            key: reusable.get(slot) or fresh_slot(slot, key, result, name)
            for slot, key in ours.items()
            if slot.optimizer == optimizer
        }
        result = _with_tensors(result, optimizer, slots)
    if any(slot not in reusable and not slot.is_average for slot in ours):
        log.warning("%s comes without slots for this optimizer, so they start afresh.", name)
    return result


def _reusable_slots(checkpoint: Checkpoint, source: Checkpoint, part: str) -> dict[Slot, Tensor]:
    """Return the source's slots that mean the same here: all averages, and the rest if the rule is the same."""
    shared = checkpoint.parts.keys() & source.parts.keys()
    same_rule = {
        name for name in shared if len({rule_name(c.parts[name], c.options) for c in (checkpoint, source)}) == 1
    }
    return {
        slot: source.parts[slot.optimizer].tensors[key]
        for slot, key in slots_of(source, part).items()
        if slot.is_average or slot.optimizer in same_rule
    }


def _with_tensors(checkpoint: Checkpoint, name: str, tensors: dict[str, Tensor]) -> Checkpoint:
    """Replace tensors of a part, casting them to the old dtypes.

    They also take the old shapes, unless their size differs, as that of an average's per-row counts can.
    """

    def fitted(key: str, old: Tensor) -> Tensor:
        new = tensors.get(key, old)
        new = new.reshape(old.shape) if new.size == old.size else new
        return Cast(old.dtype).tensor(new, f"{name}/{key}")

    return replace(checkpoint, parts=checkpoint.parts | {name: checkpoint.parts[name].map(fitted)})


def _by_plain_key(part: Part) -> dict[str, Tensor]:
    return {name: part.tensors[key] for name, key in plain_keys(part).items()}
