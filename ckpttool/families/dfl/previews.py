"""Telling from a preview that a model has collapsed, as its user would: the faces have turned into flat colours."""

from collections.abc import Iterator

import numpy as np

from ckpttool.data.recipe import MaskRecipe
from ckpttool.families.family import Family
from ckpttool.tensor import Array

NOT_FINITE, SATURATED, CONSTANT = "NaN or infinite", "saturated", "the same for every face"

_EDGE = 1 / 255
_SATURATED_SHARE = 0.9  # of one colour channel's pixels
_SATURATED_BEYOND_INPUT = 0.4  # a dark scene or a black border saturates a faithful output too
_CONSTANT_SPREAD = 1e-4
_DISTINCT_SPREAD = 1e-2


def draws_masks(model: Family) -> bool:
    """Return whether the model's output is a mask, which is saturated by design."""
    return isinstance(model.face_recipe(), MaskRecipe)


def symptom_in(sheet: Array, model: Family) -> str | None:
    """Return the worst symptom in the model's preview `sheet`, or None. A young model may be `CONSTANT` too."""
    if not np.isfinite(sheet).all():
        return NOT_FINITE
    pairs = list(_inputs_and_outputs(sheet, model))
    if not draws_masks(model) and any(_is_saturated(*pair) for pair in pairs):
        return SATURATED
    is_constant = (_spread(faces) > _DISTINCT_SPREAD and _spread(drawn) < _CONSTANT_SPREAD for faces, drawn in pairs)
    return CONSTANT if any(is_constant) else None


def _inputs_and_outputs(sheet: Array, model: Family) -> Iterator[tuple[Array, Array]]:
    """Cut a sheet, which has a row for each sample, into batches of faces and what the model drew for them."""
    side = next(iter(model.inputs.values()))[0]
    columns = sheet.reshape(len(sheet) // side, side, -1, side, 3).transpose(2, 0, 1, 3, 4)
    for given, drawn in [(0, 2)] if draws_masks(model) else [(0, 1), (2, 3), (2, 4)]:
        yield columns[given], columns[drawn]


def _is_saturated(faces: Array, drawn: Array) -> bool:
    given, got = (((batch < _EDGE) | (batch > 1 - _EDGE)).mean(axis=(0, 1, 2)) for batch in (faces, drawn))
    return bool(((got > _SATURATED_SHARE) & (got > given + _SATURATED_BEYOND_INPUT)).any())


def _spread(batch: Array) -> float:
    return float(batch.std(axis=0).mean())
