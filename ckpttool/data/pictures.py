"""The pictures that a model is asked to predict from: aligned faces, or plain square pictures."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from ckpttool.data.augment import disable_opencv_threads
from ckpttool.data.batches import FaceRecipe, MaskRecipe
from ckpttool.data.face import Face
from ckpttool.data.faceset import PICTURE_SUFFIXES, open_faceset, pack_in, parse_jpeg, picture_names, read_each
from ckpttool.data.held_out import crop_for, evenly_spread
from ckpttool.data.jpeg import Jpeg
from ckpttool.errors import DamageCode, InputError
from ckpttool.formats.source import Source, read_errors
from ckpttool.tensor import Array


@dataclass(frozen=True)
class Picture:
    """A square picture in a `file`, and the `face` that its metadata describes, if it has any."""

    file: Jpeg
    face: Face | None

    def read(self) -> Array:
        """Decode the picture to float32 BGR in [0, 1]."""
        if self.face:
            return self.face.picture()
        pixels = self.file.plain_pixels()
        if (height := pixels.shape[0]) != (width := pixels.shape[1]):
            raise self.file.damage(DamageCode.UNUSABLE_FACE, f"the picture is {width} × {height}, and not square")
        return pixels / np.float32(255)

    def input_for(self, recipe: FaceRecipe | MaskRecipe) -> Array:
        """Return the picture cropped and resized as in the training of a model with this recipe."""
        crop = crop_for(self.face, recipe)
        return (crop.apply_lanczos if isinstance(recipe, MaskRecipe) else crop.apply_to_picture)(self.read()).clip(0, 1)


def open_pictures(path: Path, count: int | None, *, spread: bool) -> list[Picture]:
    """Return the pictures of a folder, a pack or one picture file. Those that cannot be read are named and left out.

    Args:
        path: The folder or file.
        count: The most pictures to return, or None for all.
        spread: Whether to choose them at equal distances. Otherwise they are the first that can be read.

    Raises:
        InputError: If no picture can be read.
    """
    disable_opencv_threads()
    found = _list_pictures(pack_in(path))
    readable = read_each(evenly_spread(found, count) if spread else found, _checked)
    if pictures := [picture for _, picture in islice(readable, count)]:
        return pictures
    raise InputError(f"{path}: there is no picture to predict from. Give aligned faces, or square JPEGs or PNGs.")


def picture_files(path: Path) -> list[Path]:
    """Return every file that holds pictures of a folder, a pack or one picture file, whether it can be read or not."""
    with read_errors(path):
        loose = [path / name for name in picture_names(path)] if path.is_dir() else []
        return [*loose, file] if (file := pack_in(path)).is_file() else loose


def _list_pictures(path: Path) -> list[Path | Face]:
    with read_errors(path):
        if path.is_dir():
            return [path / name for name in picture_names(path)]
    if path.suffix.lower() in PICTURE_SUFFIXES:
        return [path]
    return list(open_faceset(path, skip_damaged=True).faces)


def _checked(item: Path | Face) -> Picture:
    """Open a picture and decode it once, so that one that fails is left out for all models alike."""
    if isinstance(item, Face):
        picture = Picture(item.jpeg, item)
    else:
        source = Source.at(item)
        faces, _ = parse_jpeg(source)
        picture = Picture(Jpeg(source, 0, source.size), next(iter(faces), None))
    picture.read()
    return picture
