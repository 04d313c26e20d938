"""The picture that shows how far a model has come."""

import numpy as np

from ckpttool.data.batches import Batch, BatchSource
from ckpttool.tensor import Array

PREVIEW_NAME = "preview.png"
_SAMPLES = 4


def preview_batch(source: BatchSource) -> Batch:
    """The same samples in every run, so that two previews can be compared."""
    return {name: array[:_SAMPLES] for name, array in source.batch(0).items()}


def as_png(picture: Array) -> bytes:
    import cv2

    pixels = (np.nan_to_num(picture).clip(0, 1) * 255).round().astype(np.uint8)
    return cv2.imencode(".png", pixels)[1].tobytes()
