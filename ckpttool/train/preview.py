"""The picture that shows how far a model has come."""

from functools import cached_property
from typing import Any

import numpy as np

from ckpttool.backend import Value, tf
from ckpttool.data.batches import BatchSource
from ckpttool.families.family import Family, Inputs
from ckpttool.families.user import blaming
from ckpttool.nn.weight import Weight, standing_in
from ckpttool.train.snapshot import Snapshot

_SAMPLES = 4


class Previewer:
    """Shows the same samples in every run, so that two previews can be compared."""

    def __init__(self, model: Family, source: BatchSource) -> None:
        self._model = model
        self._batch = {name: array[:_SAMPLES] for name, array in source.batch(0).items()}
        self._weights: list[Weight] = []

    def png(self, snapshot: Snapshot, device: str) -> bytes | None:
        """Computes with the snapshot alone, so it can neither change the model nor be disturbed by training."""
        import cv2

        self._weights = list(snapshot)
        with blaming(type(self._model)), tf.device(device):
            picture = self._graph(list(snapshot.values()), self._batch)
        if picture is None:
            return None
        pixels = (np.nan_to_num(picture.numpy()).clip(0, 1) * 255).round().astype(np.uint8)
        return cv2.imencode(".png", pixels)[1].tobytes()

    @cached_property
    def _graph(self) -> Any:
        return tf.function(self._draw, autograph=False)

    def _draw(self, values: list[Value], inputs: Inputs) -> Value | None:
        with standing_in(dict(zip(self._weights, values, strict=True))):
            return self._model.preview(inputs)
