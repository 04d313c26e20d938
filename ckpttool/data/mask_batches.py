"""Batches for XSeg, which learns to segment a face: augmented pictures, with their masks as targets."""

import logging
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import cv2
import numpy as np

from ckpttool import seeding
from ckpttool.data import augment, masks
from ckpttool.data.alignment import FACE_TYPE_OPTIONS, Crop
from ckpttool.data.augment import Placement, Warp
from ckpttool.data.batches import BatchSource, MaskRecipe, PendingBatch, Sampling, filled_by
from ckpttool.data.face import Face
from ckpttool.data.faceset import Faceset
from ckpttool.errors import InputError
from ckpttool.formats.source import holding_files
from ckpttool.options import exact_choice, validate
from ckpttool.tensor import Array

log = logging.getLogger(__name__)

_SCALE = 0.05  # faces are zoomed in or out by a factor of up to 1 + _SCALE


class Labelled(NamedTuple):
    """A picture, and the mask that XSeg should predict for it."""

    picture: Array
    mask: Array


class MaskBatches(BatchSource):
    """Batches of `input` and `target`, channel-last, drawn from all the facesets together."""

    def __init__(self, facesets: Sequence[Faceset], recipe: MaskRecipe, sampling: Sampling) -> None:
        validate("face_type", recipe.face_type, exact_choice(FACE_TYPE_OPTIONS))
        augment.disable_opencv_threads()
        self._recipe = recipe
        self._sampling = sampling
        faces = [face for faceset in facesets for face in faceset.faces]
        paths = " and ".join(dict.fromkeys(str(faceset.path) for faceset in facesets))
        self._faces = faces if recipe.pretrain else labelled_faces(faces, paths)

    def submit(self, iteration: int, pool: Executor) -> PendingBatch:
        indices = self._sampling.indices(len(self._faces), iteration, "labelled").tolist()
        shape = (len(indices), self._recipe.resolution, self._recipe.resolution)
        pictures, targets = np.empty((*shape, 3), np.float32), np.empty((*shape, 1), np.float32)
        sample = self._pretraining_sample if self._recipe.pretrain else self._training_sample

        def write(row: int, slot: int) -> None:
            random = seeding.generator(self._sampling.seed, "masks", iteration, slot)
            pictures[row], targets[row, ..., 0] = sample(indices[row], random)

        samples = [pool.submit(write, row, slot) for row, slot in enumerate(self._sampling.slots)]
        return filled_by(samples, {"input": pictures, "target": targets})

    def _pretraining_sample(self, index: int, random: np.random.Generator) -> Labelled:
        face = self._faces[index]
        warp, placement = draw_distortion(random, self._recipe.resolution)
        picture = warp.then(placement).apply(self._crop(face).apply_to_picture(face.picture())).clip(0, 1)
        return Labelled(picture, cv2.cvtColor(picture, cv2.COLOR_BGR2GRAY))

    def _training_sample(self, index: int, random: np.random.Generator) -> Labelled:
        sample = self._labelled(self._faces[index])
        if random.random() < 0.5:
            count = len(self._faces)
            other = (index + random.integers(1, max(2, count))) % count  # a lone face is its own background
            sample = with_background(sample, self._labelled(self._faces[other]), random)
        sample = distorted(sample, random)
        return Labelled(degraded(sample, random), sample.mask)

    def _labelled(self, face: Face) -> Labelled:
        crop = self._crop(face)
        with holding_files():  # the picture and the applied mask are in the same file
            return Labelled(crop.apply_lanczos(face.picture()), crop.apply_lanczos(masks.label_mask(face)))

    def _crop(self, face: Face) -> Crop:
        return Crop.of(face, FACE_TYPE_OPTIONS[self._recipe.face_type], self._recipe.resolution)


def labelled_faces(faces: Sequence[Face], paths: str) -> list[Face]:
    """Return the faces with drawn outlines. Only if there are none, return those with an applied mask.

    Applied masks are second best because they are an earlier model's predictions.
    """
    if drawn := [face for face in faces if face.polygons]:
        return drawn
    if applied := [face for face in faces if face.stored_mask is not None]:
        log.warning("%s: no face has a drawn outline, so XSeg learns from the masks that were applied.", paths)
        return applied
    raise InputError(
        f"{paths}: no face has a drawn outline or an applied mask, so XSeg has nothing to learn from. "
        "Label some faces in DeepFaceLab's XSeg editor, or pretrain with --set pretrain=true."
    )


def with_background(sample: Labelled, other: Labelled, random: np.random.Generator) -> Labelled:
    """Blend the background of `other`, rotated and recoloured, into the background of `sample`."""
    placement = Placement.draw(random, len(other.mask), scale=0.1, flip=True, max_degrees=180, max_shift=0.1)
    outside = 1 - placement.apply_to_mask(other.mask)
    background = recolor(placement.apply_to_picture(other.picture) * augment.per_channel(outside), random)
    weight = augment.per_channel((1 - sample.mask) * outside * (1 - random.uniform(0.15, 1)))
    return Labelled(sample.picture + weight * (background - sample.picture), sample.mask)


def draw_distortion(random: np.random.Generator, resolution: int) -> tuple[Warp, Placement]:
    return Warp.draw(random, resolution), Placement.draw(random, resolution, scale=_SCALE, flip=True)


def distorted(sample: Labelled, random: np.random.Generator) -> Labelled:
    """Warp and move both the picture and the mask, unlike a face model's target. The mask comes out as 0 and 1."""
    warp, placement = draw_distortion(random, len(sample.mask))
    warp = warp.then(placement)
    # Where the picture only repeats its border, the mask is 0.
    mask = warp.apply(sample.mask) * placement.apply_to_mask(np.ones_like(sample.mask))
    return Labelled(warp.apply(sample.picture).clip(0, 1), (mask >= 0.5).astype(np.float32))


def degraded(sample: Labelled, random: np.random.Generator) -> Array:
    """Return the picture with random lighting and camera flaws. Nothing moves, so the mask still fits."""

    def sometimes(effect: augment.Effect, picture: Array) -> Array:
        return augment.locally(effect, picture, random) if random.random() < 0.25 else picture

    picture = sample.picture
    for source in (sample.mask, 1 - sample.mask):
        if random.random() < 0.5:
            picture = augment.glow(picture, source, random)
    picture = augment.locally(recolor, picture, random)
    if random.random() < 0.5:
        picture = sometimes(augment.sharpen, picture)
    else:
        picture = sometimes(augment.defocus, sometimes(augment.motion_blur, picture))
    picture = sometimes(augment.lower_resolution, picture).clip(0, 1)
    return sometimes(augment.compress, picture)


def recolor(picture: Array, random: np.random.Generator) -> Array:
    """Randomly change either the hue or the levels."""
    return (augment.turn_hue if random.random() < 0.5 else augment.shift_levels)(picture, random)
