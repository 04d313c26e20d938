"""The random changes to a labelled face, in the order in which XSeg's training makes them."""

from typing import NamedTuple

import cv2
import numpy as np

from ckpttool.data import color, effects
from ckpttool.data.geometry import Placement, Warp
from ckpttool.tensor import Array

_SCALE = 0.05


class Labelled(NamedTuple):
    picture: Array
    mask: Array


def with_background(sample: Labelled, other: Labelled, random: np.random.Generator) -> Labelled:
    """The surroundings of `other`, turned and recoloured, show through those of `sample`."""
    placement = Placement.draw(random, len(other.mask), scale=0.1, flip=True, max_degrees=180, max_shift=0.1)
    outside = 1 - placement.mask(other.mask)[..., None]
    background = recolor(placement.picture(other.picture) * outside, random)
    weight = (1 - sample.mask[..., None]) * outside * (1 - random.uniform(0.15, 1))
    return Labelled(sample.picture + weight * (background - sample.picture), sample.mask)


def draw_distortion(random: np.random.Generator, resolution: int) -> tuple[Warp, Placement]:
    return Warp.draw(random, resolution), Placement.draw(random, resolution, scale=_SCALE, flip=True)


def distorted(sample: Labelled, random: np.random.Generator) -> Labelled:
    """Unlike a face model's target, the mask is warped too. It comes out as zeros and ones."""
    warp, placement = draw_distortion(random, len(sample.mask))
    mask = placement.mask(warp.picture(sample.mask), cv2.INTER_CUBIC)
    return Labelled(placement.picture(warp.picture(sample.picture)).clip(0, 1), (mask >= 0.5).astype(np.float32))


def degraded(sample: Labelled, random: np.random.Generator) -> Array:
    """The picture under other light and through a worse camera. Nothing moves, so the mask still fits."""

    def sometimes(effect: effects.Effect, picture: Array) -> Array:
        return effects.locally(effect, picture, random) if random.random() < 0.25 else picture

    picture = sample.picture
    for source in (sample.mask, 1 - sample.mask):
        if random.random() < 0.5:
            picture = effects.glow(picture, source, random)
    picture = effects.locally(recolor, picture, random)
    if random.random() < 0.5:
        picture = sometimes(effects.sharpen, picture)
    else:
        picture = sometimes(effects.defocus, sometimes(effects.motion_blur, picture))
    picture = sometimes(effects.lower_resolution, picture).clip(0, 1)
    return sometimes(effects.compress, picture)


def recolor(picture: Array, random: np.random.Generator) -> Array:
    return (color.turn_hue if random.random() < 0.5 else color.shift_levels)(picture, random)
