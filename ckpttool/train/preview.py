"""Drawing a preview of a model's outputs, and checking it for signs of a collapse."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ckpttool.checkpoint import Checkpoint
from ckpttool.engines import Engine, Value
from ckpttool.families.dfl import previews
from ckpttool.families.dfl.base import DflFamily
from ckpttool.families.family import PLAIN_VIEW, Family, Inputs
from ckpttool.families.registry import user_family_errors
from ckpttool.nn.modes import substitute_weights
from ckpttool.tensor import Array
from ckpttool.train.frozen_weights import FrozenWeights
from ckpttool.verification.collapse import has_matured, has_risen

PREVIEW_SAMPLES = 4


@dataclass(frozen=True)
class Preview:
    """A picture of a model's outputs.

    Attributes:
        png: The picture, or None if the family draws none.
        symptom: The sign of a collapse that the outputs show, such as "saturated", or None if they look healthy.
    """

    png: bytes | None = None
    symptom: str | None = None


class Previewer:
    """Draws previews of a model. It always uses the first samples of one batch, so that previews can be compared."""

    def __init__(self, engine: Engine, model: Family, batch: Mapping[str, Array]) -> None:
        self._engine, self._model, self._preview = engine, model, engine.compile(self._preview_with)
        self._weights = list(
            {weight: None for each in model.networks.values() for weight in each.weights_by_key.values()}
        )
        self._batch = preview_samples(batch)

    def draw(self, weights: FrozenWeights, state: Checkpoint) -> Preview:
        """Draw the preview on the current device from the networks' `weights`, while training continues.

        `state` supplies the loss history, which tells a collapsed model from one that has only begun to learn.
        """
        with user_family_errors(type(self._model)):
            picture = self._preview([weights[weight] for weight in self._weights], self._batch)
        if picture is None:
            return Preview()
        sheet = self._engine.to_array(picture)
        headings = self._model.preview_views()[PLAIN_VIEW].headings
        return Preview(encode_preview(sheet, headings), self._symptom(sheet, state))

    def _preview_with(self, values: list[Value], inputs: Inputs) -> Value | None:
        with substitute_weights(dict(zip(self._weights, values, strict=True))):
            return self._model.preview(inputs)

    def _symptom(self, sheet: Array, state: Checkpoint) -> str | None:
        if not isinstance(self._model, DflFamily):  # ckpt does not know what a user's own picture should look like
            return None
        risen, matured = partial(has_risen, state), partial(has_matured, state)
        return previews.symptom_in(sheet, self._model, has_risen=risen, has_matured=matured)


def preview_samples(batch: Mapping[str, Array]) -> dict[str, Array]:
    """Return the first samples of a batch, as many as a preview shows."""
    return {name: array[:PREVIEW_SAMPLES] for name, array in batch.items()}


def encode_preview(sheet: Array, headings: Sequence[str]) -> bytes:
    """Return a view's picture as a PNG. If it is a grid of squares with a column for each heading, label those."""
    from ckpttool.train.sheet import labelled_sheet, to_png  # imports OpenCV, which is slow

    side, excess = divmod(sheet.shape[1], len(headings) or 1)
    if not headings or excess or len(sheet) % side:
        return to_png(sheet)
    columns = [np.split(column, len(sheet) // side) for column in np.split(sheet, len(headings), axis=1)]
    return to_png(labelled_sheet(columns, [[heading] for heading in headings], [""] * len(columns[0])))
