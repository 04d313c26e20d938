"""Putting a trained model's weights and optimizer slots into a larger model. Reads no tensor data until it is saved.

Each weight's `Axes` say where its old values go, so nothing here knows a layer by name. A wider layer computes what it
did before, because each new channel has zeros in either its incoming or its outgoing weights. The other side is random,
so the new channels differ from each other and get gradients. For a higher resolution, the flattened feature maps that
dense layers read and write are resampled.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ckpttool import seeding
from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.families.dfl.face_swap import ConfigurableSwapFamily
from ckpttool.models.fit import optimizer_of
from ckpttool.models.slots import Slot, rule_name, slots_of, starting_value
from ckpttool.models.surgery import reinitialized
from ckpttool.nn import Saveable, Weight
from ckpttool.nn.axes import Axes, Channels
from ckpttool.optim.keys import EMA, EMA_COUNT
from ckpttool.optim.rules import RULES
from ckpttool.tensor import Array, Tensor
from ckpttool.text import some_of

# Stands in for a factor of zero. It is far below float32's rounding, so it changes no output. Real zeros would look to
# `verify` like a lost disk block.
_NEGLIGIBLE = 2.0**-32
# What the optimizer takes a new weight's gradient to have been, relative to those of the old weights. A smaller value
# makes the loss rise more in the first steps, and a larger one delays the new weights' learning.
_ASSUMED_GRADIENT = 0.3

log = logging.getLogger(__name__)


def grown(checkpoint: Checkpoint, small: ConfigurableSwapFamily, large: ConfigurableSwapFamily) -> Checkpoint:
    """Return a checkpoint of the model `small` with its tensors grown to fit `large`. Its seed draws new weights."""
    old_networks, result = small.possible_networks(), checkpoint
    for name, network in large.possible_networks().items():
        if name not in checkpoint.parts:
            continue
        old, stored = old_networks[name].weights_by_key, checkpoint.parts[name].tensors
        is_alike = old.keys() == network.weights_by_key.keys() == stored.keys()
        if is_alike and all(weight.fits(stored[key].shape) for key, weight in old.items()):
            result = _with_network_grown(result, name, old_networks[name], network)
        else:  # only a discriminator: the code discriminator's depth follows the resolution
            log.warning("%s has other layers in the larger model, so it starts afresh.", name)
            result = _with_network_restarted(result, name, large)
    frozen = {name.partition("/")[0] for phase in large.phases for name in phase.frozen}
    if idle := [name for name in frozen if result.parts[name].size != checkpoint.parts[name].size]:
        log.warning("While random_warp is off, %s does not train, so its new weights cannot learn.", some_of(idle))
    return result


def is_exact(small: ConfigurableSwapFamily, large: ConfigurableSwapFamily) -> bool:
    """Return whether `large`, once grown from `small`, gives the same outputs."""
    return all(
        old.side == new.side and not (new.is_split and new.count % old.count)
        for name, network in large.networks.items()
        for key, weight in network.weights.items()
        for old, new in zip(small.networks[name].weights[key].axes or (), weight.axes or (), strict=True)
        if old and new
    )


@dataclass(frozen=True)
class _AxisGrowth:
    """How one axis of a weight grows."""

    old: Channels
    new: Channels

    @property
    def gain(self) -> float:
        """The factor by which the values of the old channels are amplified."""
        return math.sqrt(self.new.count / self.old.count) if self.new.keeps_mean_square else 1

    def places(self) -> Array:
        """Return the indices that the old channels take along the new axis."""
        old, new = self.old, self.new
        # When split, channel i changes sides at the fraction (i + 1) / count, or at the nearest one below that.
        channels = np.arange(1, old.count + 1) * new.count // old.count - 1 if new.is_split else np.arange(old.count)
        return np.arange(new.size).reshape(new.blocks, new.count, -1)[:, channels].ravel()

    def resampled(self, values: Array, axis: int) -> Array:
        """Enlarge the flattened feature maps along an axis by bilinear interpolation."""
        old, new = self.old.side, self.new.side
        if old == new:
            return values
        centres = (np.arange(new) + 0.5) * old / new - 0.5
        along_side = np.array([np.interp(centres, np.arange(old), cell) for cell in np.eye(old)], np.float32)
        values = np.moveaxis(values, axis, -1)
        maps = values.reshape(-1, old * old) @ np.kron(along_side, along_side)
        maps = maps.reshape(*values.shape[:-1], -1)
        return np.asarray(np.moveaxis(maps, -1, axis))


class _WeightGrowth:
    """How one weight grows, and its slots with it. `seed` draws its new values."""

    def __init__(self, old: Axes, new: Axes, weight: Weight, seed: int) -> None:
        self._inputs = _AxisGrowth(old.inputs, new.inputs) if old.inputs and new.inputs else None
        self._outputs = _AxisGrowth(old.outputs, new.outputs)
        self._fresh = weight.fresh(seed)
        self._factor = self._outputs.gain
        if self._inputs:  # it undoes its inputs' gain, and sums over more pixels at a higher resolution
            self._factor *= (self._inputs.old.side / self._inputs.new.side) ** 2 / self._inputs.gain

    def weight(self, values: Array) -> Array:
        """Return the grown weight, or its grown moving average."""
        result = self._fresh.read()
        result[..., self._is_zero()] *= _NEGLIGIBLE
        return self._put(values * self._factor, result)

    def slot(self, values: Array, start: float, divisor_power: int | None) -> Array:
        """Return a grown slot, whose value in a fresh optimizer is `start`. `Rule.divisors` gives `divisor_power`.

        The new weights that are zero get a full gradient at once, and their steps change the outputs. With a fresh
        divisor, those steps would be several times the learning rate, so theirs comes from the old weights' mean. The
        random weights' gradients grow from nothing, and anything but a fresh divisor would keep them still.
        """
        values = values / self._factor ** (1 if divisor_power is None else divisor_power)  # as the gradient scales
        result = np.full(self._fresh.shape, start, np.float32)
        if divisor_power:
            result[..., self._is_zero()] = values.mean(dtype=np.float64) * _ASSUMED_GRADIENT**divisor_power
        return self._put(values, result)

    def _is_zero(self) -> Array:
        """Return for each output whether its new weights start at zero. An old output's are those of the new inputs."""
        is_zero = np.full(self._outputs.new.size, self._outputs.new.starts_at_zero)
        is_zero[self._outputs.places()] = not (self._inputs and self._inputs.new.starts_at_zero)
        return is_zero

    def _put(self, values: Array, into: Array) -> Array:
        """Write old values to their places in an array of the new shape, and return that."""
        values = self._outputs.resampled(values, -1)
        if self._inputs:
            into[..., self._inputs.places()[:, None], self._outputs.places()] = self._inputs.resampled(values, -2)
        else:
            into[self._outputs.places()] = values
        return into


def _with_network_grown(checkpoint: Checkpoint, name: str, small: Saveable, large: Saveable) -> Checkpoint:
    """Grow a network's weights, and their slots in whichever optimizer holds them."""
    old, new = small.weights_by_key, large.weights_by_key
    growths = {
        key: _WeightGrowth(axes, weight.axes, weight, seeding.derive(checkpoint.seed or 0, "grown", name, key))
        for key, weight in new.items()
        if (axes := old[key].axes) and weight.axes and axes != weight.axes
    }
    slots = {(slot.optimizer, key): slot for slot, key in slots_of(checkpoint, name).items()}

    def grown_tensor(part: Part, key: str, tensor: Tensor) -> Tensor:
        slot = slots.get((part.name, key))
        owner = key if part.name == name else slot.weight if slot and slot.name != EMA_COUNT else ""
        if owner not in growths or not old[owner].fits(tensor.shape):
            return tensor
        compute = _for_slot(growths[owner], slot, checkpoint) if slot else growths[owner].weight
        source = tensor.reshape(old[owner].shape).astype(old[owner].dtype)
        return Tensor.deferred(new[owner].dtype, new[owner].shape, lambda: compute(source.read()))

    return checkpoint.map(grown_tensor)


def _for_slot(growth: _WeightGrowth, slot: Slot, checkpoint: Checkpoint) -> Callable[[Array], Array]:
    if slot.name == EMA:
        return growth.weight
    rule = rule_name(checkpoint.parts[slot.optimizer], checkpoint.options)
    power = RULES[rule].divisors.get(slot.name) if rule else None
    return partial(growth.slot, start=starting_value(slot, checkpoint), divisor_power=power)


def _with_network_restarted(checkpoint: Checkpoint, name: str, model: ConfigurableSwapFamily) -> Checkpoint:
    """Reinitialize a discriminator and its optimizer. If it is off, drop both: switching it on creates them."""
    if name not in model.parts:
        dropped = {name, *(slot.optimizer for slot in slots_of(checkpoint, name))}
        return checkpoint.with_parts(part for part in checkpoint.parts.values() if part.name not in dropped)
    for part in (name, optimizer_of(model, name)):
        if part in checkpoint.parts:
            fresh = reinitialized(model, checkpoint, part, {})
            checkpoint = replace(checkpoint, parts=checkpoint.parts | {part: fresh})
    return checkpoint
