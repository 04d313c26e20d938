"""For five days of January 2020, DeepFaceLab flattened pictures channel-last. Such dense layers need reordering."""

from functools import partial

from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.families.dfl.autoencoder import Inter
from ckpttool.families.family import Family
from ckpttool.optim.keys import parse_slot_key
from ckpttool.tensor import Array, Tensor


def upgrade(checkpoint: Checkpoint, model: Family) -> Checkpoint:
    """A file of those days is known by its biases, or their slots, which had axes of size 1."""
    old = {name for name, part in checkpoint.parts.items() if name in model.parts and _is_old(part)}
    inters = {name: network for name, network in model.networks.items() if isinstance(network, Inter)}
    if not old:
        return checkpoint

    def reordered(part: Part, key: str, tensor: Tensor) -> Tensor:
        weight = model.parts[part.name].weights_by_key.get(key) if part.name in old else None
        if weight is None or not weight.fits(tensor.shape):
            return tensor
        tensor = tensor.reshape(weight.shape)
        slot = parse_slot_key(key) if part.role == "optimizer" else None
        owner, _, path = (slot[1] if slot else f"{part.name}/{key}").partition("/")
        if owner not in inters or path not in ("dense1/weight:0", "dense2/weight:0", "dense2/bias:0"):
            return tensor
        is_input = path.startswith("dense1")
        axis, side = (0, inters[owner].in_side) if is_input else (len(tensor.shape) - 1, inters[owner].side)
        return Tensor.deferred(tensor.dtype, tensor.shape, partial(_channel_first, tensor, axis, side))

    return checkpoint.map(reordered)


def _is_old(part: Part) -> bool:
    return any(key.endswith(("bias:0", "bias_0:0")) and len(t.shape) > 1 for key, t in part.tensors.items())


def _channel_first(tensor: Tensor, axis: int, side: int) -> Array:
    """`axis` runs over a flattened picture with this side."""
    pixels_by_channels = (*tensor.shape[:axis], side * side, -1, *tensor.shape[axis + 1 :])
    return tensor.read().reshape(pixels_by_channels).swapaxes(axis, axis + 1)
