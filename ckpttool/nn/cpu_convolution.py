"""Wide 3 × 3 convolutions as matrix products, which on a CPU beat oneDNN's direct ones. A GPU's cuDNN does this itself.

Winograd's method (arXiv:1509.09308) takes 36 multiplications for a 4 × 4 tile of outputs, where the direct way takes
144. It enlarges the kernel fourfold, which for a small picture costs more than it saves.
"""

import math
from collections.abc import Callable

import numpy as np

from ckpttool.backend import Value, tf
from ckpttool.tensor import Array

# With fewer channels, moving the values around takes longer than multiplying them.
WIDE_FROM = 64
_WINOGRAD_FROM_SIDE = 16
_TILE, _TAPS = 4, 3
_SPAN = _TILE + _TAPS - 1
# Where the polynomials are evaluated, besides at infinity. These round less than the usual 0, ±1, ±2.
_POINTS = (0, 1, -1, 1 / 2, -2)


def suits(x: Value, kernel: Value) -> bool:
    """For a convolution of stride 1 that keeps the picture's size."""
    return (
        kernel.shape[:2] == (_TAPS, _TAPS)
        and min(kernel.shape[2:]) >= WIDE_FROM
        and x.shape.is_fully_defined()
        and x.shape[0] > 0
        and is_float32_on_cpu(x)
    )


def is_float32_on_cpu(x: Value) -> bool:
    return x.dtype == tf.float32 and not tf.config.get_visible_devices("GPU")


def convolve(x: Value, kernel: Value) -> Value:
    return _by_tiles(x, kernel) if min(x.shape[1:3]) >= _WINOGRAD_FROM_SIDE else _by_pixels(x, kernel)


def _by_pixels(x: Value, kernel: Value) -> Value:
    """One product, with the kernel as it lies. oneDNN would reorder it for each pass."""
    outputs = kernel.shape[-1]
    patches = _patches(x, 1, _TAPS, [0, 1, 2, 3, 4])
    y = tf.matmul(tf.reshape(patches, [math.prod(x.shape[:3]), -1]), tf.reshape(kernel, [-1, outputs]))
    return tf.reshape(y, [*x.shape[:3], outputs])


def _by_tiles(x: Value, kernel: Value) -> Value:
    (count, height, width, inputs), outputs = x.shape, kernel.shape[-1]
    patches = _patches(x, _TILE, _SPAN, [3, 4, 0, 1, 2])
    _, _, _, rows, columns, _ = patches.shape
    tiles = tf.reshape(_transformed(np.linalg.inv(_powers(_SPAN)).T, patches), [_SPAN**2, -1, inputs])
    products = tf.custom_gradient(_products)(tiles, kernel)
    y = tf.reshape(_transformed(_powers(_TILE).T, products), [_TILE, _TILE, -1, columns, outputs])
    y = tf.reshape(tf.transpose(y, [2, 0, 3, 1, 4]), [count, rows * _TILE, columns * _TILE, outputs])
    return y if y.shape[1:3] == (height, width) else y[:, :height, :width]


def _products(tiles: Value, kernel: Value) -> tuple[Value, Callable[[Value], tuple[Value, Value]]]:
    """Each pass enlarges the kernel just when it needs it. Held in between, all of them would add much to the peak."""

    def enlarged(after: Value) -> Value:
        with tf.control_dependencies([after]):
            return tf.reshape(_transformed(_powers(_TAPS), kernel), [_SPAN**2, *kernel.shape[2:]])

    def gradients(upstream: Value) -> tuple[Value, Value]:
        by_tap = _transformed(_powers(_TAPS).T, tf.matmul(tiles, upstream, transpose_a=True))
        return tf.matmul(upstream, enlarged(upstream), transpose_b=True), tf.reshape(by_tap, kernel.shape)

    return tf.matmul(tiles, enlarged(tiles)), gradients


def _patches(x: Value, step: int, side: int, order: list[int]) -> Value:
    """Squares of the zero-padded pictures, `step` apart.

    `order` arranges the axes: sample, the square's row and column, and the row and column in it. Channels come last.
    """
    count, height, width, channels = x.shape
    padded = tf.pad(x, [[0, 0], [1, 1 + -height % step], [1, 1 + -width % step], [0, 0]])
    pixels = np.arange(math.prod(padded.shape[:3]), dtype=np.int32).reshape(count, *padded.shape[1:3])
    squares = np.lib.stride_tricks.sliding_window_view(pixels, (side, side), (1, 2))[:, ::step, ::step]
    return tf.gather(tf.reshape(padded, [-1, channels]), squares.transpose(order))


def _transformed(matrix: Array, squares: Value) -> Value:
    """matrix · square · matrixᵀ, for squares that lie along the first axes."""
    both_sides = np.kron(matrix, matrix).astype(np.float32)
    return tf.matmul(both_sides, tf.reshape(squares, [both_sides.shape[1], -1]))


def _powers(count: int) -> Array:
    """What evaluates a polynomial of `count` coefficients at each point."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])
