"""Convolution-aware initialization (arXiv:1702.06295): filters whose spectra are orthogonal."""

import math
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ckpttool.tensor import Array, Shape

_NOISE = 0.05
_BLOCKS_PER_TASK = 2048


def convolution_aware(shape: Shape, rng: "np.random.Generator") -> Array:
    return kernel_from(draw_spectra(shape, rng), shape, rng)


def draw_spectra(shape: Shape, rng: "np.random.Generator") -> Array:
    """Flat half-spectra, as [output, input, frequency]. Those of one output are orthonormal, block by block."""
    rows, columns, inputs, outputs = shape
    frequencies = rows * (columns // 2 + 1)
    if frequencies == 1:
        return rng.normal(0, _NOISE, (outputs, inputs, 1))
    blocks = rng.standard_normal((outputs * (inputs // frequencies + 1), frequencies, frequencies))
    tasks = [blocks[start : start + _BLOCKS_PER_TASK] for start in range(0, len(blocks), _BLOCKS_PER_TASK)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # LAPACK runs without the GIL
        list(pool.map(_replace_by_singular_vectors, tasks))
    return blocks.reshape(outputs, -1, frequencies)[:, :inputs]


def kernel_from(spectra: Array, shape: Shape, rng: "np.random.Generator") -> Array:
    """The filters with these spectra, plus noise, at He's variance."""
    rows, columns, inputs, outputs = shape
    # The inverse transform is linear, so one matrix product does it for all filters.
    waves = np.fft.irfft2(np.eye(spectra.shape[-1]).reshape(-1, rows, columns // 2 + 1), (rows, columns))
    filters = rng.normal(0, _NOISE, (outputs, inputs, rows * columns))
    filters += spectra @ waves.reshape(len(waves), -1)
    filters *= math.sqrt(2 / (rows * columns * inputs) / filters.var())
    return filters.T.reshape(shape)


def _replace_by_singular_vectors(blocks: Array) -> None:
    """Each block's rows become the singular vectors of its symmetric form, largest singular value first.

    Those of a symmetric matrix are its eigenvectors, which take half as long to find.
    """
    symmetric = blocks + blocks.swapaxes(1, 2)
    np.einsum("bii->bi", symmetric)[:] /= 2
    values, vectors = np.linalg.eigh(symmetric)
    order = np.argsort(-np.abs(values))
    blocks[:] = vectors[np.arange(len(blocks))[:, None], :, order]
