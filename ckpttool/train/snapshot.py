"""A model's values at one moment, which training on leaves as they are."""

from pathlib import Path
from typing import TypeAlias

from ckpttool.backend import Value, tf
from ckpttool.checkpoint import Part
from ckpttool.families.family import Family
from ckpttool.nn.weight import Weight
from ckpttool.tensor import Tensor

Snapshot: TypeAlias = dict[Weight, Value]

_CGROUP = Path("/sys/fs/cgroup")


def take(model: Family, device: str | None = None) -> Snapshot:
    """On a variable's own device this copies nothing yet: TensorFlow does that when the variable next changes."""
    weights = [weight for holder in model.parts.values() for weight in holder.weights_by_key.values()]
    values = {weight: weight.value() for weight in weights}
    with tf.device(device):
        return {weight: tf.identity(value) if device else value for weight, value in values.items()}


def parts_of(model: Family, snapshot: Snapshot) -> list[Part]:
    def tensor(weight: Weight) -> Tensor:
        return Tensor.deferred(weight.dtype, weight.shape, lambda: memoryview(snapshot[weight]))

    return [
        Part(name, {key: tensor(weight) for key, weight in holder.weights_by_key.items()}, holder.role)
        for name, holder in model.parts.items()
    ]


def has_room_for(nbytes: int) -> bool:
    """Whether a copy of that size fits in memory, with half as much to spare."""
    import psutil

    return 1.5 * nbytes < min(psutil.virtual_memory().available, _container_room())


def _container_room() -> float:
    """A container has a limit of its own, and its file cache gives way."""
    try:
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return int((_CGROUP / "memory.max").read_text()) - int(usage["anon"])
    except (OSError, ValueError):  # no container, or no limit
        return float("inf")
