"""A model's values at one moment, which training on leaves as they are."""

from collections import Counter
from typing import TypeAlias

from ckpttool.backend import Value, tf
from ckpttool.checkpoint import Part
from ckpttool.families.family import Family
from ckpttool.nn.weight import Weight
from ckpttool.tensor import Tensor

Snapshot: TypeAlias = dict[Weight, Value]


def take(model: Family, device: str | None = None) -> Snapshot:
    """On a variable's own device this copies nothing yet: TensorFlow does that when the variable next changes."""
    values = {weight: weight.value() for weight in _uses(model)}
    with tf.device(device):
        return {weight: tf.identity(value) if device else value for weight, value in values.items()}


def parts_of(model: Family, snapshot: Snapshot) -> list[Part]:
    """For one save: what is read only once then leaves the snapshot, which frees or even spares its copy."""
    uses = _uses(model)

    def tensor(weight: Weight) -> Tensor:
        fetch = snapshot.pop if weight.shape and uses[weight] == 1 else snapshot.__getitem__
        return Tensor.deferred(weight.dtype, weight.shape, lambda: memoryview(fetch(weight)))

    return [
        Part(name, {key: tensor(weight) for key, weight in holder.weights_by_key.items()}, holder.role)
        for name, holder in model.parts.items()
    ]


def _uses(model: Family) -> Counter[Weight]:
    """Two networks may share a layer."""
    return Counter(weight for holder in model.parts.values() for weight in holder.weights_by_key.values())
