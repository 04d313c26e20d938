"""Random changes of shape and position. Each is drawn once, then applied alike to a sample's pictures and masks."""

from dataclasses import dataclass

import cv2
import numpy as np

from ckpttool.tensor import Array

_FLIP_CHANCE = 0.4  # not a half: DeepFaceLab's models were trained so
_NODE_JITTER = 0.24
_NORMAL_CUTOFF = 2.5


@dataclass(frozen=True, eq=False)
class Warp:
    """A smooth distortion. `columns` holds the x that each output pixel is taken from, and its transpose the y."""

    columns: Array

    @classmethod
    def draw(cls, random: np.random.Generator, resolution: int) -> "Warp":
        cells = int(random.choice((2, 4, 8)))
        cell = resolution // cells
        nodes = np.tile(np.linspace(0, resolution, cells + 1), (cells + 1, 1))
        nodes[1:-1, 1:-1] += _NODE_JITTER * cell * _bounded_normal(random, (2, cells - 1, cells - 1)).sum(axis=0)
        # Resizing puts the nodes at the centres of cells, which leaves half a cell to cut from every edge.
        field = cv2.resize(nodes, (resolution + cell, resolution + cell))
        inner = slice(cell // 2, cell // 2 + resolution)
        return cls(field[inner, inner].astype(np.float32))

    def picture(self, picture: Array) -> Array:
        return cv2.remap(picture, self.columns, self.columns.T, cv2.INTER_CUBIC)


@dataclass(frozen=True, eq=False)
class Placement:
    """A rotation, zoom and shift, and then perhaps a flip from left to right."""

    matrix: Array
    flipped: bool

    @classmethod
    def draw(
        cls,
        random: np.random.Generator,
        resolution: int,
        *,
        scale: float,
        flip: bool,
        max_degrees: float = 10,
        max_shift: float = 0.05,
    ) -> "Placement":
        degrees = random.uniform(-max_degrees, max_degrees)
        zoom = random.uniform(1 / (1 + scale), 1 + scale)
        matrix: Array = cv2.getRotationMatrix2D((resolution / 2, resolution / 2), degrees, zoom)
        matrix[:, 2] += random.uniform(-max_shift, max_shift, 2) * resolution
        return cls(matrix, random.random() < _FLIP_CHANCE and flip)

    def picture(self, picture: Array) -> Array:
        return self._apply(picture, cv2.INTER_CUBIC, cv2.BORDER_REPLICATE)

    def mask(self, mask: Array, interpolation: int = cv2.INTER_LINEAR) -> Array:
        return self._apply(mask, interpolation, cv2.BORDER_CONSTANT)

    def _apply(self, values: Array, interpolation: int, border: int) -> Array:
        moved = cv2.warpAffine(values, self.matrix, values.shape[:2], flags=interpolation, borderMode=border)
        return cv2.flip(moved, 1) if self.flipped else moved


def _bounded_normal(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Normal draws without their tails, scaled to [−1, 1]."""
    values = random.standard_normal(shape)
    while (outside := np.abs(values) > _NORMAL_CUTOFF).any():
        values[outside] = random.standard_normal(outside.sum())
    return values / _NORMAL_CUTOFF
