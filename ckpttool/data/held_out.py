"""Held-out samples, on which models are scored. They are never augmented, and are the same for every model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np

from ckpttool.data import masks
from ckpttool.data.alignment import FACE_TYPE_OPTIONS, Crop
from ckpttool.data.arrays import read_arrays
from ckpttool.data.augment import Placement, disable_opencv_threads
from ckpttool.data.batches import Batch, FaceRecipe, MaskRecipe, sample_count
from ckpttool.data.face import Face, FaceType
from ckpttool.data.face_batches import eyes_mouth_target
from ckpttool.data.faceset import open_faceset, read_each
from ckpttool.data.mask_batches import labelled_faces
from ckpttool.errors import InputError
from ckpttool.tensor import Array, Shape

SIDES = ("src", "dst")

_UNMOVED = Placement(np.eye(2, 3), flipped=False)

T = TypeVar("T")


class HeldOut(ABC):
    """A fixed list of samples."""

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of samples."""

    @abstractmethod
    def names(self, side: str | None) -> list[str]:
        """Return a name for each sample, or for each face of one of the `SIDES`, which may have fewer."""

    @abstractmethod
    def batch(self, rows: Sequence[int], recipe: FaceRecipe | MaskRecipe | None) -> Batch:
        """Return these samples, prepared for the model with this recipe."""


class HeldOutArrays(HeldOut):
    """At most `count` samples from an .npz file."""

    def __init__(self, path: Path, inputs: Mapping[str, Shape], count: int | None) -> None:
        self._path, self._arrays = path, read_arrays(path, inputs)
        self._indices = evenly_spread(range(sample_count(self._arrays)), count)

    def __len__(self) -> int:
        return len(self._indices)

    def names(self, side: str | None) -> list[str]:
        return [f"{self._path}[{index}]{f' {side}' if side else ''}" for index in self._indices]

    def batch(self, rows: Sequence[int], recipe: FaceRecipe | MaskRecipe | None) -> Batch:
        return {name: array[[self._indices[row] for row in rows]] for name, array in self._arrays.items()}


class HeldOutPairs(HeldOut):
    """Pairs of a src and a dst face, from at most `count` faces of each. The side with fewer faces starts again."""

    def __init__(self, src: Path, dst: Path, count: int | None) -> None:
        faces = {path: _readable(_faces_in(path), count, str(path)) for path in dict.fromkeys((src, dst))}
        self._faces = {"src": faces[src], "dst": faces[dst]}

    def __len__(self) -> int:
        return max(map(len, self._faces.values()))

    def names(self, side: str | None) -> list[str]:
        assert side
        return [str(face.jpeg.path) for face in self._faces[side]]

    def batch(self, rows: Sequence[int], recipe: FaceRecipe | MaskRecipe | None) -> Batch:
        assert isinstance(recipe, FaceRecipe)
        batch: Batch = {}
        for side, faces in self._faces.items():
            arrays = stacked([self._sample(faces[row % len(faces)], recipe) for row in rows])
            batch |= {f"{kind}_{side}": array for kind, array in arrays.items()}
        return batch

    def _sample(self, face: Face, recipe: FaceRecipe) -> Batch:
        crop, mask = crop_for(face, recipe), masks.face_mask(face)
        picture = crop.apply_to_picture(face.picture()).clip(0, 1)
        eyes_mouth = eyes_mouth_target(face, mask, crop, _UNMOVED, recipe)
        return {"warped": picture, "target": picture, "mask": crop.apply_to_mask(mask), "eyes_mouth": eyes_mouth}


class HeldOutMasks(HeldOut):
    """At most `count` faces for XSeg, from all the facesets together. Only pretraining takes those without a label."""

    def __init__(self, paths: Sequence[Path], recipe: MaskRecipe, count: int | None) -> None:
        faces, where = [face for path in paths for face in _faces_in(path)], " and ".join(map(str, paths))
        self._faces = _readable(faces if recipe.pretrain else labelled_faces(faces, where), count, where)

    def __len__(self) -> int:
        return len(self._faces)

    def names(self, side: str | None) -> list[str]:
        return [str(face.jpeg.path) for face in self._faces]

    def batch(self, rows: Sequence[int], recipe: FaceRecipe | MaskRecipe | None) -> Batch:
        assert isinstance(recipe, MaskRecipe)
        return stacked([self._sample(self._faces[row], recipe) for row in rows])

    def _sample(self, face: Face, recipe: MaskRecipe) -> Batch:
        crop = crop_for(face, recipe)
        picture = crop.apply_lanczos(face.picture()).clip(0, 1)
        if recipe.pretrain:
            return {"input": picture, "target": cv2.cvtColor(picture, cv2.COLOR_BGR2GRAY)}
        return {"input": picture, "target": (crop.apply_lanczos(masks.label_mask(face)) >= 0.5).astype(np.float32)}


def crop_for(face: Face | None, recipe: FaceRecipe | MaskRecipe) -> Crop:
    """Return the crop to a model's face type. Without landmarks, or if either is framed by hand, it only resizes."""
    if face is None or face.face_type is FaceType.MVE_CUSTOM or recipe.face_type not in FACE_TYPE_OPTIONS:
        return Crop(recipe.resolution, None)
    return Crop.of(face, FACE_TYPE_OPTIONS[recipe.face_type], recipe.resolution)


def evenly_spread(items: Sequence[T], count: int | None) -> list[T]:
    """Return `count` of the items at equal distances, or all of them. Neighbouring frames of a video are alike."""
    count = min(count or len(items), len(items))
    return [items[number * len(items) // count] for number in range(count)]


def stacked(samples: Sequence[Mapping[str, Array]]) -> Batch:
    """Stack pictures and masks into a batch, with a channel axis for the masks too."""
    return {name: np.stack([np.atleast_3d(sample[name]) for sample in samples]) for name in samples[0]}


def _faces_in(path: Path) -> Sequence[Face]:
    disable_opencv_threads()
    return open_faceset(path, skip_damaged=True).faces


def _readable(faces: Sequence[Face], count: int | None, where: str) -> list[Face]:
    """Choose the faces, and decode each once now, so that one that fails is left out for all models alike."""
    decoded = read_each(evenly_spread(faces, count), lambda face: (face.picture(), face.xseg_mask()))
    if readable := [face for face, _ in decoded]:
        return readable
    raise InputError(f"{where}: none of the faces can be read. Extract them again, or give other faces.")
