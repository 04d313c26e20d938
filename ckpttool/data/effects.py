"""Random flaws of real footage, which XSeg must learn to see through. Pictures are square, float32 BGR."""

from collections.abc import Callable
from typing import TypeAlias

import cv2
import numpy as np

from ckpttool.tensor import Array

Effect: TypeAlias = Callable[[Array, np.random.Generator], Array]


def locally(effect: Effect, picture: Array, random: np.random.Generator) -> Array:
    """`effect`, faded in through a soft disc."""
    weight = soft_disc(len(picture), random)[..., None]
    blended: Array = picture + weight * (effect(picture, random) - picture)
    return blended


def soft_disc(side: int, random: np.random.Generator) -> Array:
    """1 within a random radius of a random pixel, then falling to 0 over at least that distance."""
    x, y, radius = random.integers(side, size=3).tolist()
    fade = max(1, int(random.integers(radius, side)))
    places = np.arange(side, dtype=np.float32)
    distance = np.hypot(places - x, places[:, None] - y)
    weight: Array = np.clip(1 - (distance - radius) / fade, 0, 1)
    return weight


def glow(picture: Array, source: Array, random: np.random.Generator) -> Array:
    """Light that spreads widely from where the mask `source` is 1."""
    side = int(random.integers(len(picture) // 4, len(picture))) | 1
    lit: Array = picture + _gaussian(picture * source[..., None], side)
    return lit


def sharpen(picture: Array, random: np.random.Generator) -> Array:
    side = int(random.integers(1, 6)) | 1
    if random.random() < 0.5:
        smooth, amount = cv2.blur(picture, (side, side)), float(random.integers(10))
    else:
        smooth, amount = _gaussian(picture, side), float(random.integers(50)) / 2
    sharp: Array = picture + amount * (picture - smooth)
    return sharp


def motion_blur(picture: Array, random: np.random.Generator) -> Array:
    length, degrees = int(random.integers(1, 6)), int(random.integers(360))
    side, centre = length | 1, length // 2
    line = np.zeros((side, side), np.float32)
    # A line of even length covers half of each end pixel, so that the picture stays in line with its mask.
    line[centre] = np.clip((length + 1) / 2 - np.abs(np.arange(side) - centre), 0, 1)
    kernel = cv2.warpAffine(line, cv2.getRotationMatrix2D((centre, centre), degrees, 1), (side, side))
    kernel = kernel + kernel[::-1, ::-1]  # OpenCV 4 rounds the coordinates, and more to one side
    return cv2.filter2D(picture, -1, kernel / kernel.sum())


def defocus(picture: Array, random: np.random.Generator) -> Array:
    return _gaussian(picture, int(random.choice((1, 3, 5, 7, 9))))


def lower_resolution(picture: Array, random: np.random.Generator) -> Array:
    side = len(picture) - int(0.75 * len(picture) * random.random())
    interpolation = cv2.INTER_NEAREST if random.random() < 0.5 else cv2.INTER_LINEAR
    small = cv2.resize(picture, (side, side), interpolation=interpolation)
    return cv2.resize(small, picture.shape[:2], interpolation=interpolation)


def compress(picture: Array, random: np.random.Generator) -> Array:
    """A JPEG round trip of a picture in [0, 1]."""
    quality = int(random.integers(10, 101))
    _, jpeg = cv2.imencode(".jpg", np.rint(picture * 255).astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, quality])
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR), np.float32) / 255


def _gaussian(picture: Array, side: int) -> Array:
    return cv2.GaussianBlur(picture, (side, side), 0)
