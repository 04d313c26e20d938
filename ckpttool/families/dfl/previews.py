"""Drawing the preview of a DeepFaceLab model, and recognising a collapse in it.

A preview is a sheet of pictures with one row per sample. When a model collapses, its faces turn into flat colours.
"""

from collections.abc import Callable, Iterator

import numpy as np

from ckpttool.data.batches import MaskRecipe
from ckpttool.engines import Value
from ckpttool.families.family import Family, Inputs
from ckpttool.nn import ops
from ckpttool.tensor import Array

SWAP_HEADINGS = ("src", "src rebuilt", "dst", "dst rebuilt", "swap")
MASK_HEADINGS = ("picture", "label", "predicted mask", "masked picture")

_EDGE = 1 / 255  # a value this close to 0 or 1 is saturated
_SATURATED_SHARE = 0.9  # of one colour channel's pixels
_SATURATED_BEYOND_INPUT = 0.4  # a dark scene or a black border saturates a correct output too
# Thresholds for `_spread`.
_ALIKE_SPREAD, _IDENTICAL_SPREAD = 1e-4, 1e-8
_DISTINCT_SPREAD = 1e-2


def swap_sheet(src: Value, dst: Value, predictions: Inputs) -> Value:
    """Lay out the columns of `SWAP_HEADINGS`."""
    return sheet_of(src, predictions["src_src"], dst, predictions["dst_dst"], predictions["src_dst"])


def mask_sheet(image: Value, target: Value, mask: Value) -> Value:
    """Lay out the columns of `MASK_HEADINGS`."""
    return sheet_of(image, ops.repeat(target, 3, -1), ops.repeat(mask, 3, -1), image * mask)


def sheet_of(*columns: Value) -> Value:
    """Lay out batches of colour pictures side by side, with a row for each sample."""
    rows = ops.concat(columns, 2)
    return ops.reshape(rows, [-1, *rows.shape[2:]])


def draws_masks(model: Family) -> bool:
    """Return True if the model's output is a mask, which is saturated by design."""
    return isinstance(model.face_recipe(), MaskRecipe)


def symptom_in(
    sheet: Array, model: Family, *, has_risen: Callable[[], bool], has_matured: Callable[[], bool]
) -> str | None:
    """Return the worst symptom of a collapse in the model's preview `sheet`, or None.

    Early in training a model draws the mean face for every input. So similar outputs count as a symptom only if the
    loss `has_risen`, or if the model `has_matured` and the outputs are identical.
    """
    if not np.isfinite(sheet).all():
        return "NaN or infinite"
    pairs, is_mask = list(_inputs_and_outputs(sheet, model)), draws_masks(model)
    if not is_mask and any(_is_saturated(*pair) for pair in pairs):
        return "saturated"
    spread = min((_spread(drawn) for faces, drawn in pairs if _spread(faces) > _DISTINCT_SPREAD), default=np.inf)
    # A healthy mask model may find no face in any of the samples.
    ignores_input = spread < _IDENTICAL_SPREAD and not is_mask and has_matured()
    return "the same for every face" if ignores_input or (spread < _ALIKE_SPREAD and has_risen()) else None


def _inputs_and_outputs(sheet: Array, model: Family) -> Iterator[tuple[Array, Array]]:
    """Cut a sheet into pairs of columns: input faces, and what the model drew for them."""
    side = next(iter(model.inputs.values()))[0]
    columns = sheet.reshape(len(sheet) // side, side, -1, side, 3).transpose(2, 0, 1, 3, 4)
    for given, drawn in [(0, 2)] if draws_masks(model) else [(0, 1), (2, 3), (2, 4)]:
        yield columns[given], columns[drawn]


def _is_saturated(faces: Array, drawn: Array) -> bool:
    given, got = (((batch < _EDGE) | (batch > 1 - _EDGE)).mean(axis=(0, 1, 2)) for batch in (faces, drawn))
    return bool(((got > _SATURATED_SHARE) & (got > given + _SATURATED_BEYOND_INPUT)).any())


def _spread(batch: Array) -> float:
    """Return how much the pictures of a batch differ: the standard deviation across them, averaged over pixels."""
    return float(batch.std(axis=0, dtype=np.float64).mean())
