"""Random augmentations of a picture: its geometry, its colours, and the flaws of real footage.

Pictures are square, float32 and BGR. The classes `Placement` and `Warp` move pixels. Each is drawn once for a sample,
so that a picture and its masks move alike. The functions leave pixels in place and change their values: face models use
`shift_hsv`, and the others teach XSeg to cope with poor footage.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import cv2
import numpy as np

from ckpttool.tensor import Array

_FLIP_CHANCE = 0.4  # not 0.5, to match how DeepFaceLab's models were trained
_NODE_JITTER = 0.24  # how far a draw can move a node of the warp's grid, in cells
_NORMAL_CUTOFF = 2.5
_WIDE_KERNEL, _COARSE_STEP = 64, 5  # a Gaussian blur this wide is computed at every fifth pixel


def disable_opencv_threads() -> None:
    """Make OpenCV compute in the thread that calls it. It has no such switch for less than the whole process.

    Samples already have a thread each. And OpenCV's threads can change the last bits of a `warpAffine`, depending on
    how many there are and on whether they are busy, so the same batch would not always come out the same.
    """
    cv2.setNumThreads(0)  # not 1, which macOS ignores


@dataclass(frozen=True, eq=False)
class Placement:
    """A random rotation, zoom and shift, optionally followed by a horizontal flip."""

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
        """Draw a placement that zooms in or out by up to 1 + `scale`. `max_shift` is a share of the side."""
        degrees = random.uniform(-max_degrees, max_degrees)
        zoom = random.uniform(1 / (1 + scale), 1 + scale)
        matrix: Array = cv2.getRotationMatrix2D((resolution / 2, resolution / 2), degrees, zoom)
        matrix[:, 2] += random.uniform(-max_shift, max_shift, 2) * resolution
        return cls(matrix, random.random() < _FLIP_CHANCE and flip)

    def apply_to_picture(self, picture: Array, interpolation: int = cv2.INTER_CUBIC) -> Array:
        """Move a picture. Where it does not cover the result, its border is repeated."""
        return self._apply(picture, interpolation, cv2.BORDER_REPLICATE)

    def apply_to_mask(self, mask: Array) -> Array:
        """Move a mask. Where it does not cover the result, that is 0."""
        return self._apply(mask, cv2.INTER_LINEAR, cv2.BORDER_CONSTANT)

    def _apply(self, values: Array, interpolation: int, border: int) -> Array:
        mirror = [[-1, 0, len(values) - 1], [0, 1, 0]]
        matrix = mirror @ np.vstack([self.matrix, [0, 0, 1]]) if self.flipped else self.matrix
        return cv2.warpAffine(values, matrix, values.shape[:2], flags=interpolation, borderMode=border)


@dataclass(frozen=True, eq=False)
class Warp:
    """A smooth distortion. `x` and `y` give, for each pixel of the result, the place from which it is taken."""

    x: Array
    y: Array

    @classmethod
    def draw(cls, random: np.random.Generator, resolution: int) -> "Warp":
        """Draw a warp by moving the inner nodes of a coarse grid and interpolating between them."""
        cells = (2, 4, 8)[random.integers(3)]
        cell = resolution // cells
        nodes = np.empty((cells + 1, cells + 1), np.float32)
        nodes[:] = np.arange(cells + 1) * (resolution / cells)
        nodes[1:-1, 1:-1] += _NODE_JITTER * cell * _truncated_normal(random, (2, cells - 1, cells - 1)).sum(axis=0)
        # Resizing puts the nodes at the centres of cells, which leaves half a cell to cut from every edge.
        field = cv2.resize(nodes, (resolution + cell, resolution + cell))
        inner = slice(cell // 2, cell // 2 + resolution)
        return cls(field[inner, inner], cv2.transpose(field[inner, inner]))  # as in DeepFaceLab, y mirrors x

    def then(self, placement: Placement) -> "Warp":
        """Return one warp that does this one and then `placement`, so that a picture is resampled only once."""
        return Warp(*(placement.apply_to_picture(places, cv2.INTER_LINEAR) for places in (self.x, self.y)))

    def apply(self, values: Array) -> Array:
        """Distort a picture or a mask."""
        return cv2.remap(values, self.x, self.y, cv2.INTER_CUBIC)


def _truncated_normal(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Draw from a normal distribution without its tails, scaled to [−1, 1]."""
    values = random.standard_normal(shape)
    while (outside := np.abs(values) > _NORMAL_CUTOFF).any():
        values[outside] = random.standard_normal(outside.sum())
    return values / _NORMAL_CUTOFF


def shift_hsv(picture: Array, power: float, random: np.random.Generator) -> Array:
    """Rotate the hue by up to 180·power degrees, and shift saturation and value by up to power/2."""
    reach = max(1, int(180 * power))
    return _apply_hsv_shift(picture, int(random.integers(-reach, reach, endpoint=True)), power, random)


def turn_hue(picture: Array, random: np.random.Generator) -> Array:
    """Rotate the hue by any angle, and shift saturation and value by up to 0.5."""
    return _apply_hsv_shift(picture, int(random.integers(360)), 1, random)


def shift_levels(picture: Array, random: np.random.Generator) -> Array:
    """Give each channel a random black point, white point and gamma, and then a random output range."""
    black, new_black = random.uniform(0, 0.25, (2, 3)).astype(np.float32)
    white, new_white = random.uniform(0.75, 1, (2, 3)).astype(np.float32)
    gamma = random.uniform(0.5, 1.5, 3).astype(np.float32)
    # NumPy is several times as fast on a plane at a time as when it broadcasts over three interleaved channels.
    planes = []
    for channel, plane in enumerate(cv2.split(picture)):
        level = np.clip((plane - black[channel]) / (white[channel] - black[channel]), 0, 1)
        curve = cv2.pow(level, float(1 / gamma[channel]))
        planes.append(curve * (new_white[channel] - new_black[channel]) + new_black[channel])
    result: Array = cv2.merge(planes)
    return result


def _apply_hsv_shift(picture: Array, degrees: int, power: float, random: np.random.Generator) -> Array:
    hue, saturation, value = cv2.split(cv2.cvtColor(picture, cv2.COLOR_BGR2HSV))
    hue = hue + degrees
    shifted = (
        hue - 360 * np.floor(hue / 360),  # the same as `hue % 360`, which is slow for floats
        np.clip(saturation + power * (random.random() - 0.5), 0, 1),
        np.clip(value + power * (random.random() - 0.5), 0, 1),
    )
    result: Array = cv2.cvtColor(cv2.merge(shifted), cv2.COLOR_HSV2BGR)
    return result


Effect: TypeAlias = Callable[[Array, np.random.Generator], Array]


def locally(effect: Effect, picture: Array, random: np.random.Generator) -> Array:
    """Apply `effect` to a random, soft-edged disc of the picture."""
    weight = per_channel(soft_disc(len(picture), random))
    blended: Array = picture + weight * (effect(picture, random) - picture)
    return blended


def per_channel(mask: Array) -> Array:
    """Repeat a mask for each of a picture's three channels. Broadcasting over so short an axis is much slower."""
    return cv2.cvtColor(mask, cv2.COLOR_GRAY2BGR)


def soft_disc(side: int, random: np.random.Generator) -> Array:
    """Return a mask that is 1 within a random radius of a random pixel, and fades to 0 over at least that radius."""
    x, y, radius = random.integers(side, size=3).tolist()
    fade = max(1, int(random.integers(radius, side)))
    places = np.arange(side, dtype=np.float32)
    distance = np.sqrt((places - x) ** 2 + (places[:, None] - y) ** 2)
    weight: Array = np.clip(1 - (distance - radius) / fade, 0, 1)
    return weight


def glow(picture: Array, source: Array, random: np.random.Generator) -> Array:
    """Add a wide halo of light around the region where the mask `source` is 1."""
    side = int(random.integers(len(picture) // 4, len(picture))) | 1
    lit: Array = picture + _wide_gaussian(picture * per_channel(source), side)
    return lit


def sharpen(picture: Array, random: np.random.Generator) -> Array:
    """Apply an unsharp mask of random size and strength."""
    side = int(random.integers(1, 6)) | 1
    if random.random() < 0.5:
        smooth, amount = cv2.blur(picture, (side, side)), float(random.integers(10))
    else:
        smooth, amount = _gaussian(picture, side), float(random.integers(50)) / 2
    sharp: Array = picture + amount * (picture - smooth)
    return sharp


def motion_blur(picture: Array, random: np.random.Generator) -> Array:
    """Blur along a line of 1 to 5 pixels in a random direction."""
    length, degrees = int(random.integers(1, 6)), int(random.integers(360))
    side, centre = length | 1, length // 2
    line = np.zeros((side, side), np.float32)
    # A line of even length covers half of each end pixel, so that the picture stays aligned with its mask.
    line[centre] = np.clip((length + 1) / 2 - np.abs(np.arange(side) - centre), 0, 1)
    kernel = cv2.warpAffine(line, cv2.getRotationMatrix2D((centre, centre), degrees, 1), (side, side))
    kernel = kernel + kernel[::-1, ::-1]  # restore the symmetry that OpenCV 4's rounding of coordinates breaks
    return cv2.filter2D(picture, -1, kernel / kernel.sum())


def defocus(picture: Array, random: np.random.Generator) -> Array:
    """Apply a Gaussian blur of random size."""
    return _gaussian(picture, int(random.choice((1, 3, 5, 7, 9))))


def lower_resolution(picture: Array, random: np.random.Generator) -> Array:
    """Shrink the picture by up to 75% and enlarge it again."""
    side = len(picture) - int(0.75 * len(picture) * random.random())
    interpolation = cv2.INTER_NEAREST if random.random() < 0.5 else cv2.INTER_LINEAR
    small = cv2.resize(picture, (side, side), interpolation=interpolation)
    return cv2.resize(small, picture.shape[:2], interpolation=interpolation)


def compress(picture: Array, random: np.random.Generator) -> Array:
    """Add the artefacts of JPEG compression at a random quality. The values must be in [0, 1]."""
    quality = int(random.integers(10, 101))
    _, jpeg = cv2.imencode(".jpg", np.rint(picture * 255).astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, quality])
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR), np.float32) / 255


def _gaussian(picture: Array, side: int) -> Array:
    return cv2.GaussianBlur(picture, (side, side), 0)


def _wide_gaussian(picture: Array, side: int) -> Array:
    """Approximate `_gaussian` on a coarser grid. At full size, a wide kernel takes longer than any other step."""
    step, size = _COARSE_STEP, len(picture)
    # The grid must include the first and the last pixel, because the border is mirrored about them.
    if side < _WIDE_KERNEL or (size - 1) % step:
        return _gaussian(picture, side)
    margin, nodes = step // 2, (size - 1) // step + 1
    padded = cv2.copyMakeBorder(picture, margin, margin, margin, margin, cv2.BORDER_REFLECT_101)
    coarse = cv2.resize(padded, (nodes, nodes), interpolation=cv2.INTER_AREA)
    # Shrinking and enlarging also blur, with a variance of a quarter of a step squared.
    sigma = math.sqrt(((0.15 * side + 0.35) / step) ** 2 - 0.25)  # from OpenCV's default for a kernel of `side`
    blurred = cv2.GaussianBlur(coarse, (side // step | 1,) * 2, sigma)
    return cv2.resize(blurred, padded.shape[:2])[margin:-margin, margin:-margin]
