"""Finding a few faces on which to run a stored face model, and seeing from its outputs whether it has collapsed."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from ckpttool.checkpoint import Checkpoint
from ckpttool.data.drawn import draw_faces
from ckpttool.engines import current_engine
from ckpttool.families.dfl.previews import draws_masks
from ckpttool.families.family import Family
from ckpttool.models.loading import load_weights
from ckpttool.store import Location
from ckpttool.tensor import Array, Tensor
from ckpttool.train.preview import PREVIEW_SAMPLES, Previewer

_MOST_FACES = 4 * PREVIEW_SAMPLES


def symptom_of(checkpoint: Checkpoint, location: Location) -> str | None:
    """Run a model of one of DeepFaceLab's families, and return the sign of a collapse in its outputs, or None.

    The model runs on the CPU, so that it takes no memory from a GPU that is training.
    """
    networks = checkpoint.with_parts(part for part in checkpoint.parts.values() if part.role == "weights")
    model = load_weights(networks, location, options={}, may_lack=["optimizer"]).model
    weights = {weight for network in model.networks.values() for weight in network.weights_by_key.values()}
    values = {weight: weight.read() for weight in weights}
    engine = current_engine()
    with engine.on_host():
        return Previewer(engine, model, stored_batch(model, checkpoint.previews)).draw(values, checkpoint).symptom


def stored_batch(model: Family, previews: object) -> dict[str, Array]:
    """Return a batch of the model's stored faces, or else of drawn ones. Inputs that no preview shows are zero."""
    side = next(iter(model.inputs.values()))[0]
    swap_names = [(f"warped_{each}", f"target_{each}", f"mask_{each}") for each in ("src", "dst")]
    names = [("input", "input", "target")] if draws_masks(model) else swap_names
    found = list(_stored_faces(previews, side))[: len(names)]
    if len(found) < len(names):
        drawn = (_drawn_faces(side, seed) for seed in range(len(names)))
        found = [(faces, faces, np.ones_like(faces[..., :1])) for faces in drawn]
    arrays = dict(zip(chain(*names), chain(*found), strict=True))
    count = min(map(len, arrays.values()))
    return {
        name: arrays[name][:count] if name in arrays else np.zeros((count, *shape), np.float32)
        for name, shape in model.inputs.items()
    }


def _stored_faces(previews: object, side: int) -> Iterator[tuple[Array, Array, Array]]:
    """Yield the warped faces, the unwarped ones and their masks from each generator of DeepFaceLab's preview batch.

    They are its first and its last colour pictures, and its first grey ones. A batch of one face is skipped, because it
    cannot show that the model gives the same output for every face.
    """
    if not isinstance(previews, list | tuple):
        return
    for arrays in previews:
        tensors = [each for each in arrays if isinstance(each, Tensor)] if isinstance(arrays, list | tuple) else []
        colour, grey = (_pictures_among(tensors, side, channels) for channels in (3, 1))
        if colour and np.isfinite(colour[-1]).all():
            yield colour[0], colour[-1], grey[0] if grey else np.ones_like(colour[-1][..., :1])


def _pictures_among(tensors: list[Tensor], side: int, channels: int) -> list[Array]:
    """Read the batches of pictures, which are stored channels first or last, depending on the device that trained."""
    shapes = (side, side, channels), (channels, side, side)
    fitting = (each for each in tensors if each.shape[1:] in shapes and each.is_float and each.shape[0] > 1)
    batches = (each.read()[:_MOST_FACES].astype(np.float32) for each in fitting)
    return [batch if batch.shape[-1] == channels else batch.transpose(0, 2, 3, 1) for batch in batches]


def _drawn_faces(side: int, seed: int) -> Array:
    pictures = [picture for picture, _ in draw_faces(count=PREVIEW_SAMPLES, size=side, seed=seed)]
    return np.array(pictures, np.float32) / np.float32(255)
