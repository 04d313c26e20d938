"""Operations without weights, on channel-last images."""

import math
from collections.abc import Callable, Iterable

from ckpttool.backend import Value, tf


def flatten(images: Value) -> Value:
    """One vector a sample, channel by channel: trained dense layers expect DeepFaceLab's channel-first order."""
    return tf.reshape(tf.transpose(images, [0, 3, 1, 2]), [-1, math.prod(images.shape[1:])])


def unflatten(vectors: Value, side: int) -> Value:
    channels = vectors.shape[1] // side**2
    return tf.transpose(tf.reshape(vectors, [-1, channels, side, side]), [0, 2, 3, 1])


def rms_normalize(x: Value, epsilon: float = 1e-6) -> Value:
    """Scale to a mean square of 1 along the last axis."""
    return x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + epsilon)


def jointly(function: Callable[[Value], Value], *batches: Value) -> list[Value]:
    """`function` of each of several equally large batches, in one call, which is faster."""
    return list(tf.split(function(tf.concat(batches, 0)), len(batches)))


def through(layers: Iterable[Callable[[Value], Value]], x: Value) -> Value:
    for layer in layers:
        x = layer(x)
    return x
