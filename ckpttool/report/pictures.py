"""The training pictures of a preview batch, small enough to embed."""

from base64 import b64encode
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import numpy as np

from ckpttool.errors import DamageError
from ckpttool.tensor import Array, Tensor

_STRIPS = 8
_SAMPLES = 4
_SIDE = 160
_CHANNELS = (1, 3)


def preview_strips(previews: object) -> list[str]:
    """For each array of pictures, its first samples side by side: a JPEG in base 64."""
    return list(map(_strip, islice(_batches(previews), _STRIPS)))


def _batches(value: object) -> Iterator[Array]:
    """Channel-last. DeepFaceLab stores them in the layout of the device that trained."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from _batches(item)
    elif isinstance(value, Tensor) and value.is_float and value.size and len(value.shape) == 4:
        with suppress(DamageError):  # it is among the findings
            if value.shape[3] in _CHANNELS:
                yield value.read()[:_SAMPLES]
            elif value.shape[1] in _CHANNELS:
                yield value.read()[:_SAMPLES].transpose(0, 2, 3, 1)


def _strip(batch: Array) -> str:
    import cv2

    pixels = (np.nan_to_num(np.hstack(list(batch)).astype(np.float32)).clip(0, 1) * 255).round().astype(np.uint8)
    resized = cv2.resize(pixels, (_SIDE * len(batch), _SIDE), interpolation=cv2.INTER_AREA)
    return b64encode(cv2.imencode(".jpg", resized)[1].tobytes()).decode()
