"""From the data paths that a user gave to a model's batches."""

import logging
from pathlib import Path

from ckpttool.data.arrays import ArrayBatches
from ckpttool.data.batches import BatchSource
from ckpttool.data.order import Sampling
from ckpttool.errors import InputError
from ckpttool.families.family import Family

log = logging.getLogger(__name__)


def batch_source(
    model: Family, sampling: Sampling, src: Path | None, dst: Path | None, data: Path | None
) -> BatchSource:
    if data and (src or dst):
        raise InputError("Give either faces (--src and --dst) or arrays (--data), not both.")
    if data:
        return ArrayBatches(data, model.inputs, sampling)
    recipe = model.face_recipe()
    if recipe is None:
        raise InputError(f"{model.name} trains on arrays. Give them with --data FILE.npz.")
    if src and recipe.one_faceset:
        if dst and dst != src:
            log.warning("Pretraining draws both sides from %s, and does not use %s.", src, dst)
        dst = src
    if not (src and dst):
        raise InputError("Give the faces to train on with --src and --dst, or arrays with --data.")

    # OpenCV is slow to import, and the commands that only handle files do without it.
    from ckpttool.data.face_batches import FaceBatches
    from ckpttool.data.faceset import open_faceset

    facesets = {path: open_faceset(path) for path in dict.fromkeys((src, dst))}
    return FaceBatches(facesets[src], facesets[dst], recipe, sampling)
