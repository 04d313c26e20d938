"""A model's values at one moment, which training on leaves as they are."""

from typing import TypeAlias

from ckpttool.backend import Value, tf
from ckpttool.checkpoint import Part
from ckpttool.families.family import Family
from ckpttool.nn.weight import Weight
from ckpttool.tensor import Tensor

Snapshot: TypeAlias = dict[Weight, Value]


def take(model: Family, device: str | None = None) -> Snapshot:
    """On a variable's own device this copies nothing yet: TensorFlow does that when the variable next changes."""
    weights = [weight for holder in model.parts.values() for weight in holder.weights_by_key.values()]
    values = {weight: weight.value() for weight in weights}
    with tf.device(device):
        return {weight: tf.identity(value) if device else value for weight, value in values.items()}


def parts_of(model: Family, snapshot: Snapshot) -> list[Part]:
    """For one save: all but scalars leave the snapshot as they are read, which frees or even spares their copies."""

    def tensor(weight: Weight) -> Tensor:
        fetch = snapshot.pop if weight.shape else snapshot.__getitem__
        return Tensor.deferred(weight.dtype, weight.shape, lambda: memoryview(fetch(weight)))

    return [
        Part(name, {key: tensor(weight) for key, weight in holder.weights_by_key.items()}, holder.role)
        for name, holder in model.parts.items()
    ]
