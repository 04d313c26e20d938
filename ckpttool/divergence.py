"""Telling the NaN and infinity of a diverged model from the infinities that a healthy one stores on purpose."""

import re
from collections.abc import Callable

import numpy as np

from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.tensor import Array

# Every key in DeepFaceLab's files ends in ":0", which tells a lone weight file from another framework's.
_LEARNED = re.compile(r"(weight|kernel|:0)$")
# Attention masks, and the range that a quantization observer starts with.
_UNBOUNDED = re.compile(r"(mask|alibi|(min|max)_val)s?$", re.IGNORECASE)


def divergence_test(checkpoint: Checkpoint, part: Part, key: str) -> Callable[[Array], bool]:
    """Return a function that tells whether a chunk of this tensor, which is not all finite, shows damage.

    Files do not say which tensors are buffers, so another framework's are known by their names or their values.
    """
    if part.role == "other":  # such as the best loss, before any is known
        return lambda _chunk: False
    if checkpoint.family or part.role == "optimizer" or _LEARNED.search(key):
        return lambda _chunk: True
    if _UNBOUNDED.search(key):
        return lambda chunk: bool(np.isnan(chunk).any())
    return lambda chunk: not ((chunk == 0) | (chunk == -np.inf)).all()  # an additive mask of any name
