"""Fresh values for what training can do without for a while: optimizer slots and discriminators."""

from collections.abc import Mapping
from dataclasses import replace

from ckpttool import seeding
from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.errors import InputError
from ckpttool.families.family import Family
from ckpttool.families.registry import build, family_of
from ckpttool.optim import Optimizer
from ckpttool.tensor import Tensor


def blueprint(checkpoint: Checkpoint) -> Family | None:
    """The model that the options describe, if ckpt knows how to build it."""
    family = family_of(checkpoint)
    try:
        return build(family, family.upgrade(checkpoint).options) if family else None
    except InputError:
        return None


def optimizer_of(model: Family, network: str) -> str | None:
    """The part that trains a network. AMP's inters have none, and keep their first values for ever."""
    weights = model.parts[network].weights.keys()
    optimizers = {name: part for name, part in model.parts.items() if isinstance(part, Optimizer)}
    return next((name for name, optimizer in optimizers.items() if weights & optimizer.trained.keys()), None)


def is_discriminator(model: Family, network: str) -> bool:
    optimizer = optimizer_of(model, network)
    return optimizer is not None and model.parts[optimizer] is not model.phases[0].optimizer


def restarted(model: Family, checkpoint: Checkpoint, name: str, kept: Mapping[str, Tensor]) -> Part:
    """Return the part with its starting values, but for the tensors in `kept`, which may have keys of their own."""
    for network, holder in model.parts.items():  # a moving average starts from its weight
        stored = checkpoint.parts[network].tensors if holder.role == "weights" and network in checkpoint.parts else {}
        for key, weight in holder.weights_by_key.items():
            if key in stored and weight.fits(stored[key].shape):
                weight.assign(stored[key])
    holder = model.parts[name]
    holder.init(seeding.derive(checkpoint.seed or 0, "fresh", checkpoint.iteration or 0))
    part = holder.as_part(name)
    return replace(part, tensors=part.tensors | dict(kept))
