"""What a checkpoint loses on its way into another format, and telling the user so."""

import logging
from dataclasses import replace

from ckpttool.checkpoint import Checkpoint
from ckpttool.formats.leras import needs_widening
from ckpttool.store.location import Location
from ckpttool.text import format_name, some_of

log = logging.getLogger(__name__)


def adapted(checkpoint: Checkpoint, location: Location, keep_previews: bool) -> Checkpoint:
    """The checkpoint as it goes to `location`, with a notice for each thing that will differ there."""
    if checkpoint.omitted:
        log.warning("Left out, as %s cannot hold them: %s.", format_name(location.format), omissions(checkpoint))
    if location.format == "safetensors":
        if checkpoint.previews is None or keep_previews:
            return checkpoint
        log.warning("The preview batch holds training pictures and is left out. `convert --keep-previews` keeps it.")
        return replace(checkpoint, previews=None)
    tensors = (tensor for part in checkpoint.parts.values() for tensor in part.tensors.values())
    for dtype in sorted({tensor.dtype.name for tensor in tensors if needs_widening(tensor)}):
        log.warning("DeepFaceLab cannot load %s, so those values are stored as float32.", dtype)
    if checkpoint.family and checkpoint.iteration == 0:
        log.warning("The iteration is stored as 1: at 0, DeepFaceLab would overwrite the model.")
    if checkpoint.metadata and checkpoint.family is None:
        log.warning(
            "A weight file has no place for the metadata (%s), which is left out.", ", ".join(checkpoint.metadata)
        )
    return checkpoint


def carried_over(checkpoint: Checkpoint, origin: Location, target: Location) -> Checkpoint:
    """For a result of work on `origin`. A preview batch is in a safetensors file only by the user's choice."""
    return adapted(checkpoint, target, keep_previews=origin.format == "safetensors")


def omissions(checkpoint: Checkpoint) -> str:
    return some_of(list(map(str, checkpoint.omitted)), 10)
