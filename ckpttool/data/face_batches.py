"""Batches for the face-swapping models: augmented src and dst faces with their masks."""

from concurrent.futures import Executor, Future
from dataclasses import dataclass

import cv2
import numpy as np

from ckpttool import seeding
from ckpttool.data import color, masks
from ckpttool.data.alignment import FACE_TYPE_OPTIONS, Crop
from ckpttool.data.augment import Placement, Warp, disable_opencv_threads, shift_hsv
from ckpttool.data.batches import Augmentation, Batch, BatchSource, FaceRecipe, PendingBatch, Sampling, filled_by
from ckpttool.data.face import Face, FaceType
from ckpttool.data.faceset import Faceset
from ckpttool.errors import InputError
from ckpttool.formats.source import holding_files
from ckpttool.options import exact_choice, validate
from ckpttool.tensor import Array

_CHANNELS = {"warped": 3, "target": 3, "mask": 1, "eyes_mouth": 1}
_FACE_TYPES = FACE_TYPE_OPTIONS | {"custom": FaceType.MVE_CUSTOM}
_COLOR_TRANSFER = exact_choice(["none", *color.TRANSFERS, *color.RANDOM_TRANSFERS])


@dataclass(frozen=True)
class _Side:
    """The faces of src or of dst. `opposite` is the other side's, which supply the colours for colour transfer."""

    name: str
    faceset: Faceset
    opposite: Faceset
    augmentation: Augmentation


class FaceBatches(BatchSource):
    """Batches of `warped_src`, `target_src`, `mask_src`, `eyes_mouth_src` and the same four for dst.

    All are float32 and channel-last. The warped picture is the model's input.
    """

    def __init__(self, src_faceset: Faceset, dst_faceset: Faceset, recipe: FaceRecipe, sampling: Sampling) -> None:
        validate("face_type", recipe.face_type, exact_choice(_FACE_TYPES))
        for augmentation in (recipe.src, recipe.dst):
            validate("ct_mode", augmentation.color_transfer, _COLOR_TRANSFER)
        disable_opencv_threads()
        self._resolution = recipe.resolution
        self._face_type = _FACE_TYPES[recipe.face_type]
        self._recipe = recipe
        self._sampling = sampling
        if self._face_type is FaceType.MVE_CUSTOM:
            _require_custom(src_faceset)
            _require_custom(dst_faceset)
        self._sides = (
            _Side("src", src_faceset, dst_faceset, recipe.src),
            _Side("dst", dst_faceset, src_faceset, recipe.dst),
        )

    def submit(self, iteration: int, pool: Executor) -> PendingBatch:
        shape = (len(self._sampling.slots), self._resolution, self._resolution)
        batch: Batch = {}
        samples = []
        for side in self._sides:
            arrays = {kind: np.empty((*shape, channels), np.float32) for kind, channels in _CHANNELS.items()}
            samples += self._submit_side(pool, side, iteration, arrays)
            batch |= {f"{kind}_{side.name}": array for kind, array in arrays.items()}
        return filled_by(samples, batch)

    def _submit_side(self, pool: Executor, side: _Side, iteration: int, arrays: Batch) -> list[Future[None]]:
        """Choose one side's faces for this iteration, and start writing a sample of each into `arrays`."""
        if side.augmentation.uniform_yaw:
            indices = self._sampling.balanced_indices(side.faceset.yaw_groups, iteration, side.name)
        else:
            indices = self._sampling.indices(len(side.faceset), iteration, side.name)
        references = self._sampling.indices(len(side.opposite), iteration, f"{side.name} colors")
        # Each sample has its own generator, so threads do not affect the result.
        return [
            pool.submit(
                self._write_sample,
                side.faceset.faces[indices[row]],
                side.opposite.faces[references[row]],
                side.augmentation,
                seeding.generator(self._sampling.seed, "augmentation", side.name, iteration, slot),
                {kind: array[row] for kind, array in arrays.items()},
            )
            for row, slot in enumerate(self._sampling.slots)
        ]

    def _write_sample(
        self, face: Face, reference: Face, augmentation: Augmentation, random: np.random.Generator, out: Batch
    ) -> None:
        # A face that was framed by hand is not cropped, whatever the model's face type.
        face_type = face.face_type if face.face_type is FaceType.MVE_CUSTOM else self._face_type
        crop = Crop.of(face, face_type, self._resolution)
        placement = Placement.draw(random, self._resolution, scale=augmentation.scale, flip=augmentation.flip)
        with holding_files():  # the picture and the mask are in the same file
            picture, mask = crop.apply_to_picture(face.picture()), masks.face_mask(face)

        out["mask"][..., 0] = placement.apply_to_mask(crop.apply_to_mask(mask))
        out["eyes_mouth"][..., 0] = eyes_mouth_target(face, mask, crop, placement, self._recipe)

        warped, target = self._recolored(picture, reference, augmentation.color_transfer, random)
        if augmentation.hsv_power:
            warped = shift_hsv(warped, augmentation.hsv_power, random)
        placement.apply_to_picture(target).clip(0, 1, out=out["target"])
        if augmentation.warp:
            Warp.draw(random, self._resolution).then(placement).apply(warped).clip(0, 1, out=out["warped"])
        elif warped is target:
            out["warped"][:] = out["target"]
        else:
            placement.apply_to_picture(warped).clip(0, 1, out=out["warped"])

    def _recolored(
        self, picture: Array, reference: Face, mode: str, random: np.random.Generator
    ) -> tuple[Array, Array]:
        """Return the input and the target after colour transfer. A random mode is drawn separately for each."""
        if mode == "none":
            return picture, picture
        colors = cv2.resize(reference.picture(), (self._resolution, self._resolution))
        first = color.transfer_colors(mode, picture, colors, random)
        return first, color.transfer_colors(mode, picture, colors, random) if mode in color.RANDOM_TRANSFERS else first


def eyes_mouth_target(face: Face, visible: Array, crop: Crop, placement: Placement, recipe: FaceRecipe) -> Array:
    """Return a sample's mask of the eyes and the mouth, within the face mask `visible`."""
    if not recipe.uses_eyes_mouth:
        return np.zeros((recipe.resolution, recipe.resolution), np.float32)
    if recipe.priorities:
        eyes, mouth = recipe.priorities
        levels = placement.apply_to_mask(crop.apply_to_mask(masks.priority_levels(face, visible)))
        return masks.priority_mask(levels, eyes=eyes, mouth=mouth)
    mask = placement.apply_to_mask(crop.apply_to_mask(masks.eyes_mouth_mask(face, visible)))
    mask /= mask.max() or 1
    return mask


def _require_custom(faceset: Faceset) -> None:
    if others := sum(face.face_type is not FaceType.MVE_CUSTOM for face in faceset.faces):
        raise InputError(
            f"{faceset.path}: {others:,} of its {len(faceset):,} faces are not of the type custom, as the model is. "
            "Other faces cannot be cropped to that type, so give faces that were extracted with it."
        )
