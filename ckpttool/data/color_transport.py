"""Colour transfers that match whole distributions, along one random direction after another."""

import cv2
import numpy as np

from ckpttool.tensor import Array

_ITERATIVE_ROUNDS = 20
_BINS = 256
_SLICED_ROUNDS = 10
_DIRECTIONS = 5


def iterative_transfer(picture: Array, reference: Array, random: np.random.Generator) -> Array:
    """Iterative distribution transfer: step towards equal histograms along three rotated axes."""
    colors, wanted = _channels(picture), _channels(reference)
    for _ in range(_ITERATIVE_ROUNDS):
        rotation = _random_axes(random)
        gaps = [
            _match_histogram(values, targets) - values
            for values, targets in zip(rotation @ colors, rotation @ wanted, strict=True)
        ]
        colors += (rotation.T / _ITERATIVE_ROUNDS) @ np.array(gaps, np.float32)
    return _picture(colors, like=picture)


def sliced_transfer(picture: Array, reference: Array, random: np.random.Generator) -> Array:
    """Sliced optimal transport: move each pixel towards the reference's pixel of equal rank."""
    colors, wanted = _channels(picture), _channels(reference)
    for _ in range(_SLICED_ROUNDS):
        directions = random.standard_normal((_DIRECTIONS, 3), np.float32)
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        values = directions @ colors
        targets = np.empty_like(values)
        np.put_along_axis(targets, values.argsort(), np.sort(directions @ wanted), axis=1)
        colors += (directions.T / _DIRECTIONS) @ (targets - values)
    # Neighbouring pixels can get quite different ranks, which would show as grain.
    change = cv2.bilateralFilter(_picture(colors, like=picture) - picture, 0, sigmaColor=5, sigmaSpace=16)
    result: Array = picture + change
    return result


def _match_histogram(values: Array, targets: Array) -> Array:
    """Send each value to the target of the same cumulative share, interpolating between the bins' upper edges."""
    low, high = min(values.min(), targets.min()), max(values.max(), targets.max())
    if high - low < 1e-9:
        return values

    def binned(samples: Array) -> tuple[Array, Array, Array]:
        places = (samples - low) * (_BINS / (high - low))
        bins = np.minimum(places.astype(np.intp), _BINS - 1)
        return places, bins, np.bincount(bins, minlength=_BINS).cumsum() / len(samples)

    places, bins, shares = binned(values)
    *_, target_shares = binned(targets)
    at_upper_edge = np.interp(shares, target_shares, np.linspace(low, high, _BINS + 1)[1:])
    # One line for each bin, since the bins are known and np.interp would search for them again.
    slopes = np.diff(at_upper_edge, prepend=at_upper_edge[0])
    intercepts = at_upper_edge - slopes * np.arange(1, _BINS + 1)
    intercepts[0] = 0  # as in DeepFaceLab, the lowest bin goes to zero
    matched: Array = intercepts[bins] + slopes[bins] * places
    return matched


def _random_axes(random: np.random.Generator) -> Array:
    """A rotation matrix, with all rotations equally likely."""
    axes, triangle = np.linalg.qr(random.standard_normal((3, 3)))
    axes = axes * np.sign(triangle.diagonal())
    rotation: Array = axes * np.sign(np.linalg.det(axes))
    return rotation.astype(np.float32)


def _channels(picture: Array) -> Array:
    return picture.reshape(-1, 3).T.copy()


def _picture(channels: Array, like: Array) -> Array:
    return np.ascontiguousarray(channels.T).reshape(like.shape)
